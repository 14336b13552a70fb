//! Describes a type's structure, to compute two things from it.
//!
//! Its *fingerprint* is a hash that sender and receiver compare, because rkyv checks that bytes are valid for a type,
//! but not that they were written as that type. Its *footprint* estimates the stack that serialising or decoding it
//! needs.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::{Arc, LazyLock, OnceLock};

use dashmap::DashMap;

use super::{Message, stack};

#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot travel in a message",
    label = "not a type that `conga::Data` lists",
    note = "mark your own types with `#[conga::message]`, and wrap others' serde types in `conga::Serde`"
)]
pub trait Layout: 'static {
    /// Its own size, or 0 if that is small or not fixed.
    const BYTES: usize = 0;
    /// Whether nothing that it points to can be large.
    const IS_FLAT: bool = true;

    fn describe(shape: &mut Shape);

    /// The sizes of all the types in it, itself included.
    fn footprint() -> usize {
        Self::BYTES
    }

    /// Finds the footprint of a type of the user's, which may contain itself.
    fn measure() -> u64 {
        let mut shape = Shape::new();
        shape.of::<Self>();
        shape.footprint as u64
    }

    /// Caches `measure` by type. A generic type cannot cache it in a `static`, which all its instances would share.
    fn measure_once() -> usize {
        static KNOWN: CachedByType = LazyLock::new(DashMap::new);
        cached(&KNOWN, TypeId::of::<Self>(), Self::measure) as usize
    }
}

/// Compiles only if `T` can travel.
pub const fn message_field<T: Layout>() -> usize {
    0
}

/// `T`, unless `CHECK` failed to compile.
pub type Checked<T, const CHECK: usize> = <[T; CHECK] as IntoIterator>::Item;

/// Hashes a description of a type with FNV-1a, which is the same in every build.
pub struct Shape {
    hash: u64,
    seen: Vec<TypeId>,
    /// The types that are being described, with their sizes.
    open: Vec<(TypeId, usize)>,
    footprint: usize,
}

impl Shape {
    fn new() -> Self {
        Self { hash: 0xcbf2_9ce4_8422_2325, seen: Vec::new(), open: Vec::new(), footprint: 0 }
    }

