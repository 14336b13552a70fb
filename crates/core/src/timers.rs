//! The table of a rank's timers: deadlines of calls, and reports of calls that wait long.
//!
//! A timer only wakes its call. The call then polls it, and fails or says what it waits for, so nothing here knows what
//! a call is. The owner calls `advance` by the time that `next` gives, and again whenever `add` moves that forward.
//!
//! Adding a timer with no deadline needs no clock: each sweep stamps the timers that are new to it. So a long wait is
//! reported up to three sweeps late.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::numbered::KEPT_ROOM;

/// After this, a wait is logged.
pub const LONG_WAIT: Duration = Duration::from_secs(10);
const SWEEP: Duration = Duration::from_millis(250);
/// The lines that one sweep logs, and the subjects that are told apart.
const MOST_LINES: usize = 16;
const MOST_SUBJECTS: usize = 1024;

/// When a call's time runs out, and how much it was given.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    pub at: Instant,
    pub allowed: Duration,
}

impl Deadline {
    /// `None` if it lies beyond any clock.
    pub fn after(now: Instant, allowed: Duration) -> Option<Self> {
        Some(Self { at: now.checked_add(allowed)?, allowed })
    }
}

/// What a call must do when it is polled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    Nothing,
    /// Say what it waits for, with `report`.
    Report,
    /// Fail, since it has used up this much time.
    Deadline(Duration),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Age {
    /// No sweep has found it waiting.
    New,
    Since(Instant),
    Overdue,
    /// It has been reported, or never will be.
    Quiet,
}

struct TimerEntry {
    waker: Option<Waker>,
    deadline: Option<Deadline>,
    has_expired: bool,
    age: Age,
}

/// The long waits with one subject since the last line about it.
struct Reports {
    detail: String,
    count: usize,
    quiet_until: Option<Instant>,
}

/// What the owner does after `advance`, with no lock held.
#[derive(Default)]
pub struct Effects {
    pub wake: Vec<Waker>,
    pub log: Vec<String>,
}

pub struct Timers {
    timers: FxHashMap<u64, TimerEntry>,
    last_id: u64,
    deadlines: BTreeSet<(Instant, u64)>,
    next_sweep: Instant,
    reports: BTreeMap<String, Reports>,
    /// Reports that found the table of subjects full.
    uncounted: usize,
}

impl Timers {
    pub fn new(now: Instant) -> Self {
        let (timers, deadlines, reports) = Default::default();
        Self { timers, last_id: 0, deadlines, next_sweep: now + SWEEP, reports, uncounted: 0 }
    }

    pub fn count(&self) -> usize {
        self.timers.len()
    }

