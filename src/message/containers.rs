//! The standard containers as [`Data`]. Each has the archived form that rkyv gives it. An `Arc` is sent by
//! value.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::Arc;

use bytemuck::TransparentWrapper;
use rkyv::boxed::{ArchivedBox, BoxResolver};
use rkyv::collections::btree_map::{ArchivedBTreeMap, BTreeMapResolver};
use rkyv::collections::btree_set::{ArchivedBTreeSet, BTreeSetResolver};
use rkyv::collections::swiss_table::{ArchivedHashMap, ArchivedHashSet, HashMapResolver, HashSetResolver};
use rkyv::ops::ArchivedRange;
use rkyv::option::ArchivedOption;
use rkyv::rancor::BoxedError;
use rkyv::result::ArchivedResult;
use rkyv::string::{ArchivedString, StringResolver};
use rkyv::traits::CopyOptimization;
use rkyv::tuple::{ArchivedTuple1, ArchivedTuple2, ArchivedTuple3, ArchivedTuple4, ArchivedTuple5, ArchivedTuple6};
use rkyv::vec::{ArchivedVec, VecResolver};
use rkyv::{Archive, Place, Serialize};

use super::data::{Borrowed, Data, Value};
use super::decode::Decode;
use super::encode::Encode;

/// The load factor that rkyv uses for its own hash tables.
const LOAD_FACTOR: (usize, usize) = (7, 8);

/// Writes the items of an `impl Data`, given the archived type, the resolver and the bodies of its three functions.
macro_rules! archived_as {
    (
        $archived:ty, $resolver_type:ty;
        parts |$this:pat_param, $encoder:pat_param| $parts:expr;
        into |$value:pat_param, $resolver:pat_param, $out:pat_param| $into:expr;
        from |$archive:pat_param, $decoder:pat_param| $from:expr;
    ) => {
        type Archived = $archived;
        type Resolver = $resolver_type;

        #[inline]
        fn archive_parts<Enc: Encode + ?Sized>($this: &Self, $encoder: &mut Enc) -> Result<$resolver_type, BoxedError> {
            $parts
        }

        #[inline]
        fn archive_into($value: &Self, $resolver: $resolver_type, $out: Place<$archived>) {
            $into
        }

        #[inline]
        fn from_archive<Dec: Decode + ?Sized>($archive: &$archived, $decoder: &mut Dec) -> Result<Self, BoxedError> {
            $from
        }
    };
}

#[inline]
fn read_all<T: Data, D: Decode + ?Sized>(archived: &[T::Archived], decoder: &mut D) -> Result<Vec<T>, BoxedError> {
    let mut all = Vec::with_capacity(archived.len());
    if T::COPY.is_enabled() {
        // SAFETY: `T::COPY` says that a validated archive has the bytes of a `T`, and `all` has room for every element.
        unsafe {
            std::ptr::copy_nonoverlapping(archived.as_ptr().cast(), all.as_mut_ptr() as *mut u8, size_of_val(archived));
            all.set_len(archived.len());
        }
    } else {
        for each in archived {
            all.push(T::from_archive(each, decoder)?);
        }
    }
    Ok(all)
}

impl<T: Data> Data for Vec<T> {
    archived_as! {
        ArchivedVec<T::Archived>, VecResolver;
        parts |this, encoder| ArchivedVec::serialize_from_slice(Value::wrap_slice(this), encoder);
        into |this, resolver, out| ArchivedVec::resolve_from_len(this.len(), resolver, out);
        from |archived, decoder| read_all(archived, decoder);
    }
}

impl<T: Data> Data for VecDeque<T> {
    archived_as! {
        ArchivedVec<T::Archived>, VecResolver;
        parts |this, encoder| match this.as_slices() {
            (all, []) => ArchivedVec::serialize_from_slice(Value::wrap_slice(all), encoder),
            _ => ArchivedVec::serialize_from_iter::<Value<T>, _, _>(this.iter().map(Value::wrap_ref), encoder),
        };
        into |this, resolver, out| ArchivedVec::resolve_from_len(this.len(), resolver, out);
        from |archived, decoder| read_all(archived, decoder).map(Self::from);
    }
}

