//! Exchanges that repeat among the same ranks, such as a halo's.
//!
//! An exchange is one tagged send to each neighbour, whose tag is the exchange's number. `begin` takes the state from
//! idle to running, and `finish` takes it back. A failure is final, since the ranks are then out of step.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::pin;

use conga_actors::collective::INTERNAL;
use conga_actors::tagged::{Parts, Send as Sending, Transfer};
use futures::FutureExt;
use futures::future::{BoxFuture, Either, select, try_join_all};

use super::{Group, Section};
use crate::{Element, Error, ReduceOp, Result, Revocation, SharedBuffer};

/// Copies sections of each rank's array to sections of its neighbours', as often as it is asked to. [`Grid::halo`]
/// makes one for a grid, and [`new`](Self::new) for any graph.
///
/// Every rank makes the same number of exchanges, but waits only for its own neighbours. An exchange fails once this
/// rank has heard that a member has died, failed in one or revoked the group, or that a neighbour has left or dropped
/// its `Neighbours`. So do all later ones.
///
/// It keeps its buffers, which are in shared memory, and sends each neighbour one message in an exchange.
///
/// [`Grid::halo`]: crate::Grid::halo
pub struct Neighbours<T: Element> {
    /// A group of its own. A failure revokes that, and so also reaches the ranks that are not neighbours.
    group: Group,
    incoming: Vec<(usize, Section)>,
    outgoing: Vec<(usize, Section)>,
    own: SelfCopy<T>,
    /// The length that the array must have, for a halo.
    pub(super) array_len: Option<usize>,
    /// How many exchanges have begun, which is the tag of the next.
    begun: u64,
    state: State<T>,
}

/// What a rank sends to itself, as it does along a periodic axis of one rank.
struct SelfCopy<T> {
    from: Section,
    to: Section,
    buffer: SharedBuffer<T>,
}

/// The buffers are those of `incoming` and then of `outgoing`.
enum State<T> {
    Idle(Vec<SharedBuffer<T>>),
    Running(BoxFuture<'static, Result<Vec<SharedBuffer<T>>>>),
    Failed(Error),
}

/// A rank, a section, and a digest of the shape that it must have at both ends.
pub(super) type Border = (usize, Section, u64);
type ByRank = BTreeMap<usize, (Section, u64)>;

/// Joins each rank's sections, so that it gets one message.
fn by_rank(group: &Group, borders: Vec<Border>) -> Result<ByRank> {
    let mut lists = BTreeMap::<_, (Vec<_>, u64)>::new();
    for (rank, section, shape) in borders.into_iter().filter(|(_, section, _)| !section.is_empty()) {
        group.node_of(rank)?;
        let (list, shapes) = lists.entry(rank).or_default();
        list.push(section);
        *shapes = shapes.rotate_left(1) ^ shape;
    }
    Ok(lists.into_iter().map(|(rank, (list, shapes))| (rank, (Section::from_iter(list), shapes))).collect())
}

impl<T: Element> Neighbours<T> {
    /// A collective call on `group`. Each exchange will send each section of `sends` to the rank beside it, and fill
    /// each of `receives` from the rank beside it. Sections between two ranks meet in the order in which they are
    /// listed.
    ///
    /// It fails on every rank unless each expects as many elements as it is sent.
    ///
    /// # Cancel safety
    /// As for [`Group::split`].
    pub fn new<S: IntoIterator<Item = (usize, Section)>, R: IntoIterator<Item = (usize, Section)>>(
        group: &Group,
        sends: S,
        receives: R,
    ) -> impl Future<Output = Result<Self>> + Send + use<T, S, R> {
        let shapeless = |(rank, section)| (rank, section, 0);
        Self::of(group, Ok([sends.into_iter().map(shapeless).collect(), receives.into_iter().map(shapeless).collect()]))
    }

