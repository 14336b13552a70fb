//! How long a thread looks for something before it sleeps, and when it lets other threads have its CPU meanwhile.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// For what every frame locks, and other threads seldom do. Unlocking it takes no locked instruction.
pub type BriefLock<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;

/// After this, other threads get the CPU between looks, in case the peer is waiting for it.
const SELFISH_TIME: Duration = Duration::from_micros(50);
/// Reading the clock takes as long as a few looks.
const LOOKS_PER_READING: u32 = 16;

/// A yield that takes this long ran another thread.
const SHARED_YIELD: Duration = Duration::from_nanos(1500);
/// One that is over by then ran a thread that soon gave the CPU back. Most likely that is the peer.
const BRIEF_YIELD: Duration = Duration::from_micros(200);
/// The system can leave two threads that never sleep on one CPU for a tenth of a second, although another is idle. It
/// looks for an idle one when a thread wakes, so a thread naps once others have had its CPU for this long.
const SHARED_TIME: Duration = Duration::from_millis(1);
/// A yield may return at once although another thread is ready, so one that ran another counts for this long.
const MEMORY: Duration = Duration::from_micros(300);

/// What a thread that should have a CPU to itself has lately seen of others there.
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
        let sharing = Self { until: began + took + MEMORY, takes_turns: took < BRIEF_YIELD, given_away };
        SHARING.set(Some(sharing).filter(|_| given_away < SHARED_TIME));
        if given_away >= SHARED_TIME {
            std::thread::sleep(Duration::from_micros(1));
        }
    }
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
        } else if self.is_selfish && idle < SELFISH_TIME && !Sharing::at(now).is_some_and(|sharing| sharing.takes_turns)
        {
            self.looks = 0;
        } else {
            std::thread::yield_now();
            if self.is_selfish {
                Sharing::note_yield(now);
            }
        }
        true
    }
}
