//! A rank's lane to itself. Frames go through a queue, so that none is handled inside a send.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use conga_core::Result;
use conga_core::selection::{Capabilities, Lane, Protocol};
use conga_core::wire::{Header, Priority};
use parking_lot::Mutex;

use crate::lane::{Opened, Reader, Writer, Wrote};
use crate::signal::Signal;
use crate::{Body, Inlet, Receiver, Transport};

/// Frames that are handled before other lanes get a turn.
const BURST: usize = 64;

#[derive(Default)]
struct Queue {
    frames: Mutex<VecDeque<(Header, Body<'static>)>>,
    is_filled: AtomicBool,
}

struct LocalWriter {
    queue: Arc<Queue>,
    signal: Arc<Signal>,
}

struct LocalReader {
    queue: Arc<Queue>,
    inlet: Inlet,
}

pub fn open(transport: &Transport, receiver: Arc<dyn Receiver>) {
    let (link, queue) =
        (transport.link(transport.id().index()).expect("a rank is in its job"), Arc::<Queue>::default());
    let opened = Opened {
        capabilities: Capabilities { maps_memory: false, reads_heap: false, ..Lane::Shm.capabilities() },
        writer: Box::new(LocalWriter { queue: queue.clone(), signal: transport.worker.signal.clone() }),
        reader: Some(Box::new(LocalReader { queue, inlet: transport.inlet(link, Lane::Shm, receiver) })),
        neighbour: None,
    };
    transport.attach(link, opened, Arc::new(|ending| unreachable!("a rank's own frames are well formed: {ending:?}")));
}

impl Writer for LocalWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, _: Protocol) -> Wrote {
        let frame = (*header, body.take().into_owned());
        let mut frames = self.queue.frames.lock();
        frames.push_back(frame);
        self.queue.is_filled.store(true, Release);
        if frames.len() == 1 {
            self.signal.post();
        }
        Wrote::All
    }
}

impl Reader for LocalReader {
    fn is_ready(&self) -> bool {
        self.queue.is_filled.load(Acquire)
    }

    fn read(&mut self, _: Option<Priority>, _: bool) -> Result<usize> {
        let pop = || {
            let mut frames = self.queue.frames.lock();
            self.queue.is_filled.store(frames.len() > 1, Release);
            frames.pop_front()
        };
        for (header, mut body) in std::iter::from_fn(pop).take(BURST) {
            self.inlet.deliver(&header, &mut body).map_err(|error| *error)?;
        }
        // No cache line is contended, so there is no reason to let frames gather.
        Ok(BURST)
    }
}
