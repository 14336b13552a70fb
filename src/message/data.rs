//! The types that can travel, and how each is archived.
//!
//! rkyv's own traits would not do, since they cut `usize` to 32 bits. So [`Data`] says how a type is written, mostly as
//! rkyv would, and [`AsData`] has rkyv's derives use that for every field.

use std::hash::{Hash, Hasher};

use bytemuck::TransparentWrapper;
use conga_actors::messages::Letter;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use rkyv::traits::CopyOptimization;
use rkyv::with::{ArchiveWith, DeserializeWith, SerializeWith};
use rkyv::{Archive, Place, Portable, Serialize};

use super::decode::{Checker, Decode};
use super::encode::Encode;
use super::layout::Layout;

/// A type that can travel between ranks, as a field or a reply.
///
/// These are: numbers, `bool`, `char`, `String`, `Duration`, `Bytes`, [`Attachment`](crate::Attachment),
/// [`Remote`](crate::Remote), [`GlobalPtr`](crate::GlobalPtr), types marked
/// [`#[conga::message]`](macro@crate::message), any serde type in a [`Serde`](crate::Serde), and `Option`, `Result`,
/// `Range`, `Box`, `Arc`, `Vec`, `VecDeque`, arrays, tuples, maps and sets of those. The attribute is the only way to
/// add a type.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot travel in a message",
    note = "mark your own types with `#[conga::message]`, and wrap others' serde types in `conga::Serde`"
)]
pub trait Data: Layout + Sized {
    /// What a handler reads in place.
    type Archived: Portable + for<'a> CheckBytes<Checker<'a>>;

    #[doc(hidden)]
    type Resolver;

    /// A value has no padding, and its bytes are its archive. Unsafe code relies on that.
    #[doc(hidden)]
    const COPY: CopyOptimization<Self> = CopyOptimization::disable();

    #[doc(hidden)]
    const IS_STREAM: bool = false;

    /// Writes what the value points to. These functions take no `self`, so that they cannot shadow a type's own
    /// methods.
    #[doc(hidden)]
    fn archive_parts<S: Encode + ?Sized>(this: &Self, encoder: &mut S) -> Result<Self::Resolver, BoxedError>;

    #[doc(hidden)]
    fn archive_into(this: &Self, resolver: Self::Resolver, out: Place<Self::Archived>);

    #[doc(hidden)]
    fn from_archive<D: Decode + ?Sized>(archived: &Self::Archived, decoder: &mut D) -> Result<Self, BoxedError>;

    /// Sends it as a handler's reply.
    #[doc(hidden)]
    #[inline]
    fn answer_letter(this: Self, letter: Letter) {
        super::replies::answer(letter, &this);
    }
}

/// Makes rkyv's derives archive a field through [`Data`], when it is named in `#[rkyv(with = …)]`.
pub struct AsData;

impl<T: Data> ArchiveWith<T> for AsData {
    type Archived = T::Archived;
    type Resolver = T::Resolver;

    #[inline]
    fn resolve_with(value: &T, resolver: T::Resolver, out: Place<T::Archived>) {
        T::archive_into(value, resolver, out);
    }
}

impl<T: Data, S: Encode + ?Sized> SerializeWith<T, S> for AsData {
    #[inline]
    fn serialize_with(value: &T, encoder: &mut S) -> Result<T::Resolver, BoxedError> {
        T::archive_parts(value, encoder)
    }
}

impl<T: Data, D: Decode + ?Sized> DeserializeWith<T::Archived, T, D> for AsData {
    #[inline]
    fn deserialize_with(archived: &T::Archived, decoder: &mut D) -> Result<T, BoxedError> {
        T::from_archive(archived, decoder)
    }
}

/// Gives a [`Data`] type rkyv's traits, which rkyv's containers require of their elements.
#[derive(PartialEq, Eq, TransparentWrapper)]
#[repr(transparent)]
pub(super) struct Value<T>(T);

impl<T: Data> Archive for Value<T> {
    // SAFETY: it is `repr(transparent)`, and is archived exactly as its `T` is.
    const COPY_OPTIMIZATION: CopyOptimization<Self> = unsafe { CopyOptimization::enable_if(T::COPY.is_enabled()) };

    type Archived = T::Archived;
    type Resolver = T::Resolver;

    #[inline]
    fn resolve(&self, resolver: T::Resolver, out: Place<T::Archived>) {
        T::archive_into(&self.0, resolver, out);
    }
}

impl<T: Data, S: Encode + ?Sized> Serialize<S> for Value<T> {
    #[inline]
    fn serialize(&self, encoder: &mut S) -> Result<T::Resolver, BoxedError> {
        T::archive_parts(&self.0, encoder)
    }
}

