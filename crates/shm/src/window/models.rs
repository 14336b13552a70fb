//! Loom models of the lock and the ducts. A lost wake-up shows as a deadlock, and a torn value as a race.

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use super::duct::{self, Cells, Keeps, Reader, Writer};
use super::lock::{FIXED_WORDS, Lock, LockStatus, Request};

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

fn words(count: usize) -> Vec<AtomicU64> {
    (0..count).map(|_| AtomicU64::new(0)).collect()
}

/// A lock, what it guards, and a bell for each rank.
struct Protected(Lock<Vec<AtomicU64>>, UnsafeCell<u32>, [Notify; 3]);

// SAFETY: loom checks every access to the cell.
unsafe impl Sync for Protected {}

impl Protected {
    fn new() -> Arc<Self> {
        Arc::new(Self(Lock(words(FIXED_WORDS + 3)), UnsafeCell::new(0), Default::default()))
    }

    fn wake(&self) {
        self.0.sleepers().for_each(|(_, request)| self.2[usize::from(request.rank())].notify());
    }

    fn enqueue(&self, rank: u16, exclusive: bool) -> usize {
        let slot = self.0.enqueue(Request::new(rank, exclusive, false)).unwrap();
        self.wake();
        slot
    }

    fn wait(&self, rank: u16, slot: usize) -> LockStatus {
        loop {
            self.0.mark_asleep(slot);
            match self.0.poll(slot) {
                LockStatus::Waiting => self.2[usize::from(rank)].wait(),
                status => return status,
            }
        }
    }

    /// Counts under an exclusive lock and reads under a shared one. Returns what it found.
    fn visit(&self, rank: u16, slot: usize, exclusive: bool) -> (LockStatus, u32) {
        let status = self.wait(rank, slot);
        // SAFETY: loom fails the model if either races.
        let found = unsafe {
            if exclusive { self.1.with_mut(|count| count.replace(*count + 1)) } else { self.1.with(|count| *count) }
        };
        self.0.release(slot);
        self.wake();
        (status, found)
    }
}

fn spawn<T: 'static>(
    protected: &Arc<Protected>,
    body: impl FnOnce(&Protected) -> T + 'static,
) -> thread::JoinHandle<T> {
    let protected = protected.clone();
    thread::spawn(move || body(&protected))
}

#[test]
fn racing_requests_exclude_each_other_and_all_get_their_turn() {
    for exclusive in [true, false] {
        check(3, move || {
            let protected = Protected::new();
            let other =
                spawn(&protected, move |protected| protected.visit(1, protected.enqueue(1, exclusive), exclusive).1);
            let found = protected.visit(0, protected.enqueue(0, true), true).1 + other.join().unwrap();
            assert!(found == 1 || (found == 0 && !exclusive));
        });
    }
}

#[test]
fn a_writer_is_woken_by_the_last_of_two_readers() {
    check(2, || {
        let protected = Protected::new();
        let slots = [(0, false), (1, false), (2, true)].map(|(rank, exclusive)| protected.enqueue(rank, exclusive));
        let readers =
            [0, 1].map(|rank| spawn(&protected, move |protected| protected.visit(rank, slots[rank as usize], false).1));
        protected.visit(2, slots[2], true);
        assert_eq!(readers.map(|reader| reader.join().unwrap()), [0, 0]);
    });
}

#[test]
fn a_later_reader_does_not_overtake_a_waiting_writer() {
    check(2, || {
        let protected = Protected::new();
        let slots = [(0, false), (1, true)].map(|(rank, exclusive)| protected.enqueue(rank, exclusive));
        let writer = spawn(&protected, move |protected| protected.visit(1, slots[1], true));
        let late = spawn(&protected, |protected| protected.visit(2, protected.enqueue(2, false), false).1);
        protected.visit(0, slots[0], false);
        assert_eq!((writer.join().unwrap().1, late.join().unwrap()), (0, 1));
    });
}

#[test]
fn the_next_holder_hears_of_a_dead_one_and_a_waiter_of_a_silent_one() {
    for dead in [true, false] {
        check(3, move || {
            let protected = Protected::new();
            assert_eq!(protected.0.poll(protected.enqueue(1, true)), LockStatus::Held(None));
            let owner = spawn(&protected, move |protected| {
                if dead {
                    protected.0.reap(1)
                } else {
                    protected.0.mark_stuck(1)
                }
                protected.wake();
            });
            let status = protected.wait(0, protected.enqueue(0, true));
            assert_eq!(status, if dead { LockStatus::Held(Some(1)) } else { LockStatus::Stuck(1) });
            owner.join().unwrap();
        });
    }
}

#[derive(Clone)]
struct Modelled(Arc<[AtomicU64]>, Arc<[UnsafeCell<(u64, u8)>]>);

impl Cells for Modelled {
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0[index]
    }

    fn store(&self, cell: u64, stamp: u64, value: &[u8]) {
        // SAFETY: loom fails the model if this races.
        self.1[cell as usize].with_mut(|cell| unsafe { *cell = (stamp, value[0]) });
    }

    fn load(&self, cell: u64, value: &mut [u8]) -> u64 {
        // SAFETY: loom fails the model if this races.
        let (stamp, byte) = self.1[cell as usize].with(|cell| unsafe { *cell });
        value[0] = byte;
        stamp
    }
}

const PUTS: [u8; 4] = [1, 2, 4, 8];

/// Reads while `PUTS` are written and afterwards. `verdict` gets the values, and how many were received and missed.
fn flow(keeps: Keeps, verdict: fn(&[u8], u64, u64)) {
    check(4, move || {
        let cells = Modelled(words(duct::WORDS).into(), (0..keeps.cells()).map(|_| UnsafeCell::new((0, 0))).collect());
        let (mut writer, mut reader) = (Writer::new(cells.clone(), keeps), Reader::new(cells, keeps));
        let writing = thread::spawn(move || {
            (1..).zip(PUTS).for_each(|(puts, value)| writer.write(puts, Some(&[value]), |sum, next| sum[0] += next[0]));
        });
        let mut value = [0];
        let mut read = || reader.read(&mut value).then_some(value[0]);
        let mut values: Vec<_> = (0..3).filter_map(|_| read()).collect();
        writing.join().unwrap();
        values.extend(std::iter::from_fn(read));
        assert!(values.is_sorted_by(|a, b| a < b));
        verdict(&values, reader.received(), reader.missed());
    });
}

#[test]
fn the_latest_value_arrives_and_the_rest_are_counted() {
    flow(Keeps::Latest, |values, received, missed| {
        assert_eq!((values.last(), values.len() as u64, received + missed), (Some(&8), received, 4));
    });
}

#[test]
fn a_bounded_duct_keeps_the_oldest_and_counts_the_rest() {
    flow(Keeps::Oldest(2), |values, received, missed| {
        assert_eq!((&values[..2], values.len() as u64, received + missed), (&PUTS[..2], received, 4));
    });
}

#[test]
fn a_sum_loses_nothing() {
    flow(Keeps::Sum, |values, received, missed| assert_eq!((values.iter().sum::<u8>(), received, missed), (15, 4, 0)));
}
