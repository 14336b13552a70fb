//! Runs later calls behind the one that leads, so that many calls fill a long path as one large one does.
//!
//! A call between hosts is *staggered*: its slices begin on another channel than those of the call before. A later call
//! uses a channel only once all earlier ones are done with it, so each channel carries what it would if calls ran one
//! at a time. The leader never waits for a follower, and ranks need not agree on how many follow. A follower that
//! finishes early keeps its result until it leads, since an earlier call may yet fail it.

use conga_core::limits::FAR_CHANNELS;

use super::Operands;
use super::engine::Engine;
use super::planner::far_bytes;
use super::run::{Progress, Run};

/// The channels, and the number of slices, that earlier calls leave free for a later one.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    /// A bit for each channel that they still need.
    taken: u64,
    pub slices: usize,
}

impl Allowance {
    pub const ALL: Self = Self { taken: 0, slices: usize::MAX };

    #[inline]
    pub fn is_free(self, channel: usize) -> bool {
        self.taken >> channel & 1 == 0
    }
}

impl Run {
    /// No call may start behind one that has a follow-up, because the follow-up must run next.
    fn may_be_followed(&self) -> bool {
        self.layout.first_channel.is_some() && self.extras.as_ref().is_none_or(|extras| extras.follow_up.is_none())
    }

    /// A bit for each channel on which it has a slice left.
    fn open_channels(&self) -> u64 {
        let open = self.channels[..self.layout.channels()].iter().filter(|each| each.slice < self.layout.slices());
        open.fold(0, |bits, channel| bits | 1 << channel.index)
    }
}

impl Operands {
    /// Whether two calls share memory. Another library's buffers can, as when PyTorch queues two calls on one tensor.
    fn overlap(&self, other: &Self) -> bool {
        let ranges = |each: &Self| [&each.input, &each.output].map(|operand| operand.read().as_ptr_range());
        ranges(self).iter().any(|a| ranges(other).iter().any(|b| a.start < b.end && b.start < a.end))
    }
}

impl Engine {
    /// Advances the later calls while the leader waits. Returns whether one of them paused with more to do.
    #[inline(never)]
    pub fn advance_followers(&mut self, in_lane: &[u8]) -> bool {
        if !self.queue[0].may_be_followed() {
            return false;
        }
        let (mut taken, mut window) = (0, self.queue[0].window(&mut self.exchange));
        for place in 1..self.queue.len().min(FAR_CHANNELS) {
            let (ahead, run) = (&self.queue[place - 1], &self.queue[place]);
            let open = ahead.open_channels();
            window = window.saturating_sub((open & !taken).count_ones() as usize * ahead.layout.piece_bytes());
            taken |= open;
            if window == 0 || taken.count_ones() as usize == FAR_CHANNELS || !run.may_be_followed() {
                break;
            }
            let allowance = Allowance { taken, slices: window.div_ceil(run.layout.piece_bytes().max(1)) };
            if !(run.has_started() || (self.may_start(place) && self.start(place))) {
                break;
            }
            match self.queue[place].advance(allowance, &mut self.exchange, in_lane) {
                Ok(Progress::Waiting | Progress::Finished) => {}
                Ok(Progress::Paused) => return true,
                Err(error) => {
                    self.fail(self.queue[place].number, error);
                    break;
                }
            }
        }
        false
    }

    fn may_start(&self, place: usize) -> bool {
        let scratch: usize = self.queue.range(..=place).map(|run| run.layout.scratch_bytes()).sum();
        scratch <= far_bytes(&self.exchange.services)
            && !self.queue.range(..place).any(|ahead| ahead.operands.overlap(&self.queue[place].operands))
    }
}
