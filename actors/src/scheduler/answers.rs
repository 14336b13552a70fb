//! Requests to one peer that wait for its answer.

use std::task::{Poll, Waker};

use conga_core::memory::Reservation;
use conga_core::wire::{Found, Refusal};
use conga_core::{Error, Result};
use slab::Slab;

use crate::lanes::Parcel;

#[derive(Debug)]
pub enum Answer {
    /// Charged to the queues until it is taken, unless it is tiny.
    Reply(Parcel, Option<Box<Reservation>>),
    Found(Option<Box<Found>>),
    Flushed,
    Exited(Box<Refusal>),
}

pub type Answered = Result<Answer, Box<Error>>;

struct Slot {
    generation: u32,
    waker: Option<Waker>,
    answer: Option<Answered>,
}

/// A token holds a slot and its generation, so that a late answer never reaches a newer request.
#[derive(Default)]
pub(super) struct Answers {
    slots: Slab<Slot>,
    generation: u32,
}

impl Answers {
    #[inline]
    pub fn open(&mut self) -> u64 {
        self.generation = self.generation.wrapping_add(1);
        let key = self.slots.insert(Slot { generation: self.generation, waker: None, answer: None });
        u64::from(self.generation) << 32 | key as u64
    }

    #[inline]
    fn slot(&mut self, token: u64) -> Option<&mut Slot> {
        self.slots.get_mut(token as u32 as usize).filter(|slot| u64::from(slot.generation) == token >> 32)
    }

    #[inline]
    pub fn resolve(&mut self, token: u64, answer: Answered) {
        if let Some(slot) = self.slot(token) {
            slot.fill(answer);
        }
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.slots.iter_mut().for_each(|(_, slot)| slot.fill(Err(error.clone().into())));
    }

    /// Frees the slot once it is ready.
    #[inline]
    pub fn poll(&mut self, token: u64, waker: &Waker) -> Poll<Answered> {
        let slot = self.slot(token).expect("a request is polled only while it is open");
        let Some(answer) = slot.answer.take() else {
            slot.waker = Some(waker.clone());
            return Poll::Pending;
        };
        self.close(token);
        Poll::Ready(answer)
    }

    #[inline]
    pub fn close(&mut self, token: u64) {
        self.slots.remove(token as u32 as usize);
    }
}

impl Slot {
    #[inline]
    fn fill(&mut self, answer: Answered) {
        self.answer.get_or_insert(answer);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
