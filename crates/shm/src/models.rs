//! Loom models of the ring, of sleeping and waking, and of handing the worker between threads. A lost wake-up shows as
//! a deadlock.

use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicBool, AtomicU8};
use loom::sync::{Mutex, Notify};
use loom::thread;
use std::sync::Arc;

use crate::ring::Lines;
use crate::{Consumer, Doorbell, Handover, Producer};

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

/// A rank's worker as `conga-transport` has it, with one ring that holds one frame and one task.
struct Worker {
    handover: Handover,
    /// Whether the doorbell is armed.
    state: Mutex<bool>,
    bell: Doorbell,
    helper: Notify,
    has_frame: AtomicBool,
    task_is_ready: AtomicBool,
    /// Frames and tasks that have been seen to.
    done: AtomicU8,
}

impl Worker {
    fn new() -> Arc<Self> {
        let (handover, state, helper, has_frame, task_is_ready, done) = Default::default();
        Arc::new(Self { handover, state, bell: Doorbell(Arc::default()), helper, has_frame, task_is_ready, done })
    }

    fn wake_helper_if(&self, is_needed: bool) {
        if is_needed {
            self.helper.notify();
        }
    }

    fn send_frame(&self) {
        self.has_frame.store(true, Release);
        if self.bell.claim() {
            self.wake_helper_if(self.handover.post());
        }
    }

    fn wake_task(&self) {
        self.task_is_ready.store(true, Relaxed);
        self.wake_helper_if(self.handover.post());
    }

    /// Under the lock.
    fn pass(&self) -> bool {
        let has_frame = self.has_frame.load(Acquire) && self.has_frame.swap(false, Relaxed);
        let was_posted = self.handover.take_work();
        let has_task = was_posted && self.task_is_ready.load(Relaxed) && self.task_is_ready.swap(false, Relaxed);
        self.done.fetch_add(u8::from(has_frame) + u8::from(has_task), Relaxed);
        has_frame || was_posted
    }

    /// Drives for one pass and then leaves, with or without handing back. A pass that did work wakes the helper only so
    /// that the model ends.
    fn visit(&self, hands_back: bool) {
        let mut state = self.state.try_lock().ok();
        self.wake_helper_if(self.handover.attend());
        if let Some(is_armed) = &mut state {
            if std::mem::take(&mut **is_armed) {
                self.bell.disarm();
            }
            self.wake_helper_if(self.pass());
        }
        drop(state);
        self.wake_helper_if(hands_back && self.handover.hand_back());
    }

    /// The helper thread, with ticks that take no time. It returns once the frame or task is handled, and would sleep
    /// for ever if it missed that.
    fn help(&self) {
        while self.done.load(Relaxed) == 0 {
            while self.handover.is_attended() {
                self.handover.tick();
            }
            let mut is_armed = self.state.lock().unwrap();
            *is_armed = true;
            self.bell.arm();
            let is_asleep = !self.pass() && self.handover.fall_asleep();
            drop(is_armed);
            if is_asleep {
                self.helper.wait()
            } else {
                thread::yield_now()
            }
            self.handover.wake_up();
        }
    }
}

fn hand_over(work: fn(&Worker)) {
    for hands_back in [false, true] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let worker = Worker::new();
            let (sender, visitor) = (worker.clone(), worker.clone());
            let others = [thread::spawn(move || work(&sender)), thread::spawn(move || visitor.visit(hands_back))];
            worker.help();
            others.into_iter().for_each(|other| other.join().unwrap());
            assert_eq!(worker.done.load(Relaxed), 1);
        });
    }
}

#[test]
fn a_frame_is_seen_whenever_a_waiter_comes_and_goes() {
    hand_over(Worker::send_frame);
}

#[test]
fn a_task_is_run_whenever_a_waiter_comes_and_goes() {
    hand_over(Worker::wake_task);
}
