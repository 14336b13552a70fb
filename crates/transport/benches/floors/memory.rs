//! The ways between the heaps of two processes: through shared slots, which are filled through the caches or past
//! them, or by a read that the kernel makes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use conga_core::limits::SLICE_BYTES;

use crate::{KIB, Pipe};

const SLOTS: usize = 8;

#[derive(Default)]
#[repr(align(128))]
pub struct Count(pub AtomicUsize);

/// One direction. Its counts say how many pieces were given and taken.
#[derive(Default)]
struct Channel {
    given: Count,
    taken: Count,
    /// Where the piece that is being read lies in its sender's heap.
    address: AtomicU64,
    slots: [spin::mutex::SpinMutex<Slot>; SLOTS],
}

#[derive(Default)]
#[repr(align(128))]
struct Slot(Vec<u8>);

struct End {
    outgoing: Arc<Channel>,
    incoming: Arc<Channel>,
    /// `None` if the kernel copies.
    slot_bytes: Option<usize>,
    past_caches: bool,
    given: usize,
    taken: usize,
}

pub fn wait_for(count: &Count, least: usize) {
    while count.0.load(Acquire) < least {
        std::hint::spin_loop();
    }
}

impl End {
    fn give(&mut self, put: impl FnOnce(&Channel, usize)) {
        put(&self.outgoing, self.given % SLOTS);
        self.given += 1;
        self.outgoing.given.0.store(self.given, Release);
    }

    fn take(&mut self, get: impl FnOnce(&Channel, usize)) {
        wait_for(&self.incoming.given, self.taken + 1);
        get(&self.incoming, self.taken % SLOTS);
        self.taken += 1;
        self.incoming.taken.0.store(self.taken, Release);
    }

    fn read_across(&mut self, out: &[u8], into: &mut [u8]) {
        if !out.is_empty() {
            self.give(|channel, _| channel.address.store(out.as_ptr().expose_provenance() as u64, Relaxed));
        }
        if !into.is_empty() {
            self.take(|channel, _| {
                let ranges = [(channel.address.load(Relaxed), into), (0, &mut [][..])];
                conga_sys::process::read_memory(std::process::id() as i32, ranges).expect("a process may read itself");
            });
        }
        wait_for(&self.outgoing.taken, self.given);
    }
}

impl Pipe for End {
    fn exchange(&mut self, out: &[u8], into: &mut [u8]) {
        let Some(slot_bytes) = self.slot_bytes else { return self.read_across(out, into) };
        let (mut out, mut into) = (out.chunks(slot_bytes), into.chunks_mut(slot_bytes));
        while out.len() + into.len() > 0 {
            if let Some(piece) = out.next() {
                wait_for(&self.outgoing.taken, (self.given + 1).saturating_sub(SLOTS));
                let copy = if self.past_caches {
                    |into: &mut [u8], from: &[u8]| conga_shm::copy_past_caches(into, from, false)
                } else {
                    <[u8]>::copy_from_slice
                };
                self.give(|channel, slot| {
                    let room = &mut channel.slots[slot].lock().0;
                    room.resize(piece.len(), 0);
                    copy(room, piece);
                });
            }
            if let Some(piece) = into.next() {
                self.take(|channel, slot| piece.copy_from_slice(&channel.slots[slot].lock().0));
            }
        }
    }

    fn piece_bytes(&self) -> usize {
        SLICE_BYTES
    }
}

pub fn ways() -> Vec<[Box<dyn Pipe>; 2]> {
    let pair = |(slot_bytes, past_caches)| {
        let [one, other] = [(); 2].map(|()| Arc::<Channel>::default());
        [(one.clone(), other.clone()), (other, one)].map(|(outgoing, incoming)| {
            Box::new(End { outgoing, incoming, slot_bytes, past_caches, given: 0, taken: 0 }) as _
        })
    };
    let by_kernel = (!conga_sys::IS_PORTABLE).then_some((None, false));
    [(Some(32 * KIB), false), (Some(SLICE_BYTES), false), (Some(SLICE_BYTES), true)]
        .into_iter()
        .chain(by_kernel)
        .map(pair)
        .collect()
}
