//! Stubs for a build without CUDA. No value of these types can exist, so the code that uses them needs no `cfg` of its
//! own, and the compiler drops it.

use std::convert::Infallible;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use conga_core::memory::Reservation;
use conga_core::{Error, Result};

use super::{Handle, Kernel, Op, Span};
use crate::Reduction;

macro_rules! never {
    ($($type:ident { $(fn $method:ident($($receiver:tt)*) ($($argument:ty),*) $(-> $result:ty)?;)* })*) => {$(
        #[derive(Clone)]
        pub struct $type(Infallible);

        impl $type {$(
            pub fn $method(self: $($receiver)*, $(_: $argument),*) $(-> $result)? {
                match self.0 {}
            }
        )*}
    )*};
}

never! {
    Cuda {
        fn ordinal(&Self)() -> usize;
        fn allocate(&Self)(usize) -> Result<Span>;
        fn map(&Self)(&Handle) -> Result<Span>;
        fn pin(&Self)(usize) -> Result<Pinned>;
        fn all_gates_open(&Self)() -> Option<AllGatesOpen>;
        fn has_loaded(&Self)(Reduction, Option<&Kernel>) -> bool;
        fn load(&Self)(&AllGatesOpen, Reduction, Option<&Kernel>) -> Result<()>;
    }
    Stream {
        fn submit(&mut Self)(Vec<Op>);
        fn finish(&Self)();
        fn poll(&mut Self)() -> Option<(Vec<Op>, Result<()>)>;
    }
    Fence {
        fn is_reached(&Self)() -> Result<bool>;
    }
    Gates {
        fn is_any_closed(&Self)() -> bool;
        fn open(&Self)(Option<u64>);
    }
    Gate {
        fn open(&Self)();
    }
    AllGatesOpen {}
}

impl Cuda {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        Err(Error::Device { ordinal, problem: "this program was built without Conga's feature `cuda`".into() })
    }
}

impl Stream {
    pub fn new(cuda: Arc<Cuda>) -> Result<Self> {
        match cuda.0 {}
    }
}

pub struct Pinned {
    never: Infallible,
    pub charge: Option<Reservation>,
}

impl Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self.never {}
    }
}

impl DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        match self.never {}
    }
}

/// There is no CUDA state to put back.
pub struct ThreadStateGuard(());

impl ThreadStateGuard {
    pub fn begin() -> Self {
        Self(())
    }
}
