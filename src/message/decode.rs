//! Validates archives, and turns them back into values.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;
use conga_actors::Node;
use conga_actors::messages::Peer;
use conga_core::limits::Limits;
use conga_transport::Payload;
use rkyv::rancor::{BoxedError, Fallible, Source, Strategy};
use rkyv::validation::ArchiveContext;
use rkyv::validation::archive::ArchiveValidator;

use super::Data;
use super::stack::with_room_for;
use crate::{Error, Result};

pub type Checker<'a> = Strategy<ArchiveValidator<'a>, BoxedError>;

pub trait Check: Fallible<Error = BoxedError> + ArchiveContext {}

impl Check for Checker<'_> {}

struct Origin<'a> {
    archive: &'a Payload,
    sender: &'a Peer,
}

impl Fallible for Origin<'_> {
    type Error = BoxedError;
}

pub trait Decode: Fallible<Error = BoxedError> {
    /// A handle to `part` that shares the archive's memory.
    fn share(&self, part: &[u8]) -> Bytes;

    fn node(&self) -> Result<Arc<Node>, BoxedError>;

    fn limits(&self) -> Limits;
}

impl Decode for Origin<'_> {
    fn limits(&self) -> Limits {
        self.sender.limits
    }

    fn share(&self, part: &[u8]) -> Bytes {
        self.archive.share(part)
    }

    fn node(&self) -> Result<Arc<Node>, BoxedError> {
        Node::of(self.sender).ok_or_else(|| BoxedError::new(Error::invalid("the rank has shut down")))
    }
}

/// Decodes a part of an archive that has no rank at hand, to print, hash or compare it.
pub(super) struct Detached;

impl Fallible for Detached {
    type Error = BoxedError;
}

impl Decode for Detached {
    fn share(&self, part: &[u8]) -> Bytes {
        conga_core::wire::aligned_copy(part)
    }

    fn node(&self) -> Result<Arc<Node>, BoxedError> {
        Err(BoxedError::new(Error::invalid("it holds a `Remote` or a `GlobalPtr`, so decode it first")))
    }

    fn limits(&self) -> Limits {
        Limits::default()
    }
}

fn detached<T: Data>(archived: &T::Archived) -> Result<T, BoxedError> {
    with_room_for::<T, _>(|| T::from_archive(archived, &mut Detached))
}

/// Decodes an archived key, so that it is hashed and compared by its type's own `Hash` and `Ord`.
pub fn as_key<T: Data>(archived: &T::Archived) -> T {
    detached(archived).unwrap_or_else(|error| panic!("an archived `{}` is no key: {error}", std::any::type_name::<T>()))
}

/// Prints an archive with its type's own `Debug`, since that may be written to hide secrets.
pub fn print<T: Data + fmt::Debug>(archived: &T::Archived, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    match detached::<T>(archived) {
        Ok(value) => value.fmt(f),
        Err(error) => write!(f, "<{error}>"),
    }
}

/// Bytes that are known to be a valid archive of a `T`.
pub(crate) struct Validated<T> {
    pub bytes: Payload,
    archived: PhantomData<fn() -> T>,
}

impl<T: Data> Validated<T> {
    #[inline]
    pub fn new(bytes: Payload, limits: &Limits) -> Result<Self, Box<Error>> {
        // rkyv's limit is exclusive, and ours is inclusive.
        let mut validator = ArchiveValidator::with_max_depth(&bytes, Some(limits.nesting.saturating_add(1)));
        match rkyv::api::access_with_context::<T::Archived, _, BoxedError>(&bytes, &mut validator) {
            Ok(_) => Ok(Self { bytes, archived: PhantomData }),
            Err(error) => Err(Box::new(explain(&error, limits))),
        }
    }

    #[inline]
    pub fn get(&self) -> &T::Archived {
        // SAFETY: `new` validated these bytes, which never change. An archive is valid at any aligned address.
        unsafe { rkyv::access_unchecked(&self.bytes) }
    }

    #[inline]
    pub fn decode<F: Data>(&self, part: &F::Archived, sender: &Peer) -> Result<F> {
        let origin = &mut Origin { archive: &self.bytes, sender };
        with_room_for::<F, _>(|| F::from_archive(part, origin)).map_err(Error::malformed)
    }
}

/// Validates and decodes bytes from `encode::archive`, such as those that a collective has carried.
pub(crate) fn from_bytes<T: Data>(node: &Arc<Node>, archive: &[u8]) -> Result<T> {
    let archive = Validated::<T>::new(Payload::copy_of(archive), node.limits()).map_err(|error| *error)?;
    archive.decode(archive.get(), node.peer(node.id().index())?)
}

#[cold]
fn explain(error: &BoxedError, limits: &Limits) -> Error {
    // rkyv's errors are private types, and only the trace tells that the depth ran out.
    let (text, most) = (format!("{error:?}"), limits.nesting.get());
    if text.contains("ExceededMaximumSubtreeDepth") {
        Error::Limit { limit: "CONGA_MAX_NESTING", most, asked: most + 1 }
    } else {
        Error::malformed(error)
    }
}

#[cfg(test)]
mod tests {
    use conga_core::wire::{aligned_copy, encode};

    use super::*;

    #[test]
    fn damaged_archives_are_refused_or_read_safely() {
        type Sample = Vec<(String, Option<Box<u64>>)>;
        let intact = encode(&vec![("a string too long to be inline".to_string(), Some(Box::new(7u64))); 3]);
        let (mut random, mut refused) = (fastrand::Rng::with_seed(9), 0);
        for _ in 0..5000 {
            let mut bytes = intact[..intact.len() - random.usize(..2) * random.usize(..intact.len())].to_vec();
            let index = random.usize(..bytes.len());
            bytes[index] = random.u8(..);
            match Validated::<Sample>::new(Payload::holding(aligned_copy(&bytes)), &Limits::default()) {
                Ok(archive) => assert!(archive.get().iter().all(|entry| str::from_utf8(entry.0.as_bytes()).is_ok())),
                Err(error) => refused += usize::from(matches!(*error, Error::Malformed { .. })),
            }
        }
        assert!(refused > 2500);
    }
}
