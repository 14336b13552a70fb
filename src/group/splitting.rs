//! Making groups.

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

/// What each member says: whether it takes part, its colour, its key, its number for the new group, and something
/// that all must agree on.
type Wish = [u64; 5];

/// A member's number for a group that only its members make, and the digest of its list of them.
type Entry = [u64; 2];

/// A member may have its group and return from main while another's answer is on its way, for at most this long.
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
        let hear = |rank: usize, group: u32, room: usize| {
            let room = Parts::new([vec![Entry::default(); room]]).map(Some);
            let heard = self.post(INTERNAL | group, room, u64::CODE, Some(rank), Some(tag));
            async { Ok(heard?.await?.0.into_buffer::<Vec<Entry>>()) }.map_err(late(rank))
        };
        let say = |rank: usize, group: u32, entries: &[Entry], is_synchronous: bool| {
            let said = self.sending::<Entry>(rank, tag).and_then(|send| {
                let send = Sending { group: INTERNAL | group, is_synchronous, ..send };
                self.node().transfers.send(send, Parts::new([entries.to_vec()])?)
            });
            async { said?.await.map(drop) }.map_err(late(rank))
        };
        // A member's entry can be taken back, and the answer goes to its number for the new group. So neither reaches a
        // later call of this name.
        if self.rank() == leader {
            // If this call ends early, an empty answer has those that it has heard say their entries again.
            let mut heard = OnDrop::new(vec![None; others.len()], |heard: Vec<Option<Entry>>| {
                for (rank, entry) in others.iter().zip(heard) {
                    if let Some([id, _]) = entry {
                        drop(say(*rank, id as u32, &[], false));
                    }
                }
            });
            let places = others.iter().zip(heard.value());
            try_join_all(
                places.map(|(rank, place)| hear(*rank, self.own_id(), 1).map_ok(|said| *place = Some(said[0]))),
            )
            .await?;
            entries.extend(heard.disarm().into_iter().flatten());
            let answer = |(rank, [id, _]): (&usize, &Entry)| say(*rank, *id as u32, &entries, false);
            try_join_all(others.iter().zip(&entries[1..]).map(answer)).await?;
        } else {
            let answered = async {
                loop {
                    // With room for any list, so that one of another length fails by its digest.
                    let answer = hear(leader, forming.id, self.size());
                    let (_, answer) =
                        futures::try_join!(say(leader, self.members().id_at(leader), &entries, true), answer)?;
                    if answer[0] != Entry::default() {
                        break Ok(answer);
                    }
                }
            };
            // The leader gives up on a lost member, and cannot tell those that it has yet to hear.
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

    /// Resolves once one of `ranks` is lost. None of them ever sends to `silent`, a number that this rank has reserved.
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

    /// Fails unless they are distinct members.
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

    /// `choice` is this rank's colour and key, if it takes part, and what all must agree on.
    pub(super) fn divide(
        &self,
        choice: Result<(Option<(u64, i64)>, u64)>,
    ) -> impl Future<Output = Result<Option<Self>>> + Send + use<> {
        let (node, parent, forming) = (self.node().clone(), self.members().clone(), self.node().groups.reserve());
        // Not a clone of the handle, which would keep the parent from ending.
        let options = self.options.clone();
        let wish = choice.and_then(|(place, agreed)| {
            let ((colour, key), id) = (place.unwrap_or_default(), forming.as_ref().map_err(Error::clone)?.id);
            Operand::new(vec![[place.is_some().into(), colour, key as u64, id.into(), agreed]])
        });
        let prepared = self.setting::<Wish>().prepare(
            Arguments::of(Collective::AllGather),
            Some(wish),
            zeros::<Wish>(self.size()),
        );
        let call = self.plain().start(prepared, None);
        async move {
            let mut done = call?.await?;
            let wishes: Vec<Wish> = done.operands().output.take();
            if let Some(other) = wishes.iter().position(|wish| wish[4] != wishes[0][4]) {
                let [one, other] = [0, other].map(|rank| parent.nodes[rank].0);
                return Err(Error::invalid(format!("ranks {one} and {other} asked for different groups")));
            }
            let [1, colour, ..] = wishes[parent.me] else { return Ok(None) };
            let mut members: Vec<_> =
                wishes.iter().zip(parent.nodes.iter()).filter(|(wish, _)| wish[..2] == [1, colour]).collect();
            members.sort_by_key(|(wish, _)| wish[2] as i64);
            let name = format!("{}/{}:{colour}", parent.name, done.number());
            let group = forming?.form(name, members.into_iter().map(|(wish, id)| (*id, wish[3] as u32)))?;
            Ok(Some(Self { options, ..Self::new(node, group) }))
        }
    }
}
