//! Counts the frames between a rank and one peer, traces them if asked, and reports to the `metrics` crate.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use conga_core::NodeId;
use conga_core::wire::{Header, Kind, Priority};

use crate::trace::{Tracer, What, clock};
use crate::{Lane, Node};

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

pub struct Meter {
    peer: NodeId,
    pub tracer: Option<Arc<Tracer>>,
    sent: Counts,
    received: Counts,
}

impl Meter {
    pub(crate) fn new(peer: NodeId, tracer: Option<Arc<Tracer>>) -> Self {
        Self { peer, tracer, sent: Counts::default(), received: Counts::default() }
    }

    /// The time, if it will be needed.
    #[inline]
    pub fn start(&self) -> u64 {
        if self.tracer.is_some() { clock() } else { 0 }
    }

    #[inline]
    pub(crate) fn count(&self, is_sent: bool, lane: Lane, header: &Header, start: u64) {
        let counts = if is_sent { &self.sent } else { &self.received };
        let [frames, bytes] = &counts[lane as usize][header.priority as usize];
        frames.store(frames.load(Relaxed) + 1, Relaxed);
        bytes.store(bytes.load(Relaxed) + u64::from(header.len), Relaxed);
        if let Some(tracer) = &self.tracer
            && matches!(header.kind, Kind::Tell | Kind::Ask | Kind::Reply | Kind::Piece | Kind::Offer | Kind::Chunk)
        {
            tracer.record(start, What::Frame { header: *header, peer: self.peer, lane, is_sent });
        }
    }

    fn read(&self) -> impl Iterator<Item = Traffic> {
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

impl Node {
    pub fn traffic(&self) -> Vec<Traffic> {
        self.known_peers().flat_map(|peer| peer.meter.read()).collect()
    }
}

/// Gives the counters that have changed to whichever recorder the program has installed.
#[derive(Default)]
pub(crate) struct Publisher {
    traffic: Vec<Traffic>,
    domains: Vec<Vec<(&'static str, String)>>,
}

impl Publisher {
    pub fn publish(&mut self, node: &Node) {
        let (rank, before) = (("rank", node.id().0.to_string()), std::mem::replace(&mut self.traffic, node.traffic()));
        let mut before = before.into_iter().peekable();
        for now in &self.traffic {
            // Both lists are in one order, and no way leaves them.
            if before.next_if(|then| (then.peer, then.lane, then.priority) == (now.peer, now.lane, now.priority))
                == Some(*now)
            {
                continue;
            }
            let way = [
                ("peer", now.peer.to_string()),
                ("lane", now.lane.to_string()),
                ("priority", now.priority.to_string()),
            ];
            let labels = [std::slice::from_ref(&rank), &way].concat();
            metrics::counter!("conga_frames_sent_total", &labels).absolute(now.frames_sent);
            metrics::counter!("conga_bytes_sent_total", &labels).absolute(now.bytes_sent);
            metrics::counter!("conga_frames_received_total", &labels).absolute(now.frames_received);
            metrics::counter!("conga_bytes_received_total", &labels).absolute(now.bytes_received);
        }
        let mut gone = std::mem::take(&mut self.domains);
        for usage in node.memory.accounts.usage() {
            let domain = [("domain", usage.domain.kind.to_string()), ("id", usage.domain.id.to_string())];
            let labels = [std::slice::from_ref(&rank), &domain].concat();
            metrics::gauge!("conga_memory_bytes", &labels).set(usage.total() as f64);
            metrics::gauge!("conga_memory_peak_bytes", &labels).set(usage.peak as f64);
            gone.retain(|other| *other != labels);
            self.domains.push(labels);
        }
        gone.iter().for_each(|labels| metrics::gauge!("conga_memory_bytes", labels).set(0.0));
    }
}