    /// `sections` are the sends and the receives. If it is an error, the other ranks fail too.
    pub(super) fn of(
        group: &Group,
        sections: Result<[Vec<Border>; 2]>,
    ) -> impl Future<Output = Result<Self>> + Send + use<T> {
        let lists = sections.and_then(|[sends, receives]| Ok([by_rank(group, sends)?, by_rank(group, receives)?]));
        let choice = lists.as_ref().map_err(Error::clone).map(|_| (Some((0, 0)), 0));
        let (own_group, parent) = (group.plain().divide(choice), group.inner().clone());
        async move {
            let (group, lists) = (own_group.await?.expect("a rank is in its own colour"), lists?);
            parent.add_dependent(group.inner());
            let made = Self::compare(&group, &lists).await?.and_then(|()| Self::allocate(group.clone(), lists));
            let failing = if made.is_ok() { usize::MAX } else { group.node().id().index() };
            let failing = group.all_reduce(failing, ReduceOp::Min).await;
            match (made?, failing?) {
                (made, usize::MAX) => Ok(made),
                (_, rank) => {
                    Err(Error::invalid(format!("rank {rank} could not set up its exchange with its neighbours")))
                }
            }
        }
    }

    /// Checks that each pair of ranks agrees on what passes between them. The outer error is the collective's. The
    /// inner one is a disagreement, which only the ranks of that pair see.
    async fn compare(group: &Group, [sends, receives]: &[ByRank; 2]) -> Result<Result<()>> {
        let lens = |rank| [sends, receives].map(|each| each.get(&rank).map_or(0, |(section, _)| section.len()));
        let shapes = |rank| [sends, receives].map(|each| each.get(&rank).map_or(0, |(_, shapes)| *shapes as usize));
        let element = [T::CODE.bits() as usize, size_of::<T>()];
        let own: Vec<_> = (0..group.size()).map(|rank| [lens(rank), shapes(rank), element]).collect();
        let theirs = group.all_to_all(own.clone()).await?;
        let mut pairs = own.into_iter().zip(theirs).zip(group.ids());
        let me = group.node().id().0;
        Ok(pairs.try_for_each(|(([[gives, takes], shapes, _], [[sent, wanted], [from, to], theirs]), other)| {
            Err(Error::invalid(match () {
                () if theirs != element => format!("ranks {me} and {other} exchange different types of element"),
                () if sent != takes => {
                    format!("rank {other} sends {sent} elements to rank {me}, which expects {takes}")
                }
                () if gives != wanted => {
                    format!("rank {me} sends {gives} elements to rank {other}, which expects {wanted}")
                }
                () if shapes != [to, from] => format!("the borders of ranks {me} and {other} differ in shape"),
                () => return Ok(()),
            }))
        }))
    }

    fn allocate(group: Group, lists: [ByRank; 2]) -> Result<Self> {
        let [mut sends, mut receives] =
            lists.map(|list| BTreeMap::from_iter(list.into_iter().map(|(rank, (section, _))| (rank, section))));
        let memory = &group.node().memory;
        let buffer = |section: &Section| SharedBuffer::zeroed(memory, &memory.user, section.len());
        let [from, to] = [&mut sends, &mut receives].map(|each| each.remove(&group.rank()).unwrap_or_default());
        let (between, buffers) = (buffer(&from)?, receives.values().chain(sends.values()).map(buffer));
        let state = State::Idle(buffers.collect::<Result<_>>()?);
        let (incoming, outgoing) = (Vec::from_iter(receives), Vec::from_iter(sends));
        Ok(Self {
            group,
            incoming,
            outgoing,
            own: SelfCopy { from, to, buffer: between },
            array_len: None,
            begun: 0,
            state,
        })
    }

    fn send(&self, parts: Result<Parts>, to: usize, is_synchronous: bool) -> Result<Transfer> {
        let send = self.group.sending::<T>(to, self.begun)?;
        self.group.node().transfers.send(Sending { group: INTERNAL | send.group, is_synchronous, ..send }, parts?)
    }

    /// An array that does not fit ends the exchanges, since the neighbours wait for this one.
    fn check(&mut self, array: &[T]) -> Result<()> {
        let sections = self.outgoing.iter().chain(&self.incoming).map(|(_, section)| section);
        let fits = match (&self.state, self.array_len) {
            (State::Failed(error), _) => return Err(error.clone()),
            (_, Some(len)) if len != array.len() => Err(Error::invalid(format!(
                "a halo needs an array of {len} elements with its ghosts, but this one holds {}",
                array.len()
            ))),
            _ => sections.chain([&self.own.from, &self.own.to]).try_for_each(|each| each.check(array)),
        };
        fits.map_err(|error| self.fail(error))
    }