    pub fn word(&mut self, word: &str) {
        // No text contains 0xff, so it separates words.
        for byte in word.bytes().chain([0xff]) {
            self.hash = (self.hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }

    pub fn of<T: Layout + ?Sized>(&mut self) {
        self.add(TypeId::of::<T>(), T::BYTES, T::describe);
    }

    /// A type that was described before is named by its number, which ends recursion.
    fn add(&mut self, id: TypeId, bytes: usize, describe: fn(&mut Self)) {
        match self.seen.iter().position(|seen| *seen == id) {
            Some(number) => {
                self.word(&format!("#{number}"));
                let cycle = self.open.iter().skip_while(|(open, _)| *open != id);
                self.footprint += stack::of_recursion(cycle.map(|(_, bytes)| *bytes).max().unwrap_or(0));
            }
            None => {
                self.seen.push(id);
                self.footprint += bytes;
                self.open.push((id, bytes));
                describe(self);
                self.open.pop();
                self.word(")");
            }
        }
    }
}

/// A number that is worked out on first use, for the `static`s that the macros write.
#[derive(Default)]
pub struct Cached(OnceLock<u64>);

impl Cached {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub fn get(&self, compute: fn() -> u64) -> u64 {
        self.0.get().copied().unwrap_or_else(|| self.fill(compute))
    }

    #[cold]
    fn fill(&self, compute: fn() -> u64) -> u64 {
        *self.0.get_or_init(compute)
    }
}

pub fn fingerprint<M: Message>() -> u64 {
    fingerprint_of::<M, M::Reply>()
}

pub(crate) fn fingerprint_of<T: Layout, Reply: Layout>() -> u64 {
    let mut shape = Shape::new();
    shape.of::<T>();
    shape.of::<Reply>();
    shape.hash
}

/// Caches the fingerprint by type. A generic message cannot cache it in a `static`, which all its instances would
/// share.
pub fn cached_fingerprint<M: Message>() -> u64 {
    static KNOWN: CachedByType = LazyLock::new(DashMap::new);
    cached(&KNOWN, TypeId::of::<M>(), fingerprint::<M>)
}

type CachedByType = LazyLock<DashMap<TypeId, u64>>;

fn cached(known: &CachedByType, id: TypeId, compute: fn() -> u64) -> u64 {
    let found = known.get(&id).map(|found| *found);
    found.unwrap_or_else(|| *known.entry(id).or_insert(compute()))
}

macro_rules! layouts {
    (@inline $($parameter:ident)*) => {
        const BYTES: usize = 0 $(+ $parameter::BYTES)*;
        const IS_FLAT: bool = true $(&& $parameter::IS_FLAT)*;
    };
    // These must not look at their contents, or a type that contains itself would not compile.
    (@heap $($parameter:ident)*) => {
        const IS_FLAT: bool = false;
    };
    ($storage:ident: $($name:literal $type:ty [$($parameter:ident),*];)*) => {$(
        impl<$($parameter: Layout),*> Layout for $type {
            layouts!(@$storage $($parameter)*);

            fn describe(shape: &mut Shape) {
                shape.word($name);
                $(shape.of::<$parameter>();)*
            }

            #[inline]
            fn footprint() -> usize {
                Self::BYTES $(+ $parameter::footprint())*
            }
        }
    )*};
}

layouts! {
    heap:
    "Vec" Vec<T> [T]; "VecDeque" VecDeque<T> [T]; "slice" [T] [T];
    "BTreeSet" BTreeSet<T> [T]; "BTreeMap" BTreeMap<K, V> [K, V];
}

layouts! {
    inline:
    "bool" bool []; "char" char []; "f16" half::f16 []; "bf16" half::bf16 []; "f32" f32 []; "f64" f64 [];
    "i8" i8 []; "i16" i16 []; "i32" i32 []; "i64" i64 []; "i128" i128 [];
    "u8" u8 []; "u16" u16 []; "u32" u32 []; "u64" u64 []; "u128" u128 [];
    "usize" usize []; "isize" isize []; "Bytes" bytes::Bytes [];
    "String" String []; "str" str []; "Duration" std::time::Duration []; "Attachment" super::Attachment [];
    "Option" Option<T> [T]; "Result" Result<T, E> [T, E]; "Range" std::ops::Range<T> [T];
    "tuple" () []; "tuple" (A,) [A]; "tuple" (A, B) [A, B]; "tuple" (A, B, C) [A, B, C];
    "tuple" (A, B, C, D) [A, B, C, D]; "tuple" (A, B, C, D, E) [A, B, C, D, E];
    "tuple" (A, B, C, D, E, F) [A, B, C, D, E, F];
}

macro_rules! pointers {
    ($($pointer:ident)*) => {$(
        impl<T: Layout + ?Sized> Layout for $pointer<T> {
            const IS_FLAT: bool = false;

            fn footprint() -> usize {
                T::footprint()
            }

            fn describe(shape: &mut Shape) {
                shape.word(stringify!($pointer));
                shape.of::<T>();
            }
        }
    )*};
}

pointers!(Box Arc);

impl<T: Layout, const N: usize> Layout for [T; N] {
    const BYTES: usize = size_of::<Self>();
    const IS_FLAT: bool = T::IS_FLAT;

    fn footprint() -> usize {
        Self::BYTES + T::footprint()
    }

    fn describe(shape: &mut Shape) {
        shape.word(&format!("array of {N}"));
        shape.of::<T>();
    }
}

impl<K: Layout, V: Layout, S: 'static> Layout for HashMap<K, V, S> {
    const IS_FLAT: bool = false;

    fn footprint() -> usize {
        <(K, V)>::footprint()
    }

    fn describe(shape: &mut Shape) {
        shape.word("HashMap");
        shape.of::<K>();
        shape.of::<V>();
    }
}

impl<T: Layout, S: 'static> Layout for HashSet<T, S> {
    const IS_FLAT: bool = false;

    fn footprint() -> usize {
        T::footprint()
    }

    fn describe(shape: &mut Shape) {
        shape.word("HashSet");
        shape.of::<T>();
    }
}
