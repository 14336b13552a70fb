//! Frames that have their credit, and wait only for the link to open or for room in its lane.

use std::collections::VecDeque;

use conga_core::wire::Header;
use conga_core::{Error, Result};

use crate::lanes::{Body, LaneWriter};

#[derive(Default)]
pub(super) struct Queues {
    pub lane: Option<Box<dyn LaneWriter>>,
    by_priority: [VecDeque<(Header, Body<'static>)>; 3],
    sequences: [u32; 3],
    /// The lane failed, so the link must be given up.
    pub fault: Option<Error>,
}

impl Queues {
    /// Writes straight to the lane if nothing of this priority is ahead.
    #[inline]
    pub fn try_write(&mut self, mut header: Header, body: &mut Body<'_>) -> bool {
        let class = header.priority as usize;
        (header.len, header.sequence) = (body.len() as u32, self.sequences[class]);
        let clear = self.by_priority[class].is_empty() || self.drain(class);
        let written = clear && self.lane.as_mut().is_some_and(|lane| note(lane.write(&header, body), &mut self.fault));
        self.sequences[class] = header.sequence.wrapping_add(written.into());
        written
    }

    /// Returns whether the frame went straight to the lane.
    #[inline]
    pub fn send(&mut self, mut header: Header, mut body: Body<'_>) -> bool {
        if self.try_write(header, &mut body) {
            return true;
        }
        let class = header.priority as usize;
        (header.len, header.sequence) = (body.len() as u32, self.sequences[class]);
        self.sequences[class] = header.sequence.wrapping_add(1);
        self.by_priority[class].push_back((header, body.into_owned()));
        false
    }

    /// Writes what fits, most urgent first. Returns whether anything was written.
    pub fn pump(&mut self) -> bool {
        let before = self.len();
        for class in 0..self.by_priority.len() {
            self.drain(class);
        }
        self.len() < before
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.by_priority.iter().map(VecDeque::len).sum()
    }

    fn drain(&mut self, class: usize) -> bool {
        let (Some(lane), queue) = (&mut self.lane, &mut self.by_priority[class]) else { return false };
        while queue.front_mut().is_some_and(|(header, body)| note(lane.write(header, body), &mut self.fault)) {
            queue.pop_front();
        }
        queue.is_empty()
    }
}

#[inline]
fn note(written: Result<bool>, fault: &mut Option<Error>) -> bool {
    written.unwrap_or_else(|error| {
        *fault = Some(error);
        false
    })
}
