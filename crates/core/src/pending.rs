//! The table of calls that wait for their outcomes: asks, tagged transfers, collectives and window operations.
//!
//! A call is *open* from `open` until its outcome is taken or it is closed, and *waiting* until it is resolved. The
//! first outcome counts. Owners number their calls and never reuse a number, so a late answer finds no entry and cannot
//! reach a newer call. The table has no lock: it lies behind its owner's, which a call takes anyway.

use std::task::{Poll, Waker};

use crate::numbered::Numbered;

enum CallState<T, S> {
    Waiting(S, Option<Waker>),
    Resolved(T),
}

/// Outcomes are `T`s. An `S` is what the owner keeps about a call while it waits.
pub struct Pending<T, S = ()>(Numbered<CallState<T, S>>);

/// What a call had come to when it was closed.
#[derive(Debug, PartialEq, Eq)]
pub enum Closed<T, S> {
    Waiting(S),
    Resolved(T),
}

impl<T, S> Default for Pending<T, S> {
    fn default() -> Self {
        Self(Numbered::default())
    }
}

impl<T, S> Pending<T, S> {
    /// How many calls are open.
    pub fn count(&self) -> usize {
        self.0.count()
    }

    #[inline(always)]
    pub fn open(&mut self, number: u64, state: S) {
        self.opener(number)(state);
    }

    /// As `open`, in two steps, for a state that would be slow to move. Make that after the first.
    #[inline(always)]
    pub fn opener(&mut self, number: u64) -> impl FnOnce(S) {
        let vacancy = self.0.vacancy(number);
        #[inline(always)]
        move |state| _ = vacancy.fill(CallState::Waiting(state, None))
    }

    /// The owner's state of a call that is waiting.
    #[inline]
    pub fn waiting(&mut self, number: u64) -> Option<&mut S> {
        match self.0.get_mut(number)? {
            CallState::Waiting(state, _) => Some(state),
            CallState::Resolved(_) => None,
        }
    }

    #[inline]
    pub fn state(&self, number: u64) -> Option<&S> {
        match self.0.get(number)? {
            CallState::Waiting(state, _) => Some(state),
            CallState::Resolved(_) => None,
        }
    }

    pub fn all_waiting(&mut self) -> impl Iterator<Item = (u64, &mut S)> {
        self.0.iter_mut().filter_map(|(number, call)| match call {
            CallState::Waiting(state, _) => Some((number, state)),
            CallState::Resolved(_) => None,
        })
    }

    #[inline]
    pub fn outcome(&self, number: u64) -> Option<&T> {
        match self.0.get(number)? {
            CallState::Waiting(..) => None,
            CallState::Resolved(outcome) => Some(outcome),
        }
    }

    /// Gives a waiting call its outcome, and wakes it. Any other is left as it is.
    #[inline(always)]
    pub fn resolve(&mut self, number: u64, outcome: T) {
        self.resolve_with(number, |_| Some(outcome));
    }

    /// As `resolve`, if `decide` finds an outcome in the call's state.
    #[inline(always)]
    pub fn resolve_with(&mut self, number: u64, decide: impl FnOnce(&mut S) -> Option<T>) {
        if let Some(call) = self.0.get_mut(number) {
            call.resolve(decide);
        }
    }

    pub fn resolve_all(&mut self, mut outcome: impl FnMut(&mut S) -> T) {
        for (_, call) in self.0.iter_mut() {
            call.resolve(|state| Some(outcome(state)));
        }
    }

    /// Closes the call once it is resolved.
    #[inline]
    pub fn poll(&mut self, number: u64, waker: &Waker) -> Poll<T> {
        self.take(number, Some(waker))
    }

    /// As `poll`. A caller that will look again at once needs no waker.
    #[inline(always)]
    pub fn take(&mut self, number: u64, waker: Option<&Waker>) -> Poll<T> {
        if let CallState::Waiting(_, known) = self.0.get_mut(number).expect("a call is not polled after its result") {
            if let Some(waker) = waker.filter(|waker| !known.as_ref().is_some_and(|known| known.will_wake(waker))) {
                *known = Some(waker.clone());
            }
            return Poll::Pending;
        }
        let outcome = self.0.remove_with(
            number,
            #[inline(always)]
            |call| match call {
                CallState::Resolved(outcome) => Some(outcome),
                // It is not waiting. Code that dropped it would need a copy of all of it.
                waiting => (std::mem::forget(waiting), None).1,
            },
        );
        Poll::Ready(outcome.flatten().expect("it was just found resolved"))
    }

    /// Removes a call whose future is dropped.
    pub fn close(&mut self, number: u64) -> Option<Closed<T, S>> {
        Some(match self.0.remove(number)? {
            CallState::Waiting(state, _) => Closed::Waiting(state),
            CallState::Resolved(outcome) => Closed::Resolved(outcome),
        })
    }
}

impl<T, S> CallState<T, S> {
    #[inline(always)]
    fn resolve(&mut self, decide: impl FnOnce(&mut S) -> Option<T>) {
        let Self::Waiting(state, waker) = self else { return };
        let Some(outcome) = decide(state) else { return };
        let waker = waker.take();
        *self = Self::Resolved(outcome);
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    use std::task::Wake;

    use super::*;

    #[derive(Default)]
    pub struct Wakes(AtomicUsize);

    impl Wakes {
        pub fn new() -> (Arc<Self>, Waker) {
            let wakes = Arc::<Self>::default();
            (wakes.clone(), wakes.into())
        }

        pub fn count(&self) -> usize {
            self.0.load(Relaxed)
        }
    }

    impl Wake for Wakes {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn the_first_outcome_counts_and_wakes_the_latest_waker() {
        let (mut calls, (old, old_waker), (new, new_waker)) = (Pending::default(), Wakes::new(), Wakes::new());
        calls.open(7, ());
        assert!(calls.poll(7, &old_waker).is_pending() && calls.poll(7, &new_waker).is_pending());
        calls.resolve(7, "first");
        calls.resolve(7, "second");
        calls.resolve_all(|()| "failed");
        assert_eq!((old.count(), new.count(), calls.outcome(7)), (0, 1, Some(&"first")));
        assert_eq!(calls.poll(7, &new_waker), Poll::Ready("first"));
        calls.resolve(7, "late");
        assert_eq!(calls.count(), 0);
    }

    #[test]
    fn closing_gives_back_what_the_call_had_come_to() {
        let mut calls = Pending::default();
        (1..=3).for_each(|number| calls.open(number, 10 * number));
        *calls.waiting(1).unwrap() += 1;
        calls.resolve_with(1, |_| None);
        calls.resolve_with(2, |state| Some(*state + 2));
        assert_eq!(calls.waiting(2), None);
        assert_eq!((calls.close(1), calls.close(1)), (Some(Closed::Waiting(11)), None));
        calls.resolve_all(|state| *state + 3);
        assert_eq!((calls.close(2), calls.close(3)), (Some(Closed::Resolved(22)), Some(Closed::Resolved(33))));
    }
}
