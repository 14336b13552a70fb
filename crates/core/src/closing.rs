//! Frees a window once all its ranks have closed it or are lost, so that closing never waits. A state machine for one
//! rank's part: its owner sends the requests that it returns, and frees the part when one says so.
//!
//! A rank that closes tells the first living rank, the *coordinator*. Once all have, the coordinator tells them to free
//! their parts.
//!
//! A rank may never open the window, because its opening fails, it drops the group, or its main returns. It then has no
//! `Closing`, and answers news of a closing as if it had closed too. So that such ranks answer, the coordinator tells
//! everyone when it has closed. If the coordinator itself answers in that way, the next rank takes its place.
//!
//! - No part is freed while a living rank may still use the window.
//! - Every part is freed once none may, even if the coordinator dies half-way.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::wire::window::Verb;
use crate::{Departure, NodeId};

pub type Lost = BTreeMap<NodeId, Departure>;

/// `Closed`, `Closing` or `Free`, each with the rank to tell. Only `Free` can be for this rank itself.
pub type Requests = Vec<(NodeId, Verb)>;

pub struct Closing {
    me: NodeId,
    members: Arc<[NodeId]>,
    has_closed: bool,
    /// Who has told this rank that it has closed the window.
    closers: BTreeSet<NodeId>,
}

impl Closing {
    pub fn new(me: NodeId, members: Arc<[NodeId]>) -> Self {
        Self { me, members, has_closed: false, closers: BTreeSet::new() }
    }

    /// This rank makes no more calls on the window, and its operations have been applied.
    pub fn close(&mut self, lost: &Lost) -> Requests {
        self.has_closed = true;
        let is_awaited = |rank: &NodeId| *rank == self.me || !self.closers.contains(rank);
        let awaited: Vec<_> = self.living(lost).filter(is_awaited).collect();
        match awaited[..] {
            [coordinator, ..] if coordinator != self.me => vec![(coordinator, Verb::Closed)],
            _ => {
                awaited.into_iter().skip(1).map(|rank| (rank, Verb::Closing)).chain(self.count(self.me, lost)).collect()
            }
        }
    }

    pub fn closed_by(&mut self, closer: NodeId, lost: &Lost) -> Requests {
        let mut requests = self.count(closer, lost);
        if self.has_closed && self.members.iter().take_while(|rank| **rank != self.me).any(|rank| *rank == closer) {
            requests.extend(self.close(lost));
        }
        requests
    }

    /// The rank, which is among the `lost`, may have been the coordinator or the last to close.
    pub fn lose(&mut self, rank: NodeId, lost: &Lost) -> Requests {
        if self.has_closed && self.members.contains(&rank) { self.close(lost) } else { Vec::new() }
    }

    fn count(&mut self, closer: NodeId, lost: &Lost) -> Requests {
        self.closers.insert(closer);
        // The first test is cheap. Without it, the coordinator would pass over all members each time that one closes.
        let is_over = self.closers.len() + lost.len() >= self.members.len()
            && self.living(lost).all(|rank| self.closers.contains(&rank));
        if is_over { self.living(lost).map(|rank| (rank, Verb::Free)).collect() } else { Vec::new() }
    }

    fn living(&self, lost: &Lost) -> impl Iterator<Item = NodeId> {
        self.members.iter().copied().filter(|rank| !lost.contains_key(rank))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy)]
    enum Event {
        Close,
        Die,
        Lose(NodeId),
        Request(NodeId, Verb),
        /// `Closed`, from a rank that has no part.
        Answer(NodeId),
    }

    #[test]
    fn every_part_is_freed_and_none_early_whoever_dies_or_never_opens() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let members: Arc<[_]> = (0..random.u32(1..7)).map(NodeId).collect();
            let open = |me: &NodeId| (random.u8(..4) > 0).then(|| Closing::new(*me, members.clone()));
            let mut parts: Vec<_> = members.iter().map(open).collect();
            let (mut lost, mut dead) = (vec![Lost::new(); members.len()], BTreeSet::new());
            let mut events: Vec<_> = members.iter().map(|rank| (*rank, Event::Close)).collect();
            events.extend(members.iter().filter(|_| random.u8(..4) == 0).map(|rank| (*rank, Event::Die)));
            while !events.is_empty() {
                let (me, event) = events.swap_remove(random.usize(..events.len()));
                let lost = &mut lost[me.index()];
                let requests = match (event, &mut parts[me.index()]) {
                    _ if dead.contains(&me) => continue,
                    (Event::Die, part) => {
                        *part = None;
                        dead.insert(me);
                        // What it had not yet sent is lost.
                        events.retain(|(_, event)| {
                            !matches!(event, Event::Request(from, _) if *from == me) || random.bool()
                        });
                        events.extend(members.iter().map(|rank| (*rank, Event::Lose(me))));
                        continue;
                    }
                    (Event::Lose(rank), part) => {
                        lost.insert(rank, Departure::Died);
                        part.as_mut().map(|part| part.lose(rank, lost)).unwrap_or_default()
                    }
                    (Event::Close, Some(part)) => part.close(lost),
                    (Event::Request(_, Verb::Free), _) => {
                        assert!(parts.iter().flatten().all(|part| part.has_closed), "seed {seed}");
                        parts[me.index()] = None;
                        continue;
                    }
                    (Event::Request(from, Verb::Closed) | Event::Answer(from), Some(part)) => {
                        part.closed_by(from, lost)
                    }
                    (Event::Request(from, _), None) => {
                        events.push((from, Event::Answer(me)));
                        continue;
                    }
                    _ => continue,
                };
                events.extend(requests.into_iter().map(|(to, verb)| (to, Event::Request(me, verb))));
            }
            assert!(parts.iter().all(Option::is_none), "seed {seed}");
        }
    }
}
