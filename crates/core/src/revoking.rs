//! How a group ends, as one member sees it. A state machine: its owner tells it what it meets and hears, fails the
//! calls that it names, and sends its warnings.
//!
//! A group is *sound* until it is *revoked* from some call on. Earlier calls still run. Apart from that, it is
//! *released* once the user has no handle left, and *shut down* with its rank, which fails every call.
//!
//! - The first revocation of a call wins: another replaces it only by reaching back to an earlier call.
//! - A member is warned once of each revocation that wins. Each passes it on to all that it has dealt with, so it
//!   reaches every member that could be waiting.
//! - Each distinct cause becomes one *notice* for the user, even if it does not win, unless it is an orderly end.

use std::task::{Poll, Waker};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Collective, Departure, Error, NodeId, Revocation};

/// Members go by their ranks in the group.
#[derive(Default)]
pub struct RevocationState {
    /// The first call that fails, and why.
    revoked: Option<(u64, Revocation)>,
    shut_down: Option<Error>,
    is_released: bool,
    /// For each member that was warned, the first call that it knows to fail.
    warned: FxHashMap<usize, u64>,
    /// The members that have warned this one.
    revokers: FxHashSet<usize>,
    notices: Vec<Revocation>,
    listener: Option<Waker>,
}

impl RevocationState {
    /// Whether no call is to fail.
    #[inline]
    pub fn is_sound(&self) -> bool {
        self.revoked.is_none() && self.shut_down.is_none()
    }

    #[inline]
    pub fn revoked(&self) -> Option<&(u64, Revocation)> {
        self.revoked.as_ref()
    }

    #[inline]
    pub fn is_released(&self) -> bool {
        self.is_released
    }

    /// The error of call `number`, if it must fail.
    #[inline]
    pub fn failure(&self, group: &str, collective: Collective, number: u64) -> Option<Error> {
        if self.is_sound() {
            return None;
        }
        self.shut_down.clone().or_else(|| {
            let (_, cause) = self.revoked.clone().filter(|(first, _)| number >= *first)?;
            Some(Error::Collective { collective, number, group: group.into(), cause })
        })
    }

    /// Calls from `first` on fail. Returns whether that is news. If so, warn every member that this one has dealt with.
    pub fn revoke(&mut self, first: u64, cause: Revocation) -> bool {
        let is_orderly =
            matches!(cause, Revocation::Dropped { .. } | Revocation::RankLost { how: Departure::Left, .. });
        if !is_orderly && !self.notices.contains(&cause) {
            self.notices.push(cause.clone());
            self.wake_listener();
        }
        let is_news = self.revoked.as_ref().is_none_or(|(known, _)| first < *known);
        if is_news {
            self.revoked = Some((first, cause));
        }
        is_news
    }

    /// The revocation to send to a member, unless there is none or it has been sent.
    #[inline]
    pub fn warn(&mut self, rank: usize) -> Option<&(u64, Revocation)> {
        let revoked @ (first, _) = self.revoked.as_ref()?;
        (self.warned.insert(rank, *first).unwrap_or(u64::MAX) > *first).then_some(revoked)
    }

    pub fn warned_by(&mut self, rank: usize) {
        self.revokers.insert(rank);
    }

    /// A member has refused a frame because it has dropped the group, perhaps after a `failure`. Returns why the
    /// running call fails. If the member has already sent its revocation, this is `None`: that names the first call
    /// that fails, and the member did its part in the earlier ones.
    pub fn turned_away(&self, rank: usize, node: NodeId, failure: Option<Revocation>) -> Option<Revocation> {
        (!self.revokers.contains(&rank)).then(|| failure.unwrap_or(Revocation::Dropped { rank: node.index() }))
    }

    pub fn release(&mut self) {
        self.is_released = true;
        self.wake_listener();
    }

    pub fn shut_down(&mut self, error: &Error) {
        self.shut_down = Some(error.clone());
    }

    pub fn first_notice(&self) -> Option<Revocation> {
        self.notices.first().cloned()
    }

    /// The notice after the first `seen`, or `None` if there is none and the group is released.
    pub fn poll_notice(&mut self, seen: usize, waker: &Waker) -> Poll<Option<Revocation>> {
        let notice = self.notices.get(seen).cloned();
        if notice.is_none() && !self.is_released {
            self.listener = Some(waker.clone());
            return Poll::Pending;
        }
        Poll::Ready(notice)
    }

