//! What all ranks do together: commits, agreements and growth.

use std::time::Duration;

use conga::Error;
use conga::prelude::*;
use fastrand::Rng;
use futures::future::try_join_all;

use crate::collectives::Call;
use crate::program::Program;
use crate::sends::Sends;
use crate::windows::Counters;

#[derive(Debug)]
pub enum Step {
    Commit(Work),
    Agree { dissenter: usize },
    Shrink,
    Grow,
}

#[derive(Debug)]
pub enum Work {
    Collective(Call),
    /// They are outstanding together.
    Pipeline(Vec<Call>),
    Sends(Sends),
    /// Makes two groups with one name, and agrees on each. One rank is late for the second.
    Namesakes {
        dissenter: usize,
        latecomer: usize,
    },
    /// Reaches into the next rank's window, and then waits for all.
    Window,
}

impl Step {
    pub fn new(random: &mut Rng, size: usize) -> Self {
        match random.usize(..20) {
            ..8 => Self::Commit(Work::Collective(Call::new(random, size))),
            8..10 => Self::Commit(Work::Pipeline((0..random.usize(2..6)).map(|_| Call::long(random, size)).collect())),
            10..14 => Self::Commit(Work::Sends(Sends::new(random, size))),
            14 => Self::Commit(Work::Namesakes { dissenter: random.usize(..size), latecomer: random.usize(..size) }),
            15 => Self::Commit(Work::Window),
            16 => Self::Shrink,
            _ => Self::Agree { dissenter: random.usize(..2 * size) },
        }
    }

    /// Returns what every rank must say of it. It fails only on a rank that is left out.
    pub async fn run(
        &self,
        program: &Program,
        counters: Option<&Counters>,
        group: &mut Group,
    ) -> conga::Result<String> {
        let outcome = match self {
            Self::Commit(work) => group.commit(async |group| work.run(program, counters, group).await).await,
            Self::Agree { dissenter } => return agree(program, group, Some(*dissenter)).await,
            Self::Shrink => group.shrink().await.map(|survivors| *group = survivors),
            Self::Grow => group.grow().await.map(drop),
        };
        match outcome {
            Ok(()) => Ok("done".into()),
            Err(error @ (Error::NoQuorum { .. } | Error::Evicted { .. })) => Err(error),
            Err(error) => {
                let faults = &program.plan.faults;
                let has_cause = match self {
                    Self::Commit(Work::Collective(call)) => call.may_fail(),
                    Self::Commit(Work::Pipeline(calls)) => calls.iter().any(Call::may_fail),
                    _ => false,
                };
                program.require(has_cause || faults.lacks_memory(), || format!("failed in {self:?}: {error}"));
                Ok("failed".into())
            }
        }
    }
}

impl Work {
    async fn run(&self, program: &Program, counters: Option<&Counters>, group: &Group) -> conga::Result<()> {
        match self {
            Self::Collective(call) => call.run(program, group).await,
            Self::Pipeline(calls) => try_join_all(calls.iter().map(|call| call.run(program, group))).await.map(drop),
            Self::Sends(sends) => sends.run(program, group).await,
            Self::Namesakes { dissenter, latecomer } => {
                let everyone: Vec<_> = (0..group.size()).collect();
                for dissenter in [None, Some(*dissenter)] {
                    let team = group.subgroup_among(&everyone, "team").await?;
                    if dissenter.is_some() && program.id == *latecomer {
                        tokio::time::sleep(Duration::from_millis(20)).await;
                    }
                    let agreement = agree(program, &team, dissenter).await?;
                    program.record.concur(format!("{} of {dissenter:?}", program.attempt(group)), agreement);
                }
                Ok(())
            }
            Self::Window => {
                let next = group.ids().nth((group.rank() + 1) % group.size()).unwrap();
                if let Some(counters) = counters.filter(|_| next < program.plan.hosts.len()) {
                    counters.count(next, &mut Rng::with_seed(program.plan.seed)).await?;
                }
                group.barrier().await
            }
        }
    }
}

async fn agree(program: &Program, group: &Group, dissenter: Option<usize>) -> conga::Result<String> {
    let agreement = group.agree(dissenter != Some(program.id)).await?;
    let has_dissent = dissenter.is_some_and(|id| group.rank_of(id).is_some() && !agreement.lost.contains(&id));
    program.require(agreement.all != has_dissent, || format!("got {agreement:?} though {dissenter:?} voted false"));
    program.require_none_wronged(|id| agreement.lost.contains(&id));
    Ok(format!("{agreement:?}"))
}
