//! Collective actors: one ordinary actor on each member of a group, for protocols that depend on data or timing.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use actix::{Addr, AsyncContext, Context, Handler};
use conga_actors::Node;
use conga_actors::messages::Registry;
use conga_core::NodeId;
use conga_core::timers::LONG_WAIT;
use futures::future::{BoxFuture, Either, join_all, select};
use futures::{FutureExt, TryFutureExt};

use crate::cancelling::OnDrop;
use crate::message::decode::from_bytes;
use crate::message::encode::archive;
use crate::message::hosting;
use crate::message::inbox::Inbox;
use crate::message::layout::fingerprint_of;
use crate::remote::Untyped;
use crate::{
    Algorithm, Buffer, Data, Departure, Error, Group, Operator, Priority, Remote, RemoteActor, Result, Revocation,
};

/// What a collective actor is told when something goes wrong in its team. The team's collectives fail from then
/// on, but messages between the living still work. Ranks go by their numbers in the team.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interruption {
    /// A member died or failed. Each loss is reported once.
    ///
    /// [`Departure::Left`] is only a warning, which the actor may ignore. The member has returned from main, and its
    /// actor still serves. But this rank, which is still in main, has sent and received nothing for 10 s, so it may be
    /// waiting for a message that the member's main should have caused. An actor whose messages all have replies is
    /// never told this, since its callers wait for those and not for a member's main.
    RankLost {
        /// The member.
        rank: usize,
        /// How it went.
        how: Departure,
    },
    /// A member called [`Team::cancel`], or dropped the future of [`Group::spawn`] or of one of the team's collectives.
    Cancelled {
        /// The member.
        rank: usize,
    },
    /// One of the team's collectives failed in another way.
    Failed(Revocation),
}

impl actix::Message for Interruption {
    type Result = ();
}

/// A collective actor's view of its peers, from [`Group::spawn`]. It is cheap to clone.
pub struct Team<A> {
    group: Group,
    peers: Arc<[Remote<A>]>,
}

impl<A> Team<A> {
    /// The members as a group that nobody else has, for collectives and tagged sends. It has the settings of the
    /// handle that spawned the team, but for the algorithm.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// Each member's actor, in rank order, this one's included.
    pub fn peers(&self) -> &[Remote<A>] {
        &self.peers
    }

    /// One round of messages: sends each value to its member, and gives what the members sent this one in the same
    /// round, with their ranks and in their order. A member may send to any others, or to none, and need not know who
    /// will send to it. What a quicker member sends in a later round waits for that round.
    ///
    /// Every member calls it for each round. It costs two all-to-alls.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn exchange<T: Data, I: IntoIterator<Item = (usize, T)>>(
        &self,
        outgoing: I,
    ) -> impl Future<Output = Result<Vec<(usize, T)>>> + Send + use<A, T, I> {
        let (node, size) = (self.group.node().clone(), self.group.size());
        let pack = || {
            let mut by_member: Vec<_> = std::iter::repeat_with(Vec::new).take(size).collect();
            for (rank, value) in outgoing {
                by_member.get_mut(rank).ok_or(Error::NoSuchRank { rank, size })?.push(value);
            }
            let write = |values: &Vec<T>| if values.is_empty() { Ok(Vec::new()) } else { archive(values, &node) };
            let archives = by_member.iter().map(write).collect::<Result<Vec<_>>>()?;
            Ok((archives.concat(), archives.iter().map(Vec::len).collect()))
        };
        let exchanged = self.group.exchange_blocks(pack(), fingerprint_of::<T, ()>());
        async move {
            let (archives, mut arrived) = (exchanged.await?, Vec::new());
            for (rank, archive) in archives.blocks().enumerate().filter(|(_, archive)| !archive.is_empty()) {
                arrived.extend(from_bytes::<Vec<T>>(&node, archive)?.into_iter().map(|value| (rank, value)));
            }
            Ok(arrived)
        }
    }

    /// Reduces `next` into `total` on this rank alone, on the CPU or on the GPU that holds them, and returns
    /// `total` and `next`. The rank's other work goes on meanwhile.
    ///
    /// # Cancel safety
    /// Dropping the future drops the buffers, and affects nothing else.
    pub fn reduce<T: Buffer, N: Buffer<Element = T::Element>, R: Operator<T::Element>>(
        &self,
        total: T,
        next: N,
        op: R,
    ) -> impl Future<Output = Result<(T, N)>> + Send + use<A, T, N, R> {
        let task =
            self.group.solo().map(|solo| solo.with_algorithm(&Algorithm::accumulate()).accumulate(next, total, op));
        async { task?.map_ok(|(next, total)| (total, next)).await }
    }

    /// Tells every member's actor [`Interruption::Cancelled`], and fails the team's collectives.
    pub fn cancel(&self) {
        self.group.inner().cancel();
    }

    /// Waits until every member has called it and all that they told each other before is handled. An actor may
    /// then stop without losing a message.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety). The loss of a message is left for a later call to report.
    pub fn settle(&self) -> impl Future<Output = Result<()>> + Send + use<A> {
        settle(&self.group, self.peers.iter().map(|peer| peer.clone().cast()).collect())
    }
}

