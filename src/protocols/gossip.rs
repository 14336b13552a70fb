//! Averaging by push-sum: a rank holds a sum and a weight, and gives half of both to one peer in each step.

use crate::prelude::*;
use crate::{Error, Interruption, Result, Team};

/// A rank stops sharing at this weight. If it heard from nobody, its weight would otherwise halve until it underflowed.
const LEAST_WEIGHT: f64 = 1e-6;

/// Averages a vector over a group without any rank waiting for another. Each step brings every rank's estimate
/// closer to the mean; log₂ n steps of all ranks reach everyone. What a dead rank held is lost to the mean.
///
/// An estimate depends on which shares have arrived. What [`finish`](Self::finish) returns does not.
#[derive(Debug)]
pub struct Gossip(Addr<Gossiper>);

impl Gossip {
    /// Starts it on every member of `group`, each with its own `values`, of one length.
    ///
    /// # Cancel safety
    /// As for [`Group::spawn`].
    pub fn start(group: &Group, values: Vec<f32>) -> impl Future<Output = Result<Self>> + Send + use<> {
        let (len, living) = (values.len(), vec![true; group.size()]);
        let lens = group.all_gather([len as u64]);
        let own = Share { sums: values.into_iter().map(f64::from).collect(), weight: 1.0 };
        let actor = group.spawn(|team, _| Gossiper { team, contributed: own.sums.clone(), own, living, steps: 0 });
        async move {
            // The actor starts last, so that none is left running if this is dropped.
            let (lens, (actor, _)) = (lens.await?, actor.await?);
            let checked = lens.into_iter().try_for_each(|theirs| super::check_len(theirs as usize, len));
            if checked.is_err() {
                actor.do_send(Abandon);
            }
            checked.map(|()| Self(actor))
        }
    }

    /// Adds `change` to this rank's values, which moves the mean by `change` / n.
    ///
    /// # Cancel safety
    /// Once the future has been polled, the change is added.
    pub async fn add(&self, change: Vec<f32>) -> Result<()> {
        super::call(&self.0, Add(change)).await
    }

    /// Shares with the next peer, unless that one has too many shares unread, and returns this rank's estimate.
    ///
    /// # Cancel safety
    /// Dropping the future loses nothing.
    pub async fn step(&self) -> Result<Vec<f32>> {
        super::call(&self.0, Step).await
    }

    /// Waits for every member to finish, and returns the exact mean. Without it, the actor runs until the job ends.
    ///
    /// # Cancel safety
    /// This rank finishes even if the future is dropped.
    pub fn finish(self) -> impl Future<Output = Result<Vec<f32>>> + Send + use<> {
        super::call(&self.0, Finish)
    }
}

#[crate::message(name = "conga::Gossip")]
struct Share {
    sums: Vec<f64>,
    weight: f64,
}

impl Share {
    fn estimate(&self) -> Vec<f32> {
        self.sums.iter().map(|sum| (sum / self.weight) as f32).collect()
    }
}

struct Gossiper {
    team: Team<Self>,
    own: Share,
    /// This rank's values with its changes. Unlike its share, they are not rounded in the order of arrival.
    contributed: Vec<f64>,
    living: Vec<bool>,
    steps: u32,
}

impl Actor for Gossiper {
    type Context = Context<Self>;
}

crate::remote!(Gossiper: Share);

struct Add(Vec<f32>);
struct Step;
struct Finish;
struct Abandon;

super::local_messages!(
    Gossiper: Add => Result<()>, Step => Result<Vec<f32>>, Finish => Result<Vec<f32>>, Abandon => ()
);

impl Handler<Incoming<Share>> for Gossiper {
    type Result = ();

    fn handle(&mut self, share: Incoming<Share>, _: &mut Context<Self>) {
        self.own.sums.iter_mut().zip(share.sums.iter()).for_each(|(sum, more)| *sum += more.to_native());
        self.own.weight += share.weight.to_native();
    }
}

impl Handler<Add> for Gossiper {
    type Result = Result<()>;

    fn handle(&mut self, Add(change): Add, _: &mut Context<Self>) -> Result<()> {
        super::check_len(change.len(), self.own.sums.len())?;
        for sums in [&mut self.own.sums, &mut self.contributed] {
            sums.iter_mut().zip(&change).for_each(|(sum, change)| *sum += f64::from(*change));
        }
        Ok(())
    }
}

impl Handler<Step> for Gossiper {
    type Result = Result<Vec<f32>>;

    fn handle(&mut self, _: Step, _: &mut Context<Self>) -> Self::Result {
        let (me, n) = (self.team.group().rank(), self.living.len());
        let distance = 1 << (self.steps % n.next_power_of_two().ilog2().max(1));
        self.steps = self.steps.wrapping_add(1);
        let peer = (0..n).map(|past| (me + distance + past) % n).find(|peer| *peer != me && self.living[*peer]);
        if let Some(peer) = peer.filter(|_| self.own.weight > LEAST_WEIGHT) {
            let half =
                Share { sums: self.own.sums.iter().map(|sum| sum / 2.0).collect(), weight: self.own.weight / 2.0 };
            match self.team.peers()[peer].try_tell(&half) {
                Ok(()) => self.own = half,
                Err(Error::Full { .. } | Error::RankLost { .. }) => {}
                Err(other) => return Err(other),
            }
        }
        Ok(self.own.estimate())
    }
}

impl Handler<Finish> for Gossiper {
    type Result = ResponseActFuture<Self, Result<Vec<f32>>>;

    fn handle(&mut self, _: Finish, _: &mut Context<Self>) -> Self::Result {
        let summed = self.team.settle().into_actor(self).then(|settled, gossiper: &mut Self, _| {
            let all = settled.map(|()| gossiper.team.group().all_reduce(gossiper.contributed.clone(), Sum));
            async { all?.await }.into_actor(gossiper)
        });
        Box::pin(summed.map(|sums, gossiper, context| {
            context.stop();
            Ok(Share { sums: sums?, weight: gossiper.living.len() as f64 }.estimate())
        }))
    }
}

impl Handler<Abandon> for Gossiper {
    type Result = ();

    fn handle(&mut self, _: Abandon, context: &mut Context<Self>) {
        context.stop();
    }
}

impl Handler<Interruption> for Gossiper {
    type Result = ();

    fn handle(&mut self, interruption: Interruption, _: &mut Context<Self>) {
        if let Interruption::RankLost { rank, .. } = interruption {
            self.living[rank] = false;
            // Gossip accepts the loss of what was on its way there, so it must not fail this rank's shutdown.
            crate::actix::spawn(self.team.peers()[rank].flush());
        }
    }
}
