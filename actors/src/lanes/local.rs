//! A rank's lane to itself. Frames go through a queue, so that no handler runs inside a send.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use conga_core::selection::Protocol;
use conga_core::wire::Header;
use parking_lot::Mutex;

use super::{Body, LaneWriter, Wrote};
use crate::poller::Signal;

#[derive(Default)]
pub(crate) struct LocalQueue {
    frames: Mutex<VecDeque<(Header, Body<'static>)>>,
    filled: AtomicBool,
}

impl LocalQueue {
    #[inline]
    pub fn is_filled(&self) -> bool {
        self.filled.load(Acquire)
    }

    pub fn pop(&self) -> Option<(Header, Body<'static>)> {
        let mut frames = self.frames.lock();
        self.filled.store(frames.len() > 1, Release);
        frames.pop_front()
    }
}

pub(crate) struct LocalWriter(pub Arc<LocalQueue>, pub Arc<Signal>);

impl LaneWriter for LocalWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, _: Protocol) -> Wrote {
        let frame = (*header, body.take().into_owned());
        let mut frames = self.0.frames.lock();
        frames.push_back(frame);
        self.0.filled.store(true, Release);
        self.1.wake();
        Wrote::All
    }
}