/// As [`Value`], but holds a reference, so that an `&Option<T>` can be archived as an `Option<Borrowed<T>>`.
pub(super) struct Borrowed<'a, T>(pub &'a T);

impl<T: Data> Archive for Borrowed<'_, T> {
    type Archived = T::Archived;
    type Resolver = T::Resolver;

    #[inline]
    fn resolve(&self, resolver: T::Resolver, out: Place<T::Archived>) {
        T::archive_into(self.0, resolver, out);
    }
}

impl<T: Data, S: Encode + ?Sized> Serialize<S> for Borrowed<'_, T> {
    #[inline]
    fn serialize(&self, encoder: &mut S) -> Result<T::Resolver, BoxedError> {
        T::archive_parts(self.0, encoder)
    }
}

impl<T: Hash> Hash for Value<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        hash_key(&self.0, state);
    }
}

/// Hashes a map's key as its archive is hashed, where a `usize` is a `u64`.
pub fn hash_key<T: Hash, H: Hasher>(key: &T, state: &mut H) {
    struct Wide<'a, H>(&'a mut H);

    macro_rules! pass_on {
        ($($method:ident $type:ty),*) => {$(
            fn $method(&mut self, value: $type) {
                self.0.$method(value);
            }
        )*};
    }

    impl<H: Hasher> Hasher for Wide<'_, H> {
        pass_on!(write &[u8], write_u8 u8, write_u16 u16, write_u32 u32, write_u64 u64, write_u128 u128);

        fn write_usize(&mut self, value: usize) {
            self.0.write_u64(value as u64);
        }

        fn finish(&self) -> u64 {
            self.0.finish()
        }
    }

    key.hash(&mut Wide(state));
}

/// Makes a type [`Data`] by its own implementations of rkyv's traits.
macro_rules! data_by_rkyv {
    ($([$($generics:tt)*] $type:ty),* $(,)?) => {$(
        impl<$($generics)*> $crate::message::Data for $type {
            type Archived = <Self as rkyv::Archive>::Archived;
            type Resolver = <Self as rkyv::Archive>::Resolver;

            const COPY: rkyv::traits::CopyOptimization<Self> = <Self as rkyv::Archive>::COPY_OPTIMIZATION;

            #[inline]
            fn archive_parts<S: $crate::message::encode::Encode + ?Sized>(
                this: &Self,
                encoder: &mut S,
            ) -> Result<<Self as rkyv::Archive>::Resolver, rkyv::rancor::BoxedError> {
                rkyv::Serialize::serialize(this, encoder)
            }

            #[inline]
            fn archive_into(
                this: &Self,
                resolver: <Self as rkyv::Archive>::Resolver,
                out: rkyv::Place<rkyv::Archived<Self>>,
            ) {
                rkyv::Archive::resolve(this, resolver, out);
            }

            #[inline]
            fn from_archive<D: $crate::message::decode::Decode + ?Sized>(
                archived: &rkyv::Archived<Self>,
                decoder: &mut D,
            ) -> Result<Self, rkyv::rancor::BoxedError> {
                rkyv::Deserialize::deserialize(archived, decoder)
            }
        }
    )*};
}
pub(crate) use data_by_rkyv;

data_by_rkyv! {
    [] (), [] bool, [] char, [] half::f16, [] half::bf16, [] f32, [] f64,
    [] i8, [] i16, [] i32, [] i64, [] i128, [] u8, [] u16, [] u32, [] u64, [] u128,
    [] String, [] Box<str>, [] std::time::Duration,
}

macro_rules! widened {
    ($($type:ty as $wide:ty),*) => {$(
        impl Data for $type {
            type Archived = rkyv::Archived<$wide>;
            type Resolver = ();

            // SAFETY: with the same size, it has the bytes of the wide number.
            const COPY: CopyOptimization<Self> = unsafe {
                CopyOptimization::enable_if(size_of::<Self>() == size_of::<$wide>() && <$wide>::COPY.is_enabled())
            };

            #[inline]
            fn archive_parts<S: Encode + ?Sized>(_: &Self, _: &mut S) -> Result<(), BoxedError> {
                Ok(())
            }

            #[inline]
            fn archive_into(this: &Self, (): (), out: Place<rkyv::Archived<$wide>>) {
                (*this as $wide).resolve((), out);
            }

            #[inline]
            fn from_archive<D: Decode + ?Sized>(wide: &rkyv::Archived<$wide>, _: &mut D) -> Result<Self, BoxedError> {
                wide.to_native().try_into().map_err(rkyv::rancor::Source::new)
            }
        }
    )*};
}

widened!(usize as u64, isize as i64);
