//! The portable side. It assumes what macOS does wherever POSIX leaves a choice.

pub mod names;
pub mod process;
pub mod sockets;

pub mod cpus {
    pub fn allowed() -> Vec<u32> {
        (0..std::thread::available_parallelism().map_or(1, usize::from) as u32).collect()
    }

    pub fn bind(_cpus: impl IntoIterator<Item = u32>) -> std::io::Result<()> {
        Ok(())
    }

    pub fn current() -> Option<u32> {
        None
    }

    pub fn place(_cpu: u32) -> Option<(u32, u32)> {
        None
    }

    pub fn quota() -> Option<(u32, Vec<u8>)> {
        None
    }
}

pub mod memory {
    use std::os::fd::{BorrowedFd, OwnedFd};

    /// An unlinked temporary file, since on macOS an object of `shm_open` can neither grow nor give pages back.
    pub fn shared_file(_name: &str) -> std::io::Result<OwnedFd> {
        tempfile::tempfile().map(Into::into)
    }

    /// # Safety
    /// `pages` maps the file at the offset, and nothing refers to them.
    pub unsafe fn punch_mapped(file: BorrowedFd<'_>, offset: u64, pages: *mut [u8]) {
        crate::native::punch_hole(file, offset, pages.len() as u64);
    }
}

pub mod time {
    use std::time::Duration;

    use rustix::time::{ClockId, clock_gettime};

    #[inline]
    pub fn coarse_clock() -> i64 {
        let now = clock_gettime(ClockId::Monotonic);
        now.tv_sec << 30 | now.tv_nsec >> 22
    }

    pub struct Timer(());

    impl Timer {
        pub fn new() -> std::io::Result<Self> {
            Ok(Self(()))
        }

        pub async fn sleep(&self, time: Duration) {
            tokio::time::sleep(time).await;
        }
    }
}