    /// Revokes the group before it drops the transfers, so that the other members report the cause.
    fn fail(&mut self, error: Error) -> Error {
        self.group.inner().fail(error.to_string());
        self.state = State::Failed(error.clone());
        error
    }

    /// Sends what `array` holds now. It travels while the program computes, and the array may change meanwhile.
    pub fn begin(&mut self, array: &[T]) -> Result<()> {
        self.check(array)?;
        let mut buffers = match &mut self.state {
            State::Idle(buffers) => std::mem::take(buffers).into_iter(),
            State::Running(_) => return Err(Error::invalid("an exchange has begun already: finish that first")),
            State::Failed(error) => return Err(error.clone()),
        };
        let (group, mut transfers) = (&self.group, Vec::with_capacity(buffers.len()));
        for ((rank, _), buffer) in self.incoming.iter().zip(&mut buffers) {
            let room = Parts::new([buffer]).map(Some);
            let posted = group.post(INTERNAL | group.own_id(), room, T::CODE, Some(*rank), Some(self.begun));
            transfers.push((posted, Some(group.members().clone())));
        }
        for ((rank, section), mut buffer) in self.outgoing.iter().zip(buffers) {
            section.pack_into(array, &mut buffer);
            // If nothing comes back from that rank, only waiting for its receive can show that it has stopped.
            let is_one_way = self.incoming.binary_search_by_key(rank, |(rank, _)| *rank).is_err();
            transfers.push((self.send(Parts::new([buffer]), *rank, is_one_way), None));
        }
        group.node().worker.flush();
        self.own.from.pack_into(array, &mut self.own.buffer);
        let buffers = transfers.into_iter().map(|(transfer, senders)| async move {
            let (parts, contents) = transfer?.await?;
            match senders.filter(|_| contents.bytes == 0) {
                Some(members) => Err(Error::Revoked {
                    group: members.name.clone(),
                    cause: Revocation::Dropped { rank: contents.from.index() },
                }),
                None => Ok(parts.into_buffer()),
            }
        });
        (self.state, self.begun) = (State::Running(try_join_all(buffers).boxed()), self.begun + 1);
        Ok(())
    }

    /// Waits for the exchange that has begun, and writes what the neighbours sent into `array`. If it fails, the array
    /// is as it was.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect: the exchange goes on, and this can be called again.
    pub async fn finish(&mut self, array: &mut [T]) -> Result<()> {
        self.check(array)?;
        let running = match &mut self.state {
            State::Running(running) => running,
            State::Idle(_) => return Err(Error::invalid("no exchange has begun")),
            State::Failed(error) => return Err(error.clone()),
        };
        let outcome = match select(pin!(self.group.interruption()), running).await {
            Either::Left((interruption, _)) => Err(interruption),
            Either::Right((outcome, _)) => Ok(outcome),
        };
        if let Err(interruption) = &outcome {
            self.state = State::Failed(interruption.clone());
        }
        let buffers = outcome?.map_err(|error| self.fail(error))?;
        let arrived = self.incoming.iter().map(|(_, section)| section).zip(&buffers);
        let unpacked = arrived
            .chain([(&self.own.to, &self.own.buffer)])
            .try_for_each(|(section, buffer)| section.unpack(buffer, array));
        self.state = State::Idle(buffers);
        unpacked
    }

    /// [`begin`](Self::begin) and then [`finish`](Self::finish).
    ///
    /// # Cancel safety
    /// If the future is dropped after its first poll, the exchange goes on, and `finish` ends it.
    pub async fn update(&mut self, array: &mut [T]) -> Result<()> {
        self.begin(array)?;
        self.finish(array).await
    }
}

impl<T: Element> Drop for Neighbours<T> {
    fn drop(&mut self) {
        match self.state {
            // An empty send tells a neighbour that begins another exchange that this rank will not.
            State::Idle(_) => {
                for (rank, _) in &self.outgoing {
                    drop(self.send(Parts::new([Vec::<T>::new()]), *rank, false));
                }
            }
            State::Running(_) => self.group.inner().fail("it dropped its `Neighbours` amid an exchange".into()),
            State::Failed(_) => {}
        }
    }
}

impl<T: Element> fmt::Debug for Neighbours<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Neighbours").field("group", &self.group).field("begun", &self.begun).finish_non_exhaustive()
    }
}
