//! Owns one of libfabric's objects.

use std::ffi::c_int;
use std::io;
use std::ptr::null_mut;

use super::abi::{FI_ENABLE, Fid};
use super::library::check;

/// A `T` begins with a [`Fid`]. It must be dropped before the object that it was opened from.
pub struct Object<T>(pub *mut T);

// SAFETY: any thread may use a domain and all that is in it, one at a time.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    /// `open` is the library's `call`, which gives the object through its argument.
    pub fn open(call: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> io::Result<Self> {
        let mut object = null_mut();
        check(call, open(&mut object)).map(|()| Self(object))
    }

    pub fn fid(&self) -> *mut Fid {
        self.0.cast()
    }

    pub fn bind<U>(&self, to: &Object<U>, flags: u64) -> io::Result<()> {
        // SAFETY: both are open.
        check("fi_bind", unsafe { ((*(*self.fid()).ops).bind)(self.fid(), to.fid(), flags) })
    }

    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: it is open, and the command takes no argument.
        check("fi_enable", unsafe { ((*(*self.fid()).ops).control)(self.fid(), FI_ENABLE, null_mut()) })
    }

    /// It stays open if the provider refuses.
    pub fn close(&mut self) {
        // SAFETY: it is open.
        if !self.0.is_null() && unsafe { ((*(*self.fid()).ops).close)(self.fid()) } == 0 {
            self.0 = null_mut();
        }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.close();
    }
}
