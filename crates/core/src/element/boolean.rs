//! Truth values that buffers can hold.

use std::fmt;

/// A `bool` of one byte, in which every pattern of bits is valid: all but 0 are true.
///
/// [`BitAnd`](crate::ReduceOp::BitAnd), [`BitOr`](crate::ReduceOp::BitOr) and [`BitXor`](crate::ReduceOp::BitXor) are
/// logical on it, and false is below true.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Bool(u8);

impl Bool {
    /// Whether it is true.
    #[inline(always)]
    pub const fn get(self) -> bool {
        self.0 != 0
    }
}

impl From<bool> for Bool {
    #[inline(always)]
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl Eq for Bool {}

impl fmt::Debug for Bool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