fn wrap_array<T, const N: usize>(array: &[T; N]) -> &[Value<T>; N] {
    Value::wrap_slice(array).try_into().expect("it is as long as before")
}

impl<T: Data, const N: usize> Data for [T; N] {
    // SAFETY: an array adds no padding.
    const COPY: CopyOptimization<Self> = unsafe { CopyOptimization::enable_if(T::COPY.is_enabled()) };

    archived_as! {
        [T::Archived; N], [T::Resolver; N];
        parts |this, encoder| wrap_array(this).serialize(encoder);
        into |this, resolver, out| wrap_array(this).resolve(resolver, out);
        from |archived, decoder| match T::COPY.is_enabled() {
            // SAFETY: `T::COPY` says that a validated archive has the bytes of a `T`, and an array adds no padding.
            true => Ok(unsafe { archived.as_ptr().cast::<Self>().read_unaligned() }),
            false => Ok(read_all(archived, decoder)?.try_into().ok().expect("it is as long as its archive")),
        };
    }
}

macro_rules! pointers {
    ($($pointer:ident)*) => {$(
        impl<T: Data> Data for $pointer<T> {
            archived_as! {
                ArchivedBox<T::Archived>, BoxResolver;
                parts |this, encoder| ArchivedBox::serialize_from_ref(Value::<T>::wrap_ref(this), encoder);
                into |this, resolver, out| ArchivedBox::resolve_from_ref(Value::<T>::wrap_ref(this), resolver, out);
                from |archived, decoder| T::from_archive(archived, decoder).map(Self::new);
            }
        }
    )*};
}

pointers!(Box Arc);

impl<T: Data> Data for Box<[T]> {
    archived_as! {
        ArchivedBox<[T::Archived]>, BoxResolver;
        parts |this, encoder| ArchivedBox::serialize_from_ref(Value::wrap_slice(this), encoder);
        into |this, resolver, out| ArchivedBox::resolve_from_ref(Value::wrap_slice(this), resolver, out);
        from |archived, decoder| read_all(archived, decoder).map(Self::from);
    }
}

impl<T: Data> Data for Arc<[T]> {
    archived_as! {
        ArchivedVec<T::Archived>, VecResolver;
        parts |this, encoder| ArchivedVec::serialize_from_slice(Value::wrap_slice(this), encoder);
        into |this, resolver, out| ArchivedVec::resolve_from_len(this.len(), resolver, out);
        from |archived, decoder| read_all(archived, decoder).map(Self::from);
    }
}

impl Data for Arc<str> {
    archived_as! {
        ArchivedString, StringResolver;
        parts |this, encoder| ArchivedString::serialize_from_str(this, encoder);
        into |this, resolver, out| ArchivedString::resolve_from_str(this, resolver, out);
        from |archived, _| Ok(archived.as_str().into());
    }
}

impl<T: Data> Data for Option<T> {
    archived_as! {
        ArchivedOption<T::Archived>, Option<T::Resolver>;
        parts |this, encoder| this.as_ref().map(Borrowed).serialize(encoder);
        into |this, resolver, out| this.as_ref().map(Borrowed).resolve(resolver, out);
        from |archived, decoder| archived.as_ref().map(|some| T::from_archive(some, decoder)).transpose();
    }
}

impl<T: Data, E: Data> Data for Result<T, E> {
    archived_as! {
        ArchivedResult<T::Archived, E::Archived>, Result<T::Resolver, E::Resolver>;
        parts |this, encoder| this.as_ref().map(Borrowed).map_err(Borrowed).serialize(encoder);
        into |this, resolver, out| this.as_ref().map(Borrowed).map_err(Borrowed).resolve(resolver, out);
        from |archived, decoder| match archived {
            ArchivedResult::Ok(value) => T::from_archive(value, decoder).map(Ok),
            ArchivedResult::Err(error) => E::from_archive(error, decoder).map(Err),
        };
    }
}

impl<T: Data> Data for Range<T> {
    archived_as! {
        ArchivedRange<T::Archived>, Range<T::Resolver>;
        parts |this, encoder| (Borrowed(&this.start)..Borrowed(&this.end)).serialize(encoder);
        into |this, resolver, out| (Borrowed(&this.start)..Borrowed(&this.end)).resolve(resolver, out);
        from |archived, decoder| Ok(T::from_archive(&archived.start, decoder)?..T::from_archive(&archived.end, decoder)?);
    }
}

