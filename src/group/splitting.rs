//! Making groups.
//!
//! Each member reserves an id of its own for a new group, and all must learn each other's. `split` and its relatives
//! use an allgather on the parent for that. `subgroup_among` cannot, since only the new members call it: each sends its
//! entry to the first of them, the leader, which answers with the list of all.

use std::future::pending;
use std::pin::pin;
use std::time::Duration;

use conga_actors::Operand;
use conga_actors::collective::INTERNAL;
use conga_actors::tagged::{Parts, Send as Sending};
use futures::future::{select, try_join_all};
use futures::{FutureExt, TryFutureExt};

use super::Group;
use super::call::{Arguments, zeros};
use crate::cancelling::OnDrop;
use crate::{Collective, Departure, Element, Error, Result};

/// What each rank contributes to a split: whether it takes part, its colour, its key, its id for the new group, and a
/// digest of the arguments on which all must agree.
type SplitRequest = [u64; 5];

/// What a member sends the leader in `subgroup_among`: its id for the new group, and a digest of its list of ranks.
type Entry = [u64; 2];

/// How long to go on waiting for the leader's answer after another member has returned from main. That member may
/// simply have had its answer sooner.
const ANSWER_TIME: Duration = Duration::from_secs(5);

impl Group {
    /// Makes a group of the ranks that pass the same `colour`, in the order of their keys and then of their ranks
    /// here. It is a collective call on this group. Like every group that is made from another, the new one takes this
    /// handle's deadline, priority, algorithm and [`reproducible`](Self::reproducible) mode.
    ///
    /// A group ends when its last handle is dropped and its calls have finished, and then costs nothing.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety). If it had finished, the others' calls on the new group fail.
    pub fn split(&self, colour: u64, key: i64) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.divide(Ok((Some((colour, key)), 0))).map_ok(|group| group.expect("a rank is in its own colour"))
    }

    /// Makes a group of the ranks on each host.
    ///
    /// # Cancel safety
    /// As for [`split`](Self::split).
    pub fn split_by_host(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.split(self.node().peers[self.node().id().index()].host.into(), 0)
    }

    /// Makes a group of `ranks`, in that order. Every rank of this group calls it with the same list, and those
    /// that are not in it get `None`.
    ///
    /// # Cancel safety
    /// As for [`split`](Self::split).
    pub fn subgroup(&self, ranks: &[usize]) -> impl Future<Output = Result<Option<Self>>> + Send + use<> {
        let place = ranks.iter().position(|rank| *rank == self.rank()).map(|place| (0, place as i64));
        self.divide(self.digest_of(ranks).map(|digest| (place, digest)))
    }

    /// As [`subgroup`](Self::subgroup), but only `ranks` call it, and it is not one of this group's collectives. Calls
    /// with different names may be made in any order. Two ranks' calls with one name meet in the order in which they
    /// are first polled, and each makes a group of its own.
    ///
    /// # Cancel safety
    /// If the future is dropped, the others wait for this rank's next call. If they have their group already, their
    /// calls on it fail, and all can call again.
    pub async fn subgroup_among(&self, ranks: &[usize], name: &str) -> Result<Self> {
        let (digest, tag) = (self.digest_of(ranks)?, conga_core::digest([name]));
        if !ranks.contains(&self.rank()) {
            return Err(Error::invalid(format!("rank {} is not among those of group {name:?}", self.rank())));
        }
        let (forming, leader, others) = (self.node().groups.reserve()?, ranks[0], &ranks[1..]);
        let mut entries: Vec<Entry> = vec![[forming.id.into(), digest]];
        let late = |rank: usize| {
            move |error| match error {
                Error::Deadline { deadline, .. } => {
                    let what = format!("making group {name:?} with rank {}", self.members().nodes[rank].0);
                    Error::Deadline { what, deadline }
                }
                other => other,
            }
        };
        let receive = |rank: usize, group: u32, room: usize| {
            let room = Parts::new([vec![Entry::default(); room]]).map(Some);
            let heard = self.post(INTERNAL | group, room, u64::CODE, Some(rank), Some(tag));
            async { Ok(heard?.await?.0.into_buffer::<Vec<Entry>>()) }.map_err(late(rank))
        };
        let send_to = |rank: usize, group: u32, entries: &[Entry], is_synchronous: bool| {
            let sent = self.sending::<Entry>(rank, tag).and_then(|send| {
                let send = Sending { group: INTERNAL | group, is_synchronous, ..send };
                self.node().transfers.send(send, Parts::new([entries.to_vec()])?)
            });
            async { sent?.await.map(drop) }.map_err(late(rank))
        };
        // Nothing of a dropped call may reach a later one of this name. So an entry is sent synchronously, which lets
        // it be taken back, and the answer is addressed to the member's id for the new group, which is never reused.
        if self.rank() == leader {
            // If this call ends early, an empty answer asks the members heard so far to send their entries again.
            let mut heard = OnDrop::new(vec![None; others.len()], |heard: Vec<Option<Entry>>| {
                for (rank, entry) in others.iter().zip(heard) {
                    if let Some([id, _]) = entry {
                        drop(send_to(*rank, id as u32, &[], false));
                    }
                }
            });
            let entry_of = |rank: usize| async move {
                loop {
                    match receive(rank, self.own_id(), 1).await {
                        // It was taken back just as it was received, which is the same as if it had never come.
                        Err(Error::SendCancelled { .. }) => {}
                        entry => return entry.map(|entry| entry[0]),
                    }
                }
            };
            let places = others.iter().zip(heard.value());
            try_join_all(places.map(|(rank, place)| entry_of(*rank).map_ok(|entry| *place = Some(entry)))).await?;
            entries.extend(heard.disarm().into_iter().flatten());
            let answer = |(rank, [id, _]): (&usize, &Entry)| send_to(*rank, *id as u32, &entries, false);
            try_join_all(others.iter().zip(&entries[1..]).map(answer)).await?;
        } else {
            let answered = async {
                loop {
                    // With room for any list, so that one of another length fails by its digest.
                    let answer = receive(leader, forming.id, self.size());
                    let (_, answer) =
                        futures::try_join!(send_to(leader, self.members().id_at(leader), &entries, true), answer)?;
                    if answer[0] != Entry::default() {
                        break Ok(answer);
                    }
                }
            };
            // The leader fails if a member is lost, but cannot address those whose entries it lacks. So each watches.
            let lost = self.first_loss(others, forming.id).map(Err);
            let answer = select(pin!(answered), pin!(lost)).await.factor_first().0;
            entries = answer?;
        }
        let nodes = ranks.iter().map(|rank| self.members().nodes[*rank]);
        if let Some((other, _)) = nodes.clone().zip(&entries).find(|(_, entry)| entry[1] != digest) {
            let me = self.node().id().0;
            return Err(Error::invalid(format!(
                "ranks {me} and {} listed different ranks for group {name:?}",
                other.0
            )));
        }
        let members = nodes.zip(entries.iter().map(|[id, _]| *id as u32));
        Ok(self.child(forming.form(format!("{}/{name}", self.name()), members)?))
    }

    /// Resolves once one of `ranks` is lost. It posts a receive from each on the group id `silent`, to which none of
    /// them sends, so a receive can only end by failing.
    async fn first_loss(&self, ranks: &[usize], silent: u32) -> Error {
        let patient = &self.with_deadline(None);
        let watches = ranks.iter().filter(|rank| **rank != self.rank()).map(|rank| async move {
            let room = Parts::new([Vec::<Entry>::new()]).map(Some);
            patient.post(INTERNAL | silent, room, u64::CODE, Some(*rank), None)?.await.map(drop)
        });
        let Err(error) = try_join_all(watches).await else { return pending().await };
        if matches!(error, Error::RankLost { how: Departure::Left | Departure::Drained, .. }) {
            let _ = self.node().waits.limit(Some(ANSWER_TIME), pending::<Result<()>>(), String::new).await;
        }
        error
    }

    /// A digest of the list. It fails unless the ranks are distinct members.
    fn digest_of(&self, ranks: &[usize]) -> Result<u64> {
        let mut listed = vec![false; self.size()];
        for rank in ranks {
            match listed.get_mut(*rank).map(|listed| std::mem::replace(listed, true)) {
                None => return Err(Error::NoSuchRank { rank: *rank, size: self.size() }),
                Some(true) => return Err(Error::invalid(format!("rank {rank} is listed twice"))),
                Some(false) => {}
            }
        }
        Ok(conga_core::digest(ranks.iter().map(|rank| (*rank as u64).to_le_bytes())))
    }

    /// A group of this rank alone.
    pub(crate) fn solo(&self) -> Result<Self> {
        let (node, forming) = (self.node().clone(), self.node().groups.reserve()?);
        let member = (node.id(), forming.id);
        Ok(Self::new(node, forming.form(format!("{}/alone", self.name()), [member])?))
    }

    /// Splits the group. `choice` has this rank's colour and key, if it takes part, and a digest on which all ranks
    /// must agree. If it is an error, the call fails on every rank.
    pub(super) fn divide(
        &self,
        choice: Result<(Option<(u64, i64)>, u64)>,
    ) -> impl Future<Output = Result<Option<Self>>> + Send + use<> {
        let (node, parent, forming) = (self.node().clone(), self.members().clone(), self.node().groups.reserve());
        // Not a clone of the handle, which would keep the parent from ending.
        let options = self.options.clone();
        let request = choice.and_then(|(place, agreed)| {
            let ((colour, key), id) = (place.unwrap_or_default(), forming.as_ref().map_err(Error::clone)?.id);
            Operand::new(vec![[place.is_some().into(), colour, key as u64, id.into(), agreed]])
        });
        let prepared = self.validator::<SplitRequest>().prepare(
            Arguments::of(Collective::AllGather),
            Some(request),
            zeros::<SplitRequest>(self.size()),
        );
        let call = self.plain().start(prepared, None);
        async move {
            let mut done = call?.await?;
            let requests: Vec<SplitRequest> = done.operands().output.take();
            if let Some(other) = requests.iter().position(|[.., digest]| Some(digest) != requests[0].last()) {
                let [one, other] = [0, other].map(|rank| parent.nodes[rank].0);
                return Err(Error::invalid(format!("ranks {one} and {other} asked for different groups")));
            }
            let [1, colour, ..] = requests[parent.me] else { return Ok(None) };
            let mut members: Vec<_> =
                requests.iter().zip(parent.nodes.iter()).filter(|(request, _)| request[..2] == [1, colour]).collect();
            members.sort_by_key(|([_, _, key, ..], _)| *key as i64);
            let name = format!("{}/{}:{colour}", parent.name, done.number());
            let group = forming?.form(name, members.into_iter().map(|([.., id, _], node)| (*node, *id as u32)))?;
            Ok(Some(Self { options, ..Self::new(node, group) }))
        }
    }
}
