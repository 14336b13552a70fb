//! Reports to the `metrics` crate.

use conga_transport::{Traffic, Transport};

/// Gives the counters that have changed to whichever recorder the program has installed.
#[derive(Default)]
pub(crate) struct Publisher {
    traffic: Vec<Traffic>,
    domains: Vec<Vec<(&'static str, String)>>,
}

impl Publisher {
    pub fn publish(&mut self, transport: &Transport) {
        let (rank, before) =
            (("rank", transport.id().0.to_string()), std::mem::replace(&mut self.traffic, transport.traffic()));
        let mut before = before.into_iter().peekable();
        for now in &self.traffic {
            // Both lists are in the same order, and the new one has every entry of the old.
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
        for usage in transport.memory.accounts.usage() {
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
