//! The way between shared buffers: each end reads the other's where it lies.

use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Relaxed, Release};

use conga_core::limits::SLICE_BYTES;

use crate::memory::{Count, wait_for};
use crate::{Pipe, add};

/// What one end has lent. Its counts are of exchanges.
#[derive(Default)]
struct Loans {
    address: AtomicPtr<u8>,
    lent: Count,
    returned: Count,
}

struct End {
    ours: Arc<Loans>,
    theirs: Arc<Loans>,
    copy: fn(&mut [u8], &[u8]),
    exchanges: usize,
}

impl End {
    fn borrow(&mut self, out: &[u8], into: &mut [u8], read: fn(&mut [u8], &[u8])) {
        self.exchanges += 1;
        self.ours.address.store(out.as_ptr().cast_mut(), Relaxed);
        self.ours.lent.0.store(self.exchanges, Release);
        wait_for(&self.theirs.lent, self.exchanges);
        // SAFETY: the other end lends as many bytes as `into` has, and waits until they are returned.
        read(into, unsafe { std::slice::from_raw_parts(self.theirs.address.load(Relaxed), into.len()) });
        self.theirs.returned.0.store(self.exchanges, Release);
        wait_for(&self.ours.returned, self.exchanges);
    }
}

impl Pipe for End {
    fn exchange(&mut self, out: &[u8], into: &mut [u8]) {
        self.borrow(out, into, self.copy);
    }

    fn exchange_terms(&mut self, out: &[u8], sums: &mut [u8], _: &mut [u8]) {
        self.borrow(out, sums, add);
    }

    fn piece_bytes(&self) -> usize {
        SLICE_BYTES
    }
}

pub fn ways() -> Vec<[Box<dyn Pipe>; 2]> {
    let pair = |copy| {
        let [one, other] = [(); 2].map(|()| Arc::<Loans>::default());
        [(one.clone(), other.clone()), (other, one)]
            .map(|(ours, theirs)| Box::new(End { ours, theirs, copy, exchanges: 0 }) as _)
    };
    let copies = [
        <[u8]>::copy_from_slice as fn(&mut [u8], &[u8]),
        |into: &mut [u8], from: &[u8]| conga_shm::copy_past_caches(into, from, false),
        |into: &mut [u8], from: &[u8]| conga_shm::copy_past_caches(into, from, true),
    ];
    copies.map(pair).into()
}