fn settle(group: &Group, peers: Vec<Untyped>) -> BoxFuture<'static, Result<()>> {
    let name = group.name().to_owned();
    let handled = join_all(peers.iter().map(|to| to.peer.settle(&to.address, to.priority))).map(Ok);
    let handled = group.node().waits.limit(group.deadline(), handled, move || format!("settling team {name:?}"));
    // If this ends before its barrier, cancel that. Otherwise the others would match it with this rank's next one.
    let unentered = OnDrop::new(group.clone(), |group| group.inner().cancel_next());
    Box::pin(async move {
        let handled = handled.await?;
        let met = unentered.disarm().barrier().await;
        // Losses are collected after the last await, so that dropping the future cannot discard one.
        let losses = peers.iter().map(|to| to.peer.take_loss(&to.address, to.priority));
        losses.chain(handled).fold(met, Result::and)
    })
}

impl<A> Clone for Team<A> {
    fn clone(&self) -> Self {
        Self { group: self.group.clone(), peers: self.peers.clone() }
    }
}

impl<A> fmt::Debug for Team<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Team").field(&self.group).finish()
    }
}

impl Group {
    /// Starts a collective actor: `create` makes one on each member's thread, and it runs until it stops itself or
    /// the job ends. No look-up finds it. Returns this rank's actor and the team.
    ///
    /// This is a collective call, which errors count as two.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety). If it had finished, this rank starts no actor, and the others'
    /// actors are told [`Interruption::Cancelled`].
    pub fn spawn<A, F>(&self, create: F) -> impl Future<Output = Result<(Addr<A>, Team<A>)>> + Send + use<A, F>
    where
        A: RemoteActor + Handler<Interruption>,
        F: FnOnce(Team<A>, &mut Context<A>) -> A + Send + 'static,
    {
        let formed = self.form_team(A::NAME);
        async move {
            let (Team { group, peers }, inbox) = formed.await?;
            let team = Team { group, peers: peers.iter().map(|peer| peer.clone().cast()).collect() };
            let given = team.clone();
            let actor = hosting::start(given.group.node(), inbox, move |context| {
                let actor = context.address().downgrade();
                let tell = move |interruption| actor.upgrade().map(|actor| actor.do_send(interruption));
                start_relaying(&team.group, A::TAKES_TELLS, Box::new(tell));
                create(team, context)
            })?;
            Ok((actor, given))
        }
    }

