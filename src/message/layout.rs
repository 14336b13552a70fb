//! Describes a type's structure, to compute two things from it.
//!
//! Its *fingerprint* is a hash that sender and receiver compare, because rkyv checks that bytes are valid for a type,
//! but not that they were written as that type. Its *footprint* estimates the stack that serialising or decoding it
//! needs.

use std::any::TypeId;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::{Arc, LazyLock};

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
    fn measure() -> usize {
        let mut shape = Shape::new();
        shape.of::<Self>();
        shape.footprint
    }

    /// Caches `measure` by type. A generic type cannot cache it in a `static`, which all its instances would share.
    fn measure_once() -> usize {
        static KNOWN: LazyLock<DashMap<TypeId, usize>> = LazyLock::new(DashMap::new);
        cached::<Self, _>(&KNOWN, Self::measure)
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

    /// A type that was described before is named by its number, which ends recursion.
    pub fn of<T: Layout + ?Sized>(&mut self) {
        match self.seen.iter().position(|seen| *seen == TypeId::of::<T>()) {
            Some(number) => {
                self.word(&format!("#{number}"));
                let cycle = self.open.iter().skip_while(|(open, _)| *open != TypeId::of::<T>());
                self.footprint += stack::of_recursion(cycle.map(|(_, bytes)| *bytes).max().unwrap_or(0));
            }
            None => {
                self.seen.push(TypeId::of::<T>());
                self.footprint += T::BYTES;
                self.open.push((TypeId::of::<T>(), T::BYTES));
                T::describe(self);
                self.open.pop();
                self.word(")");
            }
        }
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
    static KNOWN: LazyLock<DashMap<TypeId, u64>> = LazyLock::new(DashMap::new);
    cached::<M, _>(&KNOWN, fingerprint::<M>)
}

fn cached<T: ?Sized + 'static, V: Copy>(known: &DashMap<TypeId, V>, compute: fn() -> V) -> V {
    let found = known.get(&TypeId::of::<T>()).map(|found| *found);
    found.unwrap_or_else(|| *known.entry(TypeId::of::<T>()).or_insert(compute()))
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
