//! Lets a call that knows which frame comes next wait briefly for it, and use it where it lies in its ring.

use std::cell::Cell;
use std::time::{Duration, Instant};

use conga_core::wire::{HEADER_BYTES, Header, Kind, Priority};

use super::{Watched, current};
use crate::{Lane, Node, Peer};

/// Pauses of the processor, which come to 5 to 15 µs.
const SPINS: u32 = 300;
/// On a shared CPU, for how long the other ranks are given it.
const YIELD_TIME: Duration = Duration::from_micros(100);

#[derive(Clone, Copy)]
enum Patience {
    Spins(u32),
    /// Since when, once it has begun to.
    Yields(Option<Instant>),
}

pub(crate) struct Lookout<'a> {
    links: &'a mut [Watched],
    patience: Cell<Patience>,
}

/// On any thread but the rank's, the lookout sees nothing and never waits.
#[inline(always)]
pub(crate) fn with_lookout<R>(node: &Node, call: impl FnOnce(Lookout<'_>) -> R) -> R {
    let poller = current().filter(|poller| std::ptr::eq(&*poller.node, node));
    let mut links = poller.as_ref().and_then(|poller| Some((poller, poller.links.try_borrow_mut().ok()?)));
    let (links, patience) = match &mut links {
        Some((poller, links)) => {
            poller.attended.set(true);
            (&mut links[..], if poller.crowded { Patience::Yields(None) } else { Patience::Spins(SPINS) })
        }
        None => (&mut [][..], Patience::Spins(0)),
    };
    call(Lookout { links, patience: Cell::new(patience) })
}

impl Lookout<'_> {
    /// `None` once it has waited long enough.
    #[inline]
    pub fn wait(&self) -> Option<()> {
        match self.patience.get() {
            Patience::Spins(left) => {
                self.patience.set(Patience::Spins(left.checked_sub(1)?));
                std::hint::spin_loop();
            }
            Patience::Yields(since) => {
                let since =
                    since.map_or_else(|| Some(Instant::now()), |since| (since.elapsed() < YIELD_TIME).then_some(since));
                self.patience.set(Patience::Yields(Some(since?)));
                std::thread::yield_now();
            }
        }
        Some(())
    }

    /// The body of the neighbour's next frame at the header's priority, if that comes soon and has this header.
    #[inline(always)]
    pub fn watch_for(&self, peer: &Peer, header: Header) -> Option<&[u8]> {
        let link = self.links.iter().find(|link| std::ptr::eq(&*link.peer, peer))?;
        let wanted = Header { sequence: peer.order.expected(header.priority), ..header }.to_bytes();
        loop {
            if let Some(record) = link.reader.front(header.priority) {
                let (found, body) = record.split_first_chunk::<HEADER_BYTES>()?;
                return (*found == wanted && body.len() == header.len as usize).then_some(body);
            }
            self.wait()?;
        }
    }

    /// Removes the piece that `watch_for` gave.
    #[inline(always)]
    pub fn take(&mut self, peer: &Peer, priority: Priority, len: usize) {
        let link = self.links.iter_mut().find(|link| std::ptr::eq(&*link.peer, peer)).expect("it was watched");
        link.reader.skip(priority);
        link.replayed = Some(priority);
        peer.order.pass(priority);
        peer.meter.count(
            false,
            Lane::Shm,
            &Header { len: len as u32, ..Header::new(Kind::Piece, priority, 0, 0, 0) },
            0,
        );
    }
}
