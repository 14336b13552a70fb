//! Requests to one peer that wait for its answer.

use std::task::{Poll, Waker};

use conga_core::memory::Reservation;
use conga_core::pending::Pending;
use conga_core::wire::{Found, Refusal};
use conga_core::{Error, Result};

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

/// A request's token is its number.
#[derive(Default)]
pub(super) struct Answers {
    pub calls: Pending<Answered>,
    last_token: u64,
}

impl Answers {
    #[inline]
    pub fn open(&mut self) -> u64 {
        self.last_token += 1;
        self.calls.open(self.last_token, ());
        self.last_token
    }

    #[inline]
    pub fn resolve(&mut self, token: u64, answer: Answered) {
        self.calls.resolve(token, answer);
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.calls.resolve_all(|()| Err(error.clone().into()));
    }

    #[inline]
    pub fn poll(&mut self, token: u64, waker: &Waker) -> Poll<Answered> {
        self.calls.poll(token, waker)
    }

    pub fn close(&mut self, token: u64) {
        self.calls.close(token);
    }
}