macro_rules! tuples {
    ($($archived:ident: $($type:ident $place:tt),*;)*) => {$(
        impl<$($type: Data),*> Data for ($($type,)*) {
            archived_as! {
                $archived<$($type::Archived),*>, ($($type::Resolver,)*);
                parts |this, encoder| Ok(($($type::archive_parts(&this.$place, encoder)?,)*));
                into |this, resolver, out| ($(Borrowed(&this.$place),)*).resolve(resolver, out);
                from |archived, decoder| Ok(($($type::from_archive(&archived.$place, decoder)?,)*));
            }
        }
    )*};
}

tuples! {
    ArchivedTuple1: A 0;
    ArchivedTuple2: A 0, B 1;
    ArchivedTuple3: A 0, B 1, C 2;
    ArchivedTuple4: A 0, B 1, C 2, D 3;
    ArchivedTuple5: A 0, B 1, C 2, D 3, E 4;
    ArchivedTuple6: A 0, B 1, C 2, D 3, E 4, F 5;
}

fn wrap_entry<'a, K, V>((key, value): (&'a K, &'a V)) -> (&'a Value<K>, &'a Value<V>) {
    (Value::wrap_ref(key), Value::wrap_ref(value))
}

impl<K: Data + Hash + Eq, V: Data, S: BuildHasher + Default + 'static> Data for HashMap<K, V, S> {
    archived_as! {
        ArchivedHashMap<K::Archived, V::Archived>, HashMapResolver;
        parts |this, encoder| {
            let entries = this.iter().map(wrap_entry);
            Self::Archived::serialize_from_iter::<_, _, _, Value<K>, Value<V>, _>(entries, LOAD_FACTOR, encoder)
        };
        into |this, resolver, out| ArchivedHashMap::resolve_from_len(this.len(), LOAD_FACTOR, resolver, out);
        from |archived, decoder| {
            let mut map = Self::with_capacity_and_hasher(archived.len(), S::default());
            for (key, value) in archived.iter() {
                map.insert(K::from_archive(key, decoder)?, V::from_archive(value, decoder)?);
            }
            Ok(map)
        };
    }
}

impl<K: Data + Hash + Eq, S: BuildHasher + Default + 'static> Data for HashSet<K, S> {
    archived_as! {
        ArchivedHashSet<K::Archived>, HashSetResolver;
        parts |this, encoder| {
            Self::Archived::serialize_from_iter::<_, Value<K>, _>(this.iter().map(Value::wrap_ref), LOAD_FACTOR, encoder)
        };
        into |this, resolver, out| ArchivedHashSet::resolve_from_len(this.len(), LOAD_FACTOR, resolver, out);
        from |archived, decoder| archived.iter().map(|key| K::from_archive(key, decoder)).collect();
    }
}

impl<K: Data + Ord, V: Data> Data for BTreeMap<K, V> {
    archived_as! {
        ArchivedBTreeMap<K::Archived, V::Archived>, BTreeMapResolver;
        parts |this, encoder| {
            let entries = this.iter().map(wrap_entry);
            Self::Archived::serialize_from_ordered_iter::<_, _, _, Value<K>, Value<V>, _>(entries, encoder)
        };
        into |this, resolver, out| ArchivedBTreeMap::resolve_from_len(this.len(), resolver, out);
        from |archived, decoder| {
            let read = |(key, value)| Ok((K::from_archive(key, decoder)?, V::from_archive(value, decoder)?));
            archived.iter().map(read).collect()
        };
    }
}

impl<K: Data + Ord> Data for BTreeSet<K> {
    archived_as! {
        ArchivedBTreeSet<K::Archived>, BTreeSetResolver;
        parts |this, encoder| {
            Self::Archived::serialize_from_ordered_iter::<_, Value<K>, _>(this.iter().map(Value::wrap_ref), encoder)
        };
        into |this, resolver, out| ArchivedBTreeSet::resolve_from_len(this.len(), resolver, out);
        from |archived, decoder| archived.iter().map(|key| K::from_archive(key, decoder)).collect();
    }
}