    /// If it `is_logged`, the call is asked for a report once it has waited long.
    #[inline]
    pub fn add(&mut self, deadline: Option<Deadline>, is_logged: bool) -> u64 {
        self.last_id += 1;
        let age = if is_logged { Age::New } else { Age::Quiet };
        self.timers.insert(self.last_id, TimerEntry { waker: None, deadline, has_expired: false, age });
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline.at, self.last_id));
        }
        self.last_id
    }

    /// Gives back its waker. Dropping that may drop a task, so do it with no lock held.
    #[inline]
    pub fn remove(&mut self, id: u64) -> Option<Waker> {
        let timer = self.timers.remove(&id)?;
        if let Some(deadline) = timer.deadline {
            self.deadlines.remove(&(deadline.at, id));
        }
        timer.waker
    }

    #[inline]
    pub fn poll(&mut self, id: u64, waker: &Waker) -> Due {
        let timer = self.timers.get_mut(&id).expect("a timer is polled only until it is removed");
        if let Some(deadline) = timer.deadline.filter(|_| timer.has_expired) {
            return Due::Deadline(deadline.allowed);
        }
        if !timer.waker.as_ref().is_some_and(|known| known.will_wake(waker)) {
            timer.waker = Some(waker.clone());
        }
        if timer.age != Age::Overdue {
            return Due::Nothing;
        }
        timer.age = Age::Quiet;
        Due::Report
    }

    /// Waits with one `subject` share a line, which has the `detail` of the first.
    pub fn report(&mut self, subject: String, detail: String) {
        if self.reports.len() >= MOST_SUBJECTS && !self.reports.contains_key(&subject) {
            self.uncounted += 1;
            return;
        }
        let reports =
            self.reports.entry(subject).or_insert(Reports { detail: String::new(), count: 0, quiet_until: None });
        if reports.count == 0 {
            reports.detail = detail;
        }
        reports.count += 1;
    }

    pub fn next(&self) -> Instant {
        self.deadlines.first().map_or(self.next_sweep, |(at, _)| self.next_sweep.min(*at))
    }

    pub fn advance(&mut self, now: Instant) -> Effects {
        let mut effects = Effects::default();
        while let Some(&(_, id)) = self.deadlines.first().filter(|(at, _)| *at <= now) {
            self.deadlines.pop_first();
            let timer = self.timers.get_mut(&id).expect("a deadline goes with its timer");
            timer.has_expired = true;
            effects.wake.extend(timer.waker.take());
        }
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP;
            self.sweep(now, &mut effects.wake);
            self.write_reports(now, &mut effects.log);
        }
        effects
    }

    fn sweep(&mut self, now: Instant, wake: &mut Vec<Waker>) {
        // A call that was never polled has nobody waiting for it.
        for timer in self.timers.values_mut().filter(|timer| timer.waker.is_some()) {
            match timer.age {
                Age::New => timer.age = Age::Since(now),
                Age::Since(since) if now - since >= LONG_WAIT => {
                    timer.age = Age::Overdue;
                    wake.extend(timer.waker.take());
                }
                _ => {}
            }
        }
        self.timers.shrink_to(KEPT_ROOM.max(2 * self.timers.len()));
    }

    /// A subject gets at most one line in each `LONG_WAIT`.
    fn write_reports(&mut self, now: Instant, log: &mut Vec<String>) {
        let mut others = std::mem::take(&mut self.uncounted);
        self.reports.retain(|subject, Reports { detail, count, quiet_until }| {
            if quiet_until.is_some_and(|until| now < until) {
                return true;
            }
            match std::mem::take(count) {
                0 => return false,
                count if log.len() >= MOST_LINES => others += count,
                1 => log.push(format!("{subject}{detail}")),
                count => log.push(format!("{subject}{detail}, and {} more like it", count - 1)),
            }
            *quiet_until = Some(now + LONG_WAIT);
            true
        });
        if let (Some(last), 1..) = (log.last_mut(), others) {
            last.push_str(&format!("\n  and {others} other calls have waited as long"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pending::tests::Wakes;

    /// Advances as an owner would, up to `until`, and returns what was logged.
    fn run(timers: &mut Timers, until: Instant) -> Vec<String> {
        let mut log = Vec::new();
        while timers.next() <= until {
            let effects = timers.advance(timers.next());
            effects.wake.into_iter().for_each(Waker::wake);
            log.extend(effects.log);
        }
        log
    }

    #[test]
    fn a_deadline_fires_on_time_whether_or_not_it_was_polled() {
        let (start, (wakes, waker), allowed) = (Instant::now(), Wakes::new(), Duration::from_millis(30));
        let mut timers = Timers::new(start);
        let [polled, unpolled, removed] = [(); 3].map(|()| timers.add(Deadline::after(start, allowed), true));
        assert_eq!([polled, removed].map(|id| timers.poll(id, &waker)), [Due::Nothing; 2]);
        timers.remove(removed);
        assert_eq!(timers.next(), start + allowed);
        assert!(timers.advance(start + allowed / 2).wake.is_empty());
        run(&mut timers, start + allowed);
        assert_eq!(wakes.count(), 1);
        assert_eq!([polled, unpolled].map(|id| timers.poll(id, &waker)), [Due::Deadline(allowed); 2]);
        assert!(Deadline::after(start, Duration::MAX).is_none());
    }

    #[test]
    fn a_long_wait_is_asked_once_for_its_report_and_keeps_its_deadline() {
        let (start, (wakes, waker)) = (Instant::now(), Wakes::new());
        let mut timers = Timers::new(start);
        let (logged, quiet) = (timers.add(Deadline::after(start, 3 * LONG_WAIT), true), timers.add(None, false));
        assert_eq!([logged, quiet].map(|id| timers.poll(id, &waker)), [Due::Nothing; 2]);
        run(&mut timers, start + LONG_WAIT);
        assert_eq!(wakes.count(), 0);
        run(&mut timers, start + LONG_WAIT + SWEEP);
        assert_eq!(
            [logged, logged, quiet].map(|id| timers.poll(id, &waker)),
            [Due::Report, Due::Nothing, Due::Nothing]
        );
        run(&mut timers, start + 3 * LONG_WAIT);
        assert_eq!((wakes.count(), timers.poll(logged, &waker)), (2, Due::Deadline(3 * LONG_WAIT)));
    }

    #[test]
    fn a_crowd_takes_one_line_and_hides_no_other_wait() {
        let start = Instant::now();
        let mut timers = Timers::new(start);
        (0..100_000).for_each(|tag| timers.report("a send".into(), format!(" with tag {tag}")));
        timers.report("an ask".into(), String::new());
        assert_eq!(run(&mut timers, start + SWEEP), ["a send with tag 0, and 99999 more like it", "an ask"]);
        timers.report("a send".into(), " later".into());
        assert!(run(&mut timers, start + LONG_WAIT).is_empty());
        assert_eq!(run(&mut timers, start + 3 * LONG_WAIT), ["a send later"]);
        assert!(timers.reports.is_empty());
    }

    #[test]
    fn many_subjects_are_counted_but_not_all_named() {
        let start = Instant::now();
        let mut timers = Timers::new(start);
        (0..5000).for_each(|subject| timers.report(subject.to_string(), String::new()));
        let log = run(&mut timers, start + SWEEP);
        assert_eq!(log.len(), MOST_LINES);
        assert!(log[MOST_LINES - 1].ends_with("and 4984 other calls have waited as long"), "{log:?}");
    }
}
