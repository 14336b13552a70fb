//! `CONGA_TRACE`: gathers a rank's records, and writes the job's timeline.

mod timeline;

use conga_core::NodeId;
use conga_core::selection::Lane;
use conga_core::trace::Record;
pub(crate) use conga_core::trace::{Renderer, What};
use conga_core::wire::{Header, Kind};
use conga_transport::{FrameTracer, clock};
use parking_lot::Mutex;
pub(crate) use timeline::Timeline;

/// In a rank's life. It bounds the memory that they take and the size of the file.
const MOST_EVENTS: usize = 1_000_000;

/// The records that are not yet reported, and how many there have been.
#[derive(Default)]
pub struct Tracer(Mutex<(Vec<Record>, usize)>);

impl Tracer {
    #[cold]
    pub(crate) fn record(&self, start: u64, what: What) {
        thread_local!(static THREAD: i32 = conga_sys::process::thread_id());
        let record = Record { what, thread: THREAD.with(|id| *id), start, end: clock() };
        let (records, count) = &mut *self.0.lock();
        *count += 1;
        records.extend((*count <= MOST_EVENTS).then_some(record));
    }

    /// A handler that began at `start` has returned.
    pub fn handled(&self, start: u64, actor: &'static str, message: &'static str, from: NodeId) {
        self.record(start, What::Handler { actor, message, from });
    }

    pub(crate) fn take(&self, me: NodeId) -> Vec<Record> {
        let (records, count) = {
            let (records, count) = &mut *self.0.lock();
            (std::mem::take(records), *count)
        };
        if count >= MOST_EVENTS && !records.is_empty() {
            alert!("rank {} has traced {MOST_EVENTS} events, and traces no more (CONGA_TRACE)", me.0);
        }
        records
    }
}

impl FrameTracer for Tracer {
    fn frame(&self, start: u64, header: &Header, peer: NodeId, lane: Lane, is_sent: bool) {
        use Kind::*;
        if matches!(header.kind, Tell | Ask | Reply | Piece | ReadyToSend | Chunk | WindowRequests | WindowReplies) {
            self.record(start, What::Frame { header: *header, peer, lane, is_sent });
        }
    }
}
