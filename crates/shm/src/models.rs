//! Loom models of the ring and the sleep/wake protocol. A lost wake-up shows as a deadlock.

use loom::sync::Notify;
use loom::thread;
use std::sync::Arc;

use crate::ring::Lines;
use crate::{Consumer, Doorbell, Producer};

/// A doorbell with the socket that carries its wake-ups.
#[derive(Clone)]
struct Sleeper(Doorbell, Arc<Notify>);

impl Sleeper {
    fn new() -> Self {
        Self(Doorbell(Arc::default()), Arc::default())
    }

    fn wake(&self) {
        if self.0.claim() {
            self.1.notify();
        }
    }

    fn until(&self, mut attempt: impl FnMut() -> bool) {
        while !attempt() {
            self.0.arm();
            if attempt() {
                return self.0.disarm();
            }
            self.1.wait();
            self.0.disarm();
        }
    }
}

/// Sends `records` through a ring of `lines`, with both sides sleeping whenever they are stuck.
fn transfer(lines: usize, preemptions: usize, records: Vec<Vec<u8>>) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let memory = Lines::new(lines);
        let (mut producer, mut consumer) = (Producer::new(memory.clone()), Consumer::new(memory));
        let (writer, reader) = (Sleeper::new(), Sleeper::new());
        let sending = thread::spawn({
            let (records, writer, reader) = (records.clone(), writer.clone(), reader.clone());
            move || {
                for record in records {
                    writer.until(|| producer.push(record.len(), |bytes| bytes.copy_from_slice(&record)));
                    reader.wake();
                }
            }
        });
        for record in &records {
            reader.until(|| consumer.pop(|bytes| assert_eq!(bytes, record)).unwrap().is_some());
            if consumer.hand_back() {
                writer.wake();
            }
        }
        assert_eq!(consumer.pop(|_| ()), Ok(None));
        sending.join().unwrap();
    });
}

#[test]
fn a_sleeping_reader_is_woken() {
    transfer(4, 5, vec![vec![1; 8], vec![2; 56]]);
}

#[test]
fn a_writer_that_fills_the_ring_is_woken() {
    transfer(4, 2, (1..=5).map(|byte| vec![byte; 16]).collect());
}

#[test]
fn a_record_wraps_and_old_payload_is_not_taken_for_a_stamp() {
    // The second record covers line 2, where the reader polls for position 10 after the wrap.
    let mut decoy = vec![0; 120];
    decoy[56] = 11;
    transfer(8, 2, vec![vec![1; 8], decoy, vec![3; 120], vec![4; 120], vec![5; 120]]);
}
