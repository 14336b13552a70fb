//! What a group's member does about a collective call that takes long. The ranks may have made different calls, or the
//! call may reach its deadline. These are state machines, whose owner keeps the time and sends what they ask for.
//! Members go by their ranks in the group.
//!
//! A call with a deadline is *counting down*, then *asking* every member whether it has entered the call, and then
//! *expired*, when those that have not answered are named as absent.
//!
//! - A member answers each question once, as soon as it has entered the call, and never before.
//! - An answer gives the latest call that was entered, so it also stands for every earlier one.

use std::time::Duration;

use rustc_hash::FxHashMap;

/// After this many ticks, a waiting call sends its signature to its partners.
const SHORT_WAIT: u32 = 2;
/// After this many, it is logged.
const LONG_WAIT: u32 = 100;
/// Later ranks wait more ticks, so that few ask everyone about one stall.
const STAGGER: u32 = 3;
/// How long before a deadline the members are asked whether they are in the call.
const PROBE_LEAD: Duration = Duration::from_millis(300);
/// The least that their answers are waited for.
const ANSWER_TIME: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// Send the call's signature to its partners, since ranks that disagree may all sit waiting.
    Probe,
    /// Find out where the members are, and log that.
    Inquire,
}

impl Stall {
    /// What member `me` does once a call has run for so many ticks of 100 ms.
    pub fn after(ticks: u32, me: usize) -> Option<Self> {
        match ticks {
            SHORT_WAIT => Some(Self::Probe),
            _ => (ticks == LONG_WAIT + STAGGER * (me + 1).ilog2()).then_some(Self::Inquire),
        }
    }
}

/// The timer of one call that has a deadline.
#[derive(Debug)]
pub struct Countdown {
    deadline: Duration,
    has_asked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// Ask the members, and call `ring` again after this time.
    Ask(Duration),
    /// Fail the call, which had this deadline.
    Expire(Duration),
}

impl Countdown {
    /// Call `ring` after the time that this gives.
    pub fn start(deadline: Duration) -> (Self, Duration) {
        (Self { deadline, has_asked: false }, deadline.saturating_sub(PROBE_LEAD))
    }

    pub fn ring(&mut self) -> Due {
        match std::mem::replace(&mut self.has_asked, true) {
            false => Due::Ask(self.deadline.clamp(ANSWER_TIME, PROBE_LEAD)),
            true => Due::Expire(self.deadline),
        }
    }
}

/// One member's questions and answers.
#[derive(Debug, Default)]
pub struct EntryProbes {
    /// The members that wait to hear when this one enters a call.
    askers: Vec<(usize, u64)>,
    /// The latest call that each member has said that it entered.
    entered: FxHashMap<usize, u64>,
}

impl EntryProbes {
    /// The calls to ask about, of those that are due, in their order. The first and the last stand for those between.
    pub fn questions(due: &[u64]) -> impl Iterator<Item = u64> {
        due.first().into_iter().chain(due.iter().skip(1).last()).copied()
    }

    /// Call `answer` next.
    pub fn asked(&mut self, rank: usize, number: u64) {
        self.askers.push((rank, number));
    }

    #[inline]
    pub fn owes_answers(&self) -> bool {
        !self.askers.is_empty()
    }

    /// The members to tell that this one has entered call `latest`.
    pub fn answer(&mut self, latest: u64) -> impl Iterator<Item = usize> {
        self.askers.extract_if(.., move |(_, awaited)| *awaited <= latest).map(|(rank, _)| rank)
    }

    pub fn answered(&mut self, rank: usize, latest: u64) {
        let entered = self.entered.entry(rank).or_default();
        *entered = latest.max(*entered);
    }

    pub fn is_absent(&self, rank: usize, number: u64) -> bool {
        self.entered.get(&rank).is_none_or(|entered| *entered < number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_members_that_have_not_entered_a_call_are_absent() {
        for seed in 0..200 {
            let (mut random, mut asker) = (fastrand::Rng::with_seed(seed), EntryProbes::default());
            let (mut members, mut entered) = (<[EntryProbes; 4]>::default(), [0; 4]);
            let (number, mut answers) = (random.u64(1..5), Vec::new());
            let mut unasked: Vec<_> = (0..4).collect();
            for step in 0..12 {
                let rank = if step % 3 == 0 {
                    let rank = unasked.swap_remove(random.usize(..unasked.len()));
                    members[rank].asked(9, number);
                    rank
                } else {
                    let rank = random.usize(..4);
                    entered[rank] += 1;
                    rank
                };
                answers.extend(members[rank].answer(entered[rank]).map(|to| (to, rank, entered[rank])));
            }
            assert_eq!(answers.len(), entered.iter().filter(|latest| **latest >= number).count(), "seed {seed}");
            for (to, rank, latest) in answers {
                assert_eq!(to, 9);
                asker.answered(rank, latest);
            }
            for (rank, member) in members.iter().enumerate() {
                let is_late = entered[rank] < number;
                assert_eq!((asker.is_absent(rank, number), member.owes_answers()), (is_late, is_late), "seed {seed}");
            }
        }
    }

    #[test]
    fn an_answer_stands_for_earlier_calls_and_an_old_one_takes_nothing_back() {
        let mut roll_call = EntryProbes::default();
        roll_call.answered(1, 5);
        roll_call.answered(1, 3);
        assert_eq!([4, 5, 6].map(|number| roll_call.is_absent(1, number)), [false, false, true]);
        let questions = [&[][..], &[4], &[4, 5, 6]].map(|due| EntryProbes::questions(due).collect::<Vec<_>>());
        assert_eq!(questions, [vec![], vec![4], vec![4, 6]]);
    }

    #[test]
    fn a_call_expires_at_its_deadline_unless_that_leaves_no_time_to_answer() {
        for deadline in [0, 50, 100, 250, 300, 301, 60_000].map(Duration::from_millis) {
            let (mut countdown, before) = Countdown::start(deadline);
            let Due::Ask(after) = countdown.ring() else { panic!("it expired without asking") };
            assert!(after >= ANSWER_TIME && before + after == deadline.max(ANSWER_TIME));
            assert_eq!(countdown.ring(), Due::Expire(deadline));
        }
    }

    #[test]
    fn a_stall_is_probed_once_and_inquired_into_once_and_by_the_first_rank_first() {
        let steps = |me| (0..1000).filter_map(|ticks| Some((ticks, Stall::after(ticks, me)?))).collect::<Vec<_>>();
        for (me, ticks) in [(0, 100), (1, 103), (2, 103), (1023, 130)] {
            assert_eq!(steps(me), [(2, Stall::Probe), (ticks, Stall::Inquire)]);
        }
    }
}