    fn wake_listener(&mut self) {
        if let Some(listener) = self.listener.take() {
            listener.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::pending::tests::Wakes;

    fn cancelled(rank: usize, number: u64) -> Revocation {
        Revocation::Cancelled { rank, number }
    }

    fn cause_of(ending: &RevocationState, number: u64) -> Option<Revocation> {
        match ending.failure("world", Collective::Barrier, number)? {
            Error::Collective { cause, .. } => Some(cause),
            other => panic!("{other}"),
        }
    }

    #[test]
    fn the_first_revocation_of_the_earliest_call_wins() {
        for seed in 0..100 {
            let (mut random, mut ending, mut history) =
                (fastrand::Rng::with_seed(seed), RevocationState::default(), Vec::new());
            for rank in 0..8 {
                let first = random.u64(..10);
                let is_news = history.iter().all(|(known, _)| first < *known);
                assert_eq!(ending.revoke(first, cancelled(rank, first)), is_news, "seed {seed}");
                history.push((first, rank));
                let (first, winner) = *history.iter().min().unwrap();
                for number in 0..10 {
                    assert_eq!(cause_of(&ending, number), (number >= first).then(|| cancelled(winner, first)));
                }
            }
        }
    }

    #[test]
    fn a_revocation_reaches_all_that_are_acquainted_and_is_sent_to_each_once() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let size = random.usize(2..9);
            let mut members: Vec<_> = (0..size).map(|_| RevocationState::default()).collect();
            let mut acquaintances = vec![BTreeSet::new(); size];
            // Each knows an earlier one, so all are connected.
            for (rank, other) in (1..size).flat_map(|rank| [(); 2].map(|()| (rank, random.usize(..rank)))) {
                acquaintances[rank].insert(other);
                acquaintances[other].insert(rank);
            }
            let mut frames: Vec<_> = (0..3).map(|_| (random.usize(..size), random.u64(..5))).collect();
            let (earliest, mut sent) = (frames.iter().map(|(_, first)| *first).min().unwrap(), BTreeSet::new());
            while !frames.is_empty() {
                let (rank, first) = frames.swap_remove(random.usize(..frames.len()));
                members[rank].revoke(first, cancelled(0, first));
                for other in &acquaintances[rank] {
                    if let Some((first, _)) = members[rank].warn(*other) {
                        assert!(sent.insert((rank, *other, *first)), "seed {seed}");
                        frames.push((*other, *first));
                    }
                }
            }
            for (rank, member) in members.iter().enumerate() {
                assert_eq!(member.revoked(), Some(&(earliest, cancelled(0, earliest))), "seed {seed}");
                assert!(acquaintances[rank].iter().all(|other| sent.contains(&(rank, *other, earliest))));
            }
        }
    }

    #[test]
    fn each_disorderly_cause_is_one_notice_and_a_release_ends_them() {
        let (mut ending, (wakes, waker)) = (RevocationState::default(), Wakes::new());
        assert!(ending.poll_notice(0, &waker).is_pending());
        ending.revoke(1, Revocation::Dropped { rank: 1 });
        ending.revoke(1, Revocation::RankLost { rank: 2, how: Departure::Left });
        assert_eq!((wakes.count(), ending.first_notice()), (0, None));
        for rank in [3, 4, 3] {
            ending.revoke(5, cancelled(rank, 5));
        }
        assert!(wakes.count() == 1 && ending.poll_notice(2, &waker).is_pending());
        ending.release();
        let notices = [Some(cancelled(3, 5)), Some(cancelled(4, 5)), None].map(Poll::Ready);
        assert_eq!((wakes.count(), [0, 1, 2].map(|seen| ending.poll_notice(seen, &waker))), (2, notices));
    }

    #[test]
    fn being_turned_away_fails_a_call_unless_that_member_gave_warning() {
        let mut ending = RevocationState::default();
        ending.warned_by(1);
        assert_eq!(ending.turned_away(1, NodeId(5), None), None);
        assert_eq!(ending.turned_away(2, NodeId(6), None), Some(Revocation::Dropped { rank: 6 }));
        assert_eq!(ending.turned_away(2, NodeId(6), Some(cancelled(0, 1))), Some(cancelled(0, 1)));
    }

    #[test]
    fn shutdown_fails_every_call_whatever_was_revoked() {
        let (mut ending, error) = (RevocationState::default(), Error::ShutDown { rank: 0 });
        ending.revoke(5, cancelled(0, 5));
        ending.shut_down(&error);
        assert!([1, 9].iter().all(|number| ending.failure("world", Collective::Barrier, *number).unwrap() == error));
    }
}