    /// Gives the team, and the inbox for this rank's actor.
    fn form_team(&self, type_name: &'static str) -> BoxFuture<'static, Result<(Team<()>, Inbox)>> {
        let inbox =
            Registry::register_unnamed(&self.node().messenger, type_name).map(|mailbox| Inbox::new(mailbox, true));
        let introduction = [inbox.as_ref().map_or(0, |inbox| inbox.mailbox.id), conga_core::digest([type_name])];
        let (node, split) = (self.node().clone(), self.plain().split(0, 0).boxed());
        // If the future is dropped, revoke the team: the others may have started actors that wait for this rank's.
        let mut split = OnDrop::new(split, move |split| {
            node.messenger.arbiter.spawn(async {
                if let Ok(group) = split.await {
                    group.revoke();
                }
            });
        });
        let introductions = self.plain().all_gather(vec![introduction]);
        Box::pin(async move {
            let (introductions, group) = (introductions.await, split.value().await);
            drop(split.disarm());
            let (group, introductions, inbox) = (group?, introductions?, inbox?);
            let peers = introductions.into_iter().zip(group.ids()).map(|([id, kind], rank)| {
                if kind != introduction[1] {
                    let problem = format!("rank {rank} starts another collective actor than a {type_name}");
                    return Err(Error::invalid(problem));
                }
                Remote::at(group.node(), rank, id, type_name)
            });
            Ok((Team { peers: peers.collect::<Result<_>>()?, group }, inbox))
        })
    }
}

/// Gives an actor an interruption. It returns `None` if the actor has stopped.
type Tell = Box<dyn Fn(Interruption) -> Option<()>>;

fn start_relaying(group: &Group, takes_tells: bool, tell: Tell) {
    actix::spawn(relay_interruptions(group.node().clone(), group.inner().clone(), takes_tells, tell));
}

/// Sends `actor` an [`Interruption`] for each failure in its team, until the actor or the group is gone.
async fn relay_interruptions(
    node: Arc<Node>,
    group: Arc<conga_actors::collective::Group>,
    takes_tells: bool,
    tell: Tell,
) -> Option<()> {
    let in_team = |id: usize| group.members.rank_of(NodeId(id as u32));
    let mut told = Vec::new();
    let mut seen = 0;
    loop {
        let departure = until_stalled_by(&node, &group.members.nodes, &told, takes_tells);
        let causes = match select(pin!(group.notice(seen)), pin!(departure)).await {
            Either::Left((notice, _)) => vec![notice?],
            Either::Right((ranks, _)) => {
                ranks.into_iter().map(|rank| Revocation::RankLost { rank, how: Departure::Left }).collect()
            }
        };
        for cause in causes {
            let has_left = matches!(cause, Revocation::RankLost { how: Departure::Left, .. });
            seen += usize::from(!has_left);
            let interruption = match cause {
                // Several members may report one death. A rank that has left is reported again if it then dies.
                Revocation::RankLost { rank, .. } if told.contains(&(rank, has_left)) => continue,
                Revocation::RankLost { rank, how } => {
                    told.push((rank, has_left));
                    Interruption::RankLost { rank: in_team(rank)?, how }
                }
                Revocation::Cancelled { rank, .. } => Interruption::Cancelled { rank: in_team(rank)? },
                other => Interruption::Failed(other),
            };
            tell(interruption)?;
        }
    }
}

/// Waits until this rank has long been idle while members have returned from main, and gives those not yet `told` of.
///
/// Returning is no interruption by itself, since the member's actor goes on serving, and nothing says whom an actor
/// waits for. Time is counted in timer ticks on the rank's thread, so time spent computing does not count as idle.
async fn until_stalled_by(node: &Arc<Node>, members: &[NodeId], told: &[(usize, bool)], can_stall: bool) -> Vec<usize> {
    const TICK: Duration = Duration::from_secs(1);
    if !can_stall {
        return std::future::pending().await;
    }
    // Critical frames are not counted, since `has_left` below sends such frames itself.
    let frames = || {
        let ways = node.traffic().into_iter().filter(|way| way.priority != Priority::Critical);
        ways.map(|way| way.frames_sent + way.frames_received).sum::<u64>()
    };
    let (mut idle, mut before) = (Duration::ZERO, None);
    loop {
        tokio::time::sleep(TICK).await;
        let now = Some(frames());
        idle = if std::mem::replace(&mut before, now) == now { idle + TICK } else { Duration::ZERO };
        if idle + TICK < LONG_WAIT {
            continue;
        }
        let untold = members.iter().map(|id| id.index()).filter(|rank| told.iter().all(|(told, _)| told != rank));
        let left: Vec<_> =
            untold.filter(|rank| node.link(*rank).is_ok_and(|link| node.transfers.has_left(link))).collect();
        if idle >= LONG_WAIT && !left.is_empty() {
            return left;
        }
    }
}
