//! Messages and replies as they arrived.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use conga_actors::messages::Peer;
use conga_actors::messages::Receipt;
use conga_transport::{Body, Payload};

use super::decode::Validated;
use super::{Cancellation, Data, Message, Outgoing};
use crate::memory::Domain;
use crate::{Error, Result};

/// A message from a rank. It derefs to the validated rkyv archive, which is read in place.
///
/// It holds its sender's credit until it is dropped, so holding many makes the sender wait, unless you
/// [`keep`](Self::keep) them. To forward it, pass it to [`Remote::tell`](crate::Remote::tell) or
/// [`Remote::ask`](crate::Remote::ask).
///
/// It prints as its message does, if that is `Debug` and not generic.
pub struct Incoming<M> {
    pub(super) archive: Validated<M>,
    pub(super) receipt: Receipt,
}

impl<M: Message> Incoming<M> {
    /// The number in the job of the rank that sent it. For a [`Client`](crate::Client), it is a number of 65,536 or
    /// more, which no rank has.
    pub fn sender(&self) -> usize {
        self.receipt.origin.index()
    }

    /// Tells whether the asker has given up. See [`Remote::cancellable`](crate::Remote::cancellable).
    pub fn cancellation(&self) -> Cancellation {
        Cancellation(self.receipt.demand.clone())
    }

    /// Gives the sender its credit back, and charges the message to `domain` until it is dropped. If the domain
    /// has no room, nothing changes.
    pub fn keep(&mut self, domain: &Domain) -> Result<()> {
        self.receipt.keep(domain)
    }

    /// An owned copy.
    pub fn decode(&self) -> Result<M> {
        self.decode_field(self.archive.get())
    }

    /// An owned copy of one part, such as a [`Remote`](crate::Remote) or an [`Attachment`](super::Attachment).
    pub fn decode_field<F: Data>(&self, field: &F::Archived) -> Result<F> {
        self.archive.decode(field, self.receipt.sender())
    }
}

impl<M: Message> actix::Message for Incoming<M> {
    type Result = M::Reply;
}

impl<M: Message> Outgoing for Incoming<M> {
    type Message = M;

    fn with_body<R>(&self, _: &Peer, send: impl FnOnce(&mut Body<'_>) -> R) -> Result<R, Box<Error>> {
        let bytes = &self.archive.bytes;
        Ok(send(&mut bytes.held().cloned().map_or(Body::Borrowed(bytes), Body::Owned)))
    }
}

/// A reply from [`Remote::ask_in_place`](crate::Remote::ask_in_place). It derefs to the validated rkyv archive.
pub struct Reply<T> {
    archive: Validated<T>,
    sender: Arc<Peer>,
}

impl<T: Data> Reply<T> {
    #[inline]
    pub(crate) fn new(bytes: Payload, sender: Arc<Peer>) -> Result<Self> {
        Ok(Self { archive: Validated::new(bytes, &sender.limits).map_err(|error| *error)?, sender })
    }

    /// An owned copy.
    #[inline]
    pub fn decode(&self) -> Result<T> {
        self.decode_field(self.archive.get())
    }

    /// An owned copy of one part.
    #[inline]
    pub fn decode_field<F: Data>(&self, field: &F::Archived) -> Result<F> {
        self.archive.decode(field, &self.sender)
    }
}

macro_rules! read_in_place {
    ($($holder:ident: $bound:ident),*) => {$(
        impl<T: $bound> Deref for $holder<T> {
            type Target = T::Archived;

            #[inline]
            fn deref(&self) -> &T::Archived {
                self.archive.get()
            }
        }
    )*};
}

read_in_place!(Incoming: Message, Reply: Data);

impl<M: Message> fmt::Debug for Incoming<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.decode().as_ref().ok().and_then(M::as_debug) {
            Some(message) => message.fmt(f),
            None => f.debug_struct(M::NAME).field("bytes", &self.archive.bytes.len()).finish_non_exhaustive(),
        }
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").field("bytes", &self.archive.bytes.len()).finish_non_exhaustive()
    }
}

/// `(&MaybeDebug(value)).get()` finds [`IsDebug`] first if the value is, and [`IsNotDebug`] otherwise.
pub struct MaybeDebug<'a, T>(pub &'a T);

pub trait IsDebug<'a> {
    fn get(&self) -> Option<&'a dyn fmt::Debug>;
}

impl<'a, T: fmt::Debug> IsDebug<'a> for MaybeDebug<'a, T> {
    fn get(&self) -> Option<&'a dyn fmt::Debug> {
        Some(self.0)
    }
}

pub trait IsNotDebug<'a> {
    fn get(&self) -> Option<&'a dyn fmt::Debug> {
        None
    }
}

impl<'a, T> IsNotDebug<'a> for &MaybeDebug<'a, T> {}
