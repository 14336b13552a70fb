//! Requests to one peer that wait for its answer.

use std::task::{Poll, Waker};

use conga_core::memory::Reservation;
use conga_core::pending::Pending;
use conga_core::wire::{Found, Header, Refusal};
use conga_core::{Error, NodeId, Result};

use conga_transport::Payload;

#[derive(Debug)]
pub enum Answer {
    /// Charged to the queues until it is taken, unless it is tiny.
    Reply(Payload, Option<Box<Reservation>>),
    Found(Option<Box<Found>>),
    Flushed,
    Exited(Box<Refusal>),
}

pub type Answered = Result<Answer, Box<Error>>;

/// A request's token is its number.
#[derive(Default)]
pub(super) struct Answers {
    pub calls: Pending<Answered>,
    count: u64,
}

impl Answers {
    #[inline]
    pub fn open(&mut self, origin: Option<NodeId>) -> u64 {
        self.count += 1;
        let token = Header::request_token(self.count, origin);
        self.calls.open(token, ());
        token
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
