//! How long a thread polls before it sleeps, and when it yields its CPU to other threads meanwhile.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A lock for data that is locked for every frame and is seldom contended. Unlocking it is a plain store.
pub type BriefLock<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;

/// After spinning for this long, a thread yields between polls, in case the peer is waiting for its CPU.
const SPIN_TIME: Duration = Duration::from_micros(50);
/// Reading the clock takes as long as a few polls.
const LOOKS_PER_READING: u32 = 16;

/// A yield that takes this long ran another thread.
const SHARED_YIELD: Duration = Duration::from_nanos(1500);
/// A yield that is shorter than this ran a thread that soon gave the CPU back. Most likely that is the peer.
const BRIEF_YIELD: Duration = Duration::from_micros(200);
/// The system can leave two threads that never sleep on one CPU for a tenth of a second, although another is idle. It
/// looks for an idle one when a thread wakes, so a thread naps once others have had its CPU for this long.
const SHARED_TIME: Duration = Duration::from_millis(1);
/// A yield may return at once although another thread is ready. So after one that ran another thread, the CPU counts as
/// shared for this long.
const SHARING_LASTS: Duration = Duration::from_micros(300);

/// What recent yields have shown about other threads on a CPU that this thread should have to itself.
#[derive(Clone, Copy)]
struct Sharing {
    until: Instant,
    /// The last yield that ran another was brief. While the peer shares this CPU, spinning only holds it up.
    takes_turns: bool,
    given_away: Duration,
}

thread_local! {
    static SHARING: Cell<Option<Sharing>> = const { Cell::new(None) };
}

impl Sharing {
    #[inline]
    fn at(now: Instant) -> Option<Self> {
        SHARING.get().filter(|sharing| now < sharing.until)
    }

    #[inline(never)]
    fn note_yield(began: Instant) {
        let took = began.elapsed();
        if took < SHARED_YIELD {
            return;
        }
        let given_away = Self::at(began).map_or(Duration::ZERO, |sharing| sharing.given_away) + took;
        let sharing = Self { until: began + took + SHARING_LASTS, takes_turns: took < BRIEF_YIELD, given_away };
        SHARING.set(Some(sharing).filter(|_| given_away < SHARED_TIME));
        if given_away >= SHARED_TIME {
            std::thread::sleep(Duration::from_micros(1));
        }
    }
}

/// Who is waiting. Sleeping and waking costs about 20 µs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Spinner {
    /// A replayed collective, which holds its group's lock.
    Replay,
    /// A task on an app's thread, which holds up that thread's other tasks.
    Task,
    /// A rank's poller or a blocking call. It spins for longer than a peer pauses between two pieces.
    Thread,
    /// The helper thread, which always yields to the app's threads.
    Helper,
}

pub(crate) struct Spin {
    patience: Duration,
    /// Whether it spins without yielding at first.
    spins_first: bool,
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
        let spins_first = !is_crowded && spinner != Spinner::Helper;
        Self { patience: Duration::from_micros(microseconds), spins_first, looks: 0, since: None }
    }

    /// Starts the time limit again, after a poll that found work.
    #[inline]
    pub fn restart(&mut self) {
        (self.looks, self.since) = (0, None);
    }

    /// Call it after a poll that found nothing. It pauses, and returns whether to poll again.
    #[inline]
    pub fn again(&mut self) -> bool {
        self.looks += 1;
        if self.spins_first && self.looks < LOOKS_PER_READING {
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let idle = now - *self.since.get_or_insert(now);
        if idle > self.patience {
            return false;
        } else if self.spins_first && idle < SPIN_TIME && !Sharing::at(now).is_some_and(|sharing| sharing.takes_turns) {
            self.looks = 0;
        } else {
            std::thread::yield_now();
            if self.spins_first {
                Sharing::note_yield(now);
            }
        }
        true
    }
}
