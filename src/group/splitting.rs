//! Making groups.

use conga_actors::Operand;
use conga_actors::collective::Groups;
use futures::TryFutureExt;

use super::Group;
use super::call::{Arguments, zeros};
use crate::{Collective, Error, Result};

/// What each member says: whether it takes part, its colour, its key, its number for the new group, and something
/// that all must agree on.
type Wish = [u64; 5];

impl Group {
    /// Makes a group of the ranks that pass the same `colour`, in the order of their keys and then of their ranks
    /// here. It is a collective call on this group.
    ///
    /// A group ends when its last handle is dropped and its calls have finished, and then costs nothing.
    pub fn split(&self, colour: u64, key: i64) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.divide(Ok((Some((colour, key)), 0))).map_ok(|group| group.expect("a rank is in its own colour"))
    }

    /// Makes a group of the ranks on each host.
    pub fn split_by_host(&self) -> impl Future<Output = Result<Self>> + Send + use<> {
        self.split(self.node().directory()[self.node().id().index()].host.into(), 0)
    }

    /// Makes a group of `ranks`, in that order. Every rank of this group calls it with the same list, and those
    /// that are not in it get `None`.
    pub fn subgroup(&self, ranks: &[usize]) -> impl Future<Output = Result<Option<Self>>> + Send + use<> {
        let mut listed = vec![false; self.size()];
        let checked = ranks.iter().try_for_each(|rank| {
            match listed.get_mut(*rank).map(|listed| std::mem::replace(listed, true)) {
                None => Err(Error::NoSuchRank { rank: *rank, size: self.size() }),
                Some(true) => Err(Error::invalid(format!("rank {rank} is listed twice"))),
                Some(false) => Ok(()),
            }
        });
        let place = ranks.iter().position(|rank| *rank == self.rank()).map(|place| (0, place as i64));
        self.divide(
            checked.map(|()| (place, conga_core::digest(ranks.iter().map(|rank| (*rank as u64).to_le_bytes())))),
        )
    }

    /// A group of this rank alone.
    pub(crate) fn solo(&self) -> Result<Self> {
        let (node, forming) = (self.node().clone(), Groups::reserve(self.node())?);
        let member = (node.id(), forming.id);
        Ok(Self::new(node, forming.form(format!("{}/alone", self.name()), [member])?))
    }

    /// `choice` is this rank's colour and key, if it takes part, and what all must agree on.
    fn divide(
        &self,
        choice: Result<(Option<(u64, i64)>, u64)>,
    ) -> impl Future<Output = Result<Option<Self>>> + Send + use<> {
        let (node, parent, forming) = (self.node().clone(), self.members().clone(), Groups::reserve(self.node()));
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
            Ok(Some(Self::new(node, group)))
        }
    }
}
