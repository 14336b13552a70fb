//! Lets a poller sleep without missing a record.
//!
//! The sleeper arms the bell and looks at its rings once more; a writer publishes and then looks at the
//! bell. The fences between make at least one of them see the other.

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::fence;
#[cfg(not(loom))]
use crate::mapping::Word;

#[cfg(loom)]
type Word = std::sync::Arc<crate::atomic::AtomicU64>;

#[derive(Clone, Debug)]
pub struct Doorbell(pub(crate) Word);

impl Doorbell {
    /// Asks writers for a wake-up. The sleeper must poll again before it sleeps.
    pub fn arm(&self) {
        self.0.swap(1, Relaxed);
        fence(SeqCst);
    }

    /// Undoes `arm`, which saves writers a system call.
    pub fn disarm(&self) {
        self.0.swap(0, Relaxed);
    }

    /// Returns whether the caller must wake the sleeper. A writer calls it after it has published a record.
    #[inline]
    pub fn claim(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}
