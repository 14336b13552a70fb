//! How long a thread looks for something before it sleeps, and when it lets other threads have its CPU meanwhile.

use std::cell::Cell;
use std::ops::Range;
use std::time::{Duration, Instant};

/// For what every frame locks, and other threads seldom do. Unlocking it takes no locked instruction.
pub type BriefLock<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;

/// After this, other threads get the CPU between looks, in case the peer is waiting for it.
const SELFISH_TIME: Duration = Duration::from_micros(50);
/// Reading the clock takes as long as a few looks.
const LOOKS_PER_READING: u32 = 16;

/// A yield that takes this long ran another thread, which soon gave the CPU back. Most likely it is the peer.
const SHARED_YIELD: Range<Duration> = Duration::from_nanos(1500)..Duration::from_micros(200);

thread_local! {
    /// Whether the last yield was such a one. Until the system moves either thread, spinning only holds the other up.
    static TAKES_TURNS: Cell<bool> = const { Cell::new(false) };
}

/// Who is waiting. Sleeping and waking costs about 20 µs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spinner {
    /// It holds its group's lock.
    Replay,
    /// It holds up the other tasks of an app's thread.
    Task,
    /// A rank's poller or a blocking call. A peer's pause between two pieces is shorter than its patience.
    Thread,
    /// The app's threads come first.
    Helper,
}

pub(crate) struct Spin {
    patience: Duration,
    is_selfish: bool,
    looks: u32,
    since: Option<Instant>,
}

impl Spin {
    /// A host `is_crowded` if ranks take turns on its CPUs.
    #[inline]
    pub fn new(spinner: Spinner, is_crowded: bool) -> Self {
        let microseconds = match spinner {
            Spinner::Replay if !is_crowded => 15,
            Spinner::Replay | Spinner::Task | Spinner::Helper => 100,
            Spinner::Thread => 500,
        };
        let is_selfish = !is_crowded && spinner != Spinner::Helper;
        Self { patience: Duration::from_micros(microseconds), is_selfish, looks: 0, since: None }
    }

    /// Something has happened.
    #[inline]
    pub fn restart(&mut self) {
        (self.looks, self.since) = (0, None);
    }

    /// After a look that found nothing: pauses, and returns whether to look again.
    #[inline]
    pub fn again(&mut self) -> bool {
        self.looks += 1;
        if self.is_selfish && self.looks < LOOKS_PER_READING {
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let idle = now - *self.since.get_or_insert(now);
        if idle > self.patience {
            return false;
        } else if self.is_selfish && idle < SELFISH_TIME && !TAKES_TURNS.get() {
            self.looks = 0;
        } else {
            std::thread::yield_now();
            if self.is_selfish {
                TAKES_TURNS.set(SHARED_YIELD.contains(&now.elapsed()));
            }
        }
        true
    }
}
