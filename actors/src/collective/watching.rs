//! Calls that take long: they may hide a mismatch, or run into their deadline.

use std::time::{Duration, Instant};

use conga_core::Revocation;
use conga_core::wire::Control;

use super::Members;
use super::engine::Engine;
use crate::membership::{Command, Inquiry};

/// Ticks after which a waiting call shows its signature, and after which it is logged.
const SHORT_WAIT: u32 = 2;
const LONG_WAIT: u32 = 100;
/// Later ranks wait more ticks, so that few ask everyone about one stall.
const STAGGER: u32 = 3;
/// How long before a deadline the members are asked whether they are in the call.
const ROLL_TIME: Duration = Duration::from_millis(300);

impl Engine {
    /// `explained` is the latest call whose stall another rank is reporting.
    pub fn tick(&mut self, now: Instant, explained: u64) {
        let Some(run) = self.queue.front() else { return };
        self.ticks += 1;
        let (number, call) = (run.number, run.call);
        if self.ticks == SHORT_WAIT {
            // Ranks that disagree may all sit waiting.
            for rank in run.partners() {
                self.exchange.pair(rank).control(|group| Control::Probe { group, number, call });
            }
        } else if self.ticks == LONG_WAIT + STAGGER * (self.members.me + 1).ilog2() && explained < number {
            let Members { name, me, nodes, .. } = &*self.members;
            let stall =
                format!("rank {} has been in {} #{number} on group {name:?} for 10 s", nodes[*me].0, call.collective);
            let members =
                (0..nodes.len()).filter(|rank| rank != me).map(|rank| (nodes[rank], self.members.id_at(rank)));
            self.exchange.node().membership.command(Command::Inquire(Inquiry {
                stall,
                call: number,
                members: members.collect(),
            }));
        }
        self.keep_deadlines(now);
    }

    /// A call fails only a tick after its roll, so that the error can say who was absent.
    fn keep_deadlines(&mut self, now: Instant) {
        let (mut rolls, mut expired) = (Vec::new(), None);
        for run in &mut self.queue {
            let Some(rare) = run.rare.as_mut().filter(|rare| rare.due.is_some_and(|due| due <= now + ROLL_TIME)) else {
                continue;
            };
            if !std::mem::replace(&mut rare.rolled, true) {
                rolls.push(run.number);
            } else if rare.due <= Some(now) {
                expired = expired.or(rare.options.deadline.map(|deadline| (run.number, deadline)));
            }
        }
        let others = (0..self.members.nodes.len()).filter({
            let me = self.members.me;
            move |rank| *rank != me
        });
        // An answer gives the latest call that was entered, so the first and the last stand for those between.
        for (&number, rank) in rolls
            .first()
            .into_iter()
            .chain(rolls.iter().skip(1).last())
            .flat_map(|each| others.clone().map(move |rank| (each, rank)))
        {
            self.exchange.pair(rank).control(|group| Control::Roll { group, number });
        }
        if let Some((number, deadline)) = expired {
            let absent = others.filter(|rank| self.exchange.known(*rank).is_none_or(|pair| pair.entered < number));
            let absent = absent.map(|rank| self.members.nodes[rank].index()).collect();
            self.revoke(number, Revocation::Deadline { deadline, absent });
        }
    }

    pub fn answer_roll(&mut self, from: usize, number: u64) {
        self.exchange.pair(from);
        self.rolls.push((from, number));
        self.answer_rolls();
        self.warn(from);
    }

    pub fn answer_rolls(&mut self) {
        let number = self.calls;
        for (rank, _) in self.rolls.extract_if(.., |(_, awaited)| *awaited <= number) {
            self.exchange.pair(rank).control(|group| Control::Present { group, number });
        }
    }
}
