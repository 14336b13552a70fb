//! Counts the frames between a rank and one peer, and traces them if asked.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use conga_core::NodeId;
use conga_core::selection::Lane;
use conga_core::wire::{Header, Priority};
use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds, equal for all processes of a host.
pub fn clock() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub trait FrameTracer: Send + Sync {
    /// `start` is a reading of [`clock`].
    fn frame(&self, start: u64, header: &Header, peer: NodeId, lane: Lane, is_sent: bool);
}

/// What has passed between this rank and one other, on one lane and at one priority. Frames of Conga's own count too.
/// Bytes are those of bodies, so memory that a neighbour reads in place counts only as its description.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// The other rank's number in the job.
    pub peer: usize,
    /// A rank's frames to itself count as shared memory.
    pub lane: Lane,
    /// The frames' class.
    pub priority: Priority,
    /// Frames that the lane has taken.
    pub frames_sent: u64,
    /// Their bytes.
    pub bytes_sent: u64,
    /// Frames that have arrived.
    pub frames_received: u64,
    /// Their bytes.
    pub bytes_received: u64,
}

/// Frames and bytes by lane and priority. Each has one writer at a time, so it needs no locked instruction.
type Counts = [[[AtomicU64; 2]; Priority::ALL.len()]; Lane::ALL.len()];

pub(super) struct Meter {
    peer: NodeId,
    tracer: Option<Arc<dyn FrameTracer>>,
    sent: Counts,
    received: Counts,
}

impl Meter {
    pub fn new(peer: NodeId, tracer: Option<Arc<dyn FrameTracer>>) -> Self {
        Self { peer, tracer, sent: Counts::default(), received: Counts::default() }
    }

    /// The current time if frames are traced, and otherwise 0.
    #[inline]
    pub fn start(&self) -> u64 {
        if self.tracer.is_some() { clock() } else { 0 }
    }

    #[inline]
    pub fn count(&self, is_sent: bool, lane: Lane, header: &Header, start: u64) {
        let counts = if is_sent { &self.sent } else { &self.received };
        let [frames, bytes] = &counts[lane as usize][header.priority as usize];
        frames.store(frames.load(Relaxed) + 1, Relaxed);
        bytes.store(bytes.load(Relaxed) + u64::from(header.len), Relaxed);
        if let Some(tracer) = &self.tracer {
            tracer.frame(start, header, self.peer, lane, is_sent);
        }
    }

    pub fn read(&self) -> impl Iterator<Item = Traffic> {
        let ways = Lane::ALL.iter().flat_map(|lane| Priority::ALL.map(|priority| (*lane, priority)));
        let all = ways.map(|(lane, priority)| {
            let read =
                |counts: &Counts| counts[lane as usize][priority as usize].each_ref().map(|count| count.load(Relaxed));
            let ([frames_sent, bytes_sent], [frames_received, bytes_received]) =
                (read(&self.sent), read(&self.received));
            Traffic {
                peer: self.peer.index(),
                lane,
                priority,
                frames_sent,
                bytes_sent,
                frames_received,
                bytes_received,
            }
        });
        all.filter(|each| each.frames_sent + each.frames_received > 0)
    }
}
