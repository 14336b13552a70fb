//! Any serde type as [`Data`]. It travels as MessagePack with its fields' names, so that a receiver can tell when its
//! own type differs.

mod precheck;
mod rounding;
mod strict;

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{fmt, io};

use actix::dev::{MessageResponse, OneshotSender};
use precheck::Findings;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::{BoxedError, Source};
use rkyv::vec::{ArchivedVec, VecResolver};
use rkyv::{Place, Portable};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use strict::Rules;

use super::Data;
use super::decode::{Decode, Detached};
use super::encode::Encode;
use super::layout::{Layout, Shape};
use crate::Error;

/// Lets any serde type be a field or a reply. For a type of your own, `#[conga::message(serde)]` does the same with no
/// wrapper.
///
/// ```
/// use conga::Serde;
///
/// #[conga::message(reply = Serde<serde_json::Value>)]
/// struct Open {
///     path: Serde<std::path::PathBuf>,
/// }
/// ```
///
/// It is not read in place: a handler decodes it. That fails if a field is missing, is unknown to the receiver, or has
/// a value that the receiver's type does not hold exactly. Sending fails for a value that would come out as another,
/// which is `Some` of `None`, `()` or JSON's `null`.
///
/// Inside a flattened field, or an untagged or internally tagged enum, serde skips unknown fields
/// unless you add `deny_unknown_fields`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Serde<T>(
    /// The value.
    pub T,
);

impl<T> From<T> for Serde<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for Serde<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for Serde<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: 'static, A: actix::Actor, M: actix::Message<Result = Self>> MessageResponse<A, M> for Serde<T> {
    fn handle(self, _: &mut A::Context, answer: Option<OneshotSender<Self>>) {
        if let Some(answer) = answer {
            let _ = answer.send(self);
        }
    }
}

impl<T: 'static> Layout for Serde<T> {
    fn describe(shape: &mut Shape) {
        shape.word("Serde");
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Data for Serde<T> {
    type Archived = ArchivedSerde<T>;
    type Resolver = SerdeResolver;

    fn archive_parts<S: Encode + ?Sized>(this: &Self, encoder: &mut S) -> Result<SerdeResolver, BoxedError> {
        ArchivedSerde::write(&this.0, encoder)
    }

    fn archive_into(_: &Self, resolver: SerdeResolver, out: Place<ArchivedSerde<T>>) {
        resolver.resolve(out);
    }

    fn from_archive<D: Decode + ?Sized>(archived: &ArchivedSerde<T>, decoder: &mut D) -> Result<Self, BoxedError> {
        archived.read(decoder).map(Self)
    }
}

/// A serde value that has yet to be decoded.
#[derive(Portable, CheckBytes)]
#[bytecheck(crate = rkyv::bytecheck)]
#[repr(transparent)]
pub struct ArchivedSerde<T>(ArchivedVec<u8>, PhantomData<fn() -> T>);

pub struct SerdeResolver {
    start: usize,
    len: usize,
}

impl SerdeResolver {
    pub fn resolve<T>(self, out: Place<ArchivedSerde<T>>) {
        rkyv::munge::munge!(let ArchivedSerde(bytes, _) = out);
        ArchivedVec::resolve_from_len(self.len, VecResolver::from_pos(self.start), bytes);
    }
}

struct Writer<'a, S: ?Sized>(&'a mut S);

impl<S: Encode + ?Sized> io::Write for Writer<'_, S> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // The encoder remembers why it failed.
        self.0.write(bytes).map(|()| bytes.len()).map_err(|_| io::ErrorKind::Other.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<T: Serialize + DeserializeOwned> ArchivedSerde<T> {
    pub fn write<S: Encode + ?Sized>(value: &T, encoder: &mut S) -> Result<SerdeResolver, BoxedError> {
        let findings = Findings::default();
        precheck::check(value, encoder.limits(), &findings).map_err(|error| encoder.fail(error))?;
        let start = encoder.pos();
        // Inside flattened fields and untagged enums, serde always reads the human-readable form, so write that one.
        let mut serializer = rmp_serde::Serializer::new(Writer(encoder)).with_struct_map().with_human_readable();
        value.serialize(&mut serializer).map_err(BoxedError::new)?;
        findings.wide.get().serialize(&mut serializer).map_err(BoxedError::new)?;
        Ok(SerdeResolver { start, len: encoder.pos() - start })
    }

    pub fn read<D: Decode + ?Sized>(&self, decoder: &D) -> Result<T, BoxedError> {
        let mut deserializer = rmp_serde::Deserializer::from_read_ref(&self.0[..]).with_human_readable();
        deserializer.set_max_depth(usize::MAX);
        let rules = Rules::new(decoder.limits().nesting.get());
        let mut read = || {
            let value = T::deserialize(rules.apply(&mut deserializer)).map_err(|problem| problem.to_string())?;
            if <[u32; 2]>::deserialize(&mut deserializer).ok() != Some(rules.findings.wide.get()) {
                return Err("its 128-bit integers have other types".into());
            }
            // A skipped field is not unknown if the type writes it too, as it does its tag. The check removes those.
            if !rules.findings.skipped.borrow().is_empty() || rules.findings.rounding.borrow().is_possible() {
                precheck::check(&value, &decoder.limits(), &rules.findings).map_err(|problem| problem.to_string())?;
            }
            if rules.findings.rounding.borrow().has_happened() {
                return Err("a number would be rounded".into());
            }
            match rules.findings.skipped.borrow().first() {
                Some((_, field)) => Err(format!("it has no field `{field}`")),
                None => Ok(value),
            }
        };
        read().map_err(|problem: String| {
            let name = std::any::type_name::<T>();
            BoxedError::new(Error::invalid(format!("what was sent does not fit this build's `{name}`: {problem}")))
        })
    }
}

impl<T: Serialize + DeserializeOwned + fmt::Debug> fmt::Debug for ArchivedSerde<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.read(&Detached) {
            Ok(value) => value.fmt(f),
            Err(error) => write!(f, "<{error}>"),
        }
    }
}
