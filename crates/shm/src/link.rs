//! The segment that joins two ranks: for each of them a doorbell, and a ring per priority to read from.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use crate::mapping::{Mapping, Word, grow_file};
use crate::ring::{Lines, max_record};
use crate::{Consumer, Doorbell, Producer};

pub const RINGS: usize = 3;
/// 128 KiB: small enough to stay in a second-level cache.
const LINES: usize = 2048;
pub const MAX_RECORD: usize = max_record(LINES);

const DOORBELL_BYTES: usize = 4096;
const SIDE_BYTES: usize = DOORBELL_BYTES + RINGS * Lines::bytes(LINES);

#[derive(Debug)]
pub struct LinkEnd {
    pub producers: [Producer; RINGS],
    pub consumers: [Consumer; RINGS],
    pub own_bell: Doorbell,
    pub peer_bell: Doorbell,
}

impl LinkEnd {
    /// One end, and the file from which the peer opens the other.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let file = conga_sys::memory::shared_file("conga-link")?;
        grow_file(&file, 2 * SIDE_BYTES as u64)?;
        Ok((Self::map(file.as_fd(), 0, SIDE_BYTES)?, file))
    }

    /// # Safety
    /// The file must come from [`create`](Self::create), and be opened once: a ring has one producer and one consumer.
    pub unsafe fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        Self::map(file, SIDE_BYTES, 0)
    }

    fn map(file: BorrowedFd<'_>, own: usize, peer: usize) -> io::Result<Self> {
        let mapping = Arc::new(Mapping::new(file, 0, 2 * SIDE_BYTES)?);
        let lines = |side, ring| Lines::new(&mapping, side + DOORBELL_BYTES + ring * Lines::bytes(LINES), LINES);
        Ok(Self {
            producers: std::array::from_fn(|ring| Producer::new(lines(peer, ring))),
            consumers: std::array::from_fn(|ring| Consumer::new(lines(own, ring))),
            own_bell: Doorbell(Word::new(mapping.clone(), own)),
            peer_bell: Doorbell(Word::new(mapping.clone(), peer)),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_ring_behaves_like_a_queue_and_is_never_full_when_drained() {
        let (mut near, file) = LinkEnd::create().unwrap();
        // SAFETY: it has just been created.
        let mut far = unsafe { LinkEnd::open(file.as_fd()) }.unwrap();
        let (producer, consumer) = (&mut near.producers[1], &mut far.consumers[1]);
        let (mut random, mut queue) = (fastrand::Rng::with_seed(3), VecDeque::new());
        for _ in 0..20_000 {
            if random.bool() {
                let most = [64, 1000, MAX_RECORD][random.usize(..3)];
                let mut record = vec![0; random.usize(..=most)];
                random.fill(&mut record);
                match producer.push(record.len(), |bytes| bytes.copy_from_slice(&record)) {
                    true => queue.push_back(record),
                    false => assert!(!queue.is_empty()),
                }
            } else {
                assert_eq!(consumer.pop(<[u8]>::to_vec), Ok(queue.pop_front()));
                consumer.hand_back();
            }
        }
    }
}
