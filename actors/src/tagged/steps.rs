//! Sends that are made in a step of `commit`.
//!
//! If the step is given up, it does not matter that its buffered sends were never received. So their sender tells each
//! receiver to throw them away, and not to count them as lost.
//!
//! A sender numbers the steps in which it sends to a rank, and each offer carries the low bits of that number.

use std::collections::BTreeMap;
use std::sync::Arc;

use conga_core::NodeId;
use conga_core::wire::{FinishReason, Header, Kind, Priority};
use conga_transport::{Body, Link};

use super::matcher::TagMatcher;
use super::{Send, Transfers};

/// The ranks that a step has sent to, each with its link, the step's number towards it, and the priorities that were
/// used.
pub(super) type Recipients = BTreeMap<NodeId, (Arc<Link>, u64, Vec<Priority>)>;

/// The steps between this rank and one other.
#[derive(Default)]
pub(super) struct Steps {
    ours: u64,
    /// The latest of the other rank's steps.
    theirs: u64,
    /// For each of the other rank's steps, how many sends were thrown away and counted as lost. Giving up the step
    /// takes that count back.
    unreceived: BTreeMap<u64, u64>,
}

impl Steps {
    fn next(&mut self) -> u64 {
        // In an offer, 0 means no step.
        self.ours += if self.ours as u16 == u16::MAX { 2 } else { 1 };
        self.ours
    }

    /// The number with those low bits that is nearest to the latest.
    #[inline]
    pub fn widen(&mut self, bits: u16) -> u64 {
        if bits == 0 {
            return 0;
        }
        let step = self.theirs.saturating_add_signed((bits.wrapping_sub(self.theirs as u16) as i16).into());
        self.theirs = self.theirs.max(step);
        step
    }

    pub fn count_unreceived(&mut self, step: u64) {
        if step != 0 {
            *self.unreceived.entry(step).or_default() += 1;
        }
    }

    pub fn count(&self) -> usize {
        self.unreceived.len()
    }
}

/// A step that is running. Sends name it by its `number`.
pub struct Step {
    transfers: Arc<Transfers>,
    pub number: u64,
}

impl Transfers {
    pub fn begin_step(self: &Arc<Self>) -> Step {
        let mut matcher = self.matcher.lock();
        let number = matcher.next_number();
        matcher.steps.insert(number, Recipients::new());
        Step { transfers: self.clone(), number }
    }
}

impl Step {
    pub fn give_up(self) {
        let mut matcher = self.transfers.matcher.lock();
        // After leaving, this rank has told the others how many sends to expect.
        let recipients = matcher.steps.remove(&self.number).filter(|_| matcher.closed.is_none());
        for (peer, step, priorities) in recipients.into_iter().flat_map(Recipients::into_values) {
            // Each follows the offers of its priority, and counts as a send so that no tally is made without it.
            for priority in priorities {
                matcher.partner(&peer).sends += 1;
                peer.send(Header::new(Kind::Finish, priority, step, 0, FinishReason::GivenUp as u64), Body::EMPTY);
            }
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.transfers.matcher.lock().steps.remove(&self.number);
    }
}

impl TagMatcher {
    /// The step's number for the send's offer, or 0 for none. A handle that has outlived its step makes ordinary sends.
    #[inline]
    pub fn step_of(&mut self, send: &Send<'_>) -> u16 {
        if send.step == 0 {
            return 0;
        }
        let (Some(recipients), Some(partner)) =
            (self.steps.get_mut(&send.step), self.partners.get_mut(send.to.id.into()))
        else {
            return 0;
        };
        let (_, step, priorities) =
            recipients.entry(send.to.id).or_insert_with(|| (send.to.clone(), partner.steps.next(), Vec::new()));
        if !priorities.contains(&send.offer_priority()) {
            priorities.push(send.offer_priority());
        }
        *step as u16
    }

    pub fn given_up(&mut self, peer: &Arc<Link>, step: u64) {
        self.discard_untaken(|arrival| arrival.from == peer.id && arrival.step == step);
        let partner = self.partner(peer);
        partner.unreceived -= partner.steps.unreceived.remove(&step).unwrap_or(0);
        partner.offers += 1;
        self.review(peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steps_number_survives_the_wrapping_of_its_low_bits() {
        let (mut sender, mut receiver, mut earlier) = (Steps::default(), Steps::default(), 1);
        for _ in 0..200_000 {
            let step = sender.next();
            assert_eq!((receiver.widen(step as u16), receiver.widen(earlier as u16)), (step, earlier));
            earlier = step;
        }
    }
}
