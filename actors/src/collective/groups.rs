//! A rank's groups by its own numbers for them, and the actor that serves them all.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use actix::prelude::*;
use conga_core::journal::Journal;
use conga_core::wire::{Control, Header, PieceId, Priority, RankActivity};
use conga_core::{Departure, Error, NodeId, Result, Revocation};
use conga_transport::{Body, Link, Place, Worker};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::exchange::Piece;
use super::{Event, Group, Members};
use crate::services::{News, PeerEvent, Services};

const TICK: Duration = Duration::from_millis(100);
const REMEMBERED_FAILURES: usize = 256;
/// Set in a group's number for Conga's own tagged sends on it, which no receive of the user's matches.
pub const INTERNAL: u32 = 1 << 31;
/// Every rank's number for its first [admitting](Groups::admitting) group, which is the first that it forms.
pub(super) const ADMITTING: u32 = 1;

enum Entry {
    /// Other members may begin before this one knows who they are. Their credit bounds what waits here.
    Forming(Vec<(Arc<Link>, Event)>),
    Formed(Arc<Group>),
}

#[derive(Default)]
struct Table {
    entries: FxHashMap<u32, Entry>,
    /// Numbers are never reused, so a late frame cannot reach a newer group.
    last_id: u32,
    left: bool,
    /// The causes of failure of the latest groups that were dropped. A peer that still uses one is told the real cause.
    failures: VecDeque<(u32, Revocation)>,
}

/// Groups that have more to do after other work has had a turn.
#[derive(Default)]
pub(super) struct Turns {
    paused: Mutex<Vec<Weak<Group>>>,
    waker: AtomicWaker,
}

impl Turns {
    pub fn add(&self, group: &Weak<Group>) {
        let mut paused = self.paused.lock();
        if !paused.iter().any(|known| known.ptr_eq(group)) {
            paused.push(group.clone());
        }
        self.waker.wake();
    }

    fn give(self: Arc<Self>, worker: Arc<Worker>) -> impl Future<Output = ()> {
        poll_fn(move |context| {
            self.waker.take();
            let paused = std::mem::take(&mut *self.paused.lock());
            paused.iter().filter_map(Weak::upgrade).for_each(|group| group.take_turn());
            self.waker.register(context.waker());
            if !self.paused.lock().is_empty() {
                worker.defer(context.waker());
            }
            Poll::Pending
        })
    }
}

pub struct Groups {
    pub world: Arc<Group>,
    table: Mutex<Table>,
    pub(super) services: Arc<Services>,
    turns: Arc<Turns>,
    /// Called with the number of each group that is removed.
    on_end: Box<dyn Fn(u32) + Send + Sync>,
    pub(super) is_growing: AtomicBool,
    /// With `CONGA_ADMIT`, the group that takes in newcomers, so that the world stays as it is. The task that admits
    /// them takes it out of here.
    pub admitting: Mutex<Option<Arc<Group>>>,
}

/// A number for a group that is being formed.
pub struct Forming {
    groups: Arc<Groups>,
    pub id: u32,
    all_of: Option<usize>,
}

impl Groups {
    /// Starts the groups and their actor. A newcomer passes the group that it `joined`, which becomes its world.
    pub(crate) fn start(
        services: Arc<Services>,
        joined: Option<(String, Vec<(NodeId, u32)>)>,
        on_end: Box<dyn Fn(u32) + Send + Sync>,
    ) -> (Arc<Self>, Recipient<News>) {
        let (me, all_of) = (services.id(), Some(services.size()));
        let (name, (nodes, ids)): (_, (Vec<_>, Vec<_>)) = match joined {
            Some((name, members)) => (name, members.into_iter().unzip()),
            None => ("world".into(), ((0..services.size() as u32).map(NodeId).collect(), Vec::new())),
        };
        let members = |name, nodes: Vec<_>, ids| Members::new(name, me, nodes.into(), ids, &services.peers);
        let (members, admitting) = match (services.peers[0].admits && !me.is_client(), ids.is_empty()) {
            (false, _) => (members(name, nodes, ids).of_all(all_of), None),
            (true, true) => {
                let admitting = nodes.iter().map(|id| (*id, ADMITTING)).collect();
                (members(name, nodes, ids), Some(admitting))
            }
            (true, false) => {
                (members("world".into(), vec![me], vec![0]), Some(nodes.into_iter().zip(ids).collect::<Vec<_>>()))
            }
        };
        let turns = Arc::<Turns>::default();
        services.worker.spawn(turns.clone().give(services.worker.clone()));
        let groups = Arc::new_cyclic(|groups| {
            let world = Group::new(services.clone(), groups.clone(), members, turns.clone());
            Self {
                world,
                table: Mutex::default(),
                services,
                turns,
                on_end,
                is_growing: false.into(),
                admitting: Mutex::default(),
            }
        });
        if let Some(members) = admitting {
            let formed = groups.reserve().and_then(|forming| forming.of_all(all_of).form("newcomers".into(), members));
            *groups.admitting.lock() = formed.ok();
        }
        (groups.clone(), CollectiveActor(groups).start().recipient())
    }

    pub fn reserve(self: &Arc<Self>) -> Result<Forming> {
        let mut table = self.table.lock();
        // The highest number is left out, because with `INTERNAL` set it would be that of the calibration.
        conga_core::limits::check("groups in a rank's life", INTERNAL as usize - 2, table.last_id as usize + 1)?;
        table.last_id += 1;
        let id = table.last_id;
        table.entries.insert(id, Entry::Forming(Vec::new()));
        Ok(Forming { groups: self.clone(), id, all_of: None })
    }

    /// How many groups there are, not counting the world.
    pub fn count(&self) -> usize {
        self.table.lock().entries.len()
    }

    /// Whether this rank may still use the group that it numbered `id`.
    pub(crate) fn has(&self, id: u32) -> bool {
        id == 0 || self.table.lock().entries.contains_key(&id)
    }

    fn all(&self) -> Vec<Arc<Group>> {
        let table = self.table.lock();
        let formed = table.entries.values().filter_map(|entry| match entry {
            Entry::Formed(group) => Some(group.clone()),
            Entry::Forming(_) => None,
        });
        formed.chain([self.world.clone()]).collect()
    }

    /// Answers another rank's question about a stalled call. It runs on the membership thread, so it must not lock an
    /// engine, which a user's operation may hold for long.
    pub(crate) fn whereabouts(&self, journal: &Journal, group: u32, call: u64) -> RankActivity {
        let groups = self.all();
        let find = |id| groups.iter().find(|group| group.members.id_at(group.members.me) == id);
        let entered = find(group).is_some_and(|group| {
            group.explained.fetch_max(call, Relaxed);
            group.entered.load(Relaxed) >= call
        });
        RankActivity { entered, entries: journal.recall(|id| Some(find(id)?.members.name.clone())) }
    }

    pub(super) fn remove(&self, id: u32, failure: Option<Revocation>) {
        let mut table = self.table.lock();
        match table.entries.remove(&id) {
            Some(Entry::Forming(parked)) => parked.iter().for_each(|(peer, event)| table.reject(peer, id, event)),
            Some(Entry::Formed(_)) => {
                if let Some(failure) = failure {
                    table.failures.push_front((id, failure));
                    table.failures.truncate(REMEMBERED_FAILURES);
                }
            }
            None => return,
        }
        drop(table);
        (self.on_end)(id);
    }

    #[inline]
    pub(crate) fn deliver(&self, id: u32, peer: &Arc<Link>, event: Event) {
        self.deliver_with(id, peer, event, &[]);
    }

    /// Hands an event to its group. `in_lane` is the body of a piece, if that has not been copied out of its lane.
    #[inline(always)]
    pub(crate) fn deliver_with(&self, id: u32, peer: &Arc<Link>, mut event: Event, in_lane: &[u8]) {
        if id == 0 {
            return self.world.handle_with(peer, event, in_lane);
        }
        let mut table = self.table.lock();
        let has_left = table.left;
        let group = match table.entries.get_mut(&id) {
            Some(Entry::Formed(group)) => group.clone(),
            Some(Entry::Forming(parked)) if !has_left => {
                if let (Event::Piece(_, piece, _), [_, ..]) = (&mut event, in_lane) {
                    piece.keep(Body::Borrowed(in_lane), peer).expect("only a body that was lost fails");
                }
                return parked.push((peer.clone(), event));
            }
            _ => return table.reject(peer, id, &event),
        };
        drop(table);
        group.handle_with(peer, event, in_lane);
    }

    pub(crate) fn place(&self, peer: &Link, header: &Header, write: &mut dyn FnMut(Place<'_>)) {
        let Ok(id) = PieceId::parse(header) else { return };
        let group = match self.table.lock().entries.get(&id.group) {
            _ if id.group == 0 => self.world.clone(),
            Some(Entry::Formed(group)) => group.clone(),
            _ => return,
        };
        let Some(from) = group.members.rank_of(peer.id) else { return };
        if let Some(place) = group.engine.lock().place_of(from, &id, header.len as usize) {
            write(place);
        }
    }

    /// The peer has dropped the group that it numbered `theirs`.
    pub(crate) fn dropped_by(&self, peer: &Arc<Link>, theirs: u32, call: u32, cause: Option<Revocation>) {
        let is_it = |group: &&Arc<Group>| {
            group.members.rank_of(peer.id).is_some_and(|rank| group.members.id_at(rank) == theirs)
        };
        self.all()
            .iter()
            .filter(is_it)
            .for_each(|group| group.handle(peer, Event::NoGroup(call, cause.clone().map(Box::new))));
    }

    /// This rank makes no more calls.
    pub(crate) fn leave(&self) {
        let mut table = self.table.lock();
        table.left = true;
        // Nobody may be left to form these groups, and their calls would fail anyway.
        let mut turned_away = Vec::new();
        for (id, entry) in &mut table.entries {
            if let Entry::Forming(parked) = entry {
                turned_away.extend(parked.drain(..).map(|(peer, event)| (peer, *id, event)));
            }
        }
        turned_away.iter().for_each(|(peer, id, event)| table.reject(peer, *id, event));
        drop(table);
        self.all().iter().for_each(|group| group.leave());
    }

    /// Fails the running calls, and gives the peers time to let go of their memory.
    pub(crate) async fn recall_loans(&self, how: &Departure) {
        let groups = self.all();
        futures::future::join_all(groups.iter().map(|group| group.recall_loans(how))).await;
    }

    pub(crate) fn shut_down(&self, error: &Error) {
        self.all().iter().for_each(|group| group.shut_down(error));
        let entries = std::mem::take(&mut self.table.lock().entries);
        drop(entries);
    }
}

impl Table {
    fn reject(&self, peer: &Link, group: u32, event: &Event) {
        if let Event::Piece(_, Piece { number, .. }, _) | Event::Probe(number, _) = event {
            let cause = self.failures.iter().find(|(id, _)| *id == group).map(|(_, cause)| cause.clone());
            peer.control(Priority::Critical, &Control::NoGroup { group, call: *number as u32, cause });
        }
    }
}

impl Forming {
    /// See [`Members::all_of`].
    pub fn of_all(mut self, ranks: Option<usize>) -> Self {
        self.all_of = ranks;
        self
    }

    /// `members` are each a rank and its number for the group, in the group's order. This rank is among them.
    pub fn form(self, name: String, members: impl IntoIterator<Item = (NodeId, u32)>) -> Result<Arc<Group>> {
        let (Self { groups, .. }, (nodes, ids)): (_, (Vec<_>, Vec<_>)) = (&self, members.into_iter().unzip());
        let services = &groups.services;
        let members = Members::new(name, services.id(), nodes.into(), ids, &services.peers).of_all(self.all_of);
        let group = Group::new(services.clone(), Arc::downgrade(groups), members, groups.turns.clone());
        // The table stays locked, so that no later frame or loss overtakes the events that were parked.
        let mut table = groups.table.lock();
        services.check_running()?;
        if let Some(Entry::Forming(parked)) = table.entries.insert(self.id, Entry::Formed(group.clone())) {
            parked.into_iter().for_each(|(peer, event)| group.handle(&peer, event));
        }
        for peer in services.peers.links() {
            if let Some(how) = peer.lost.get() {
                group.lose(peer.id, how);
            }
        }
        if table.left {
            group.leave();
        }
        Ok(group)
    }
}

impl Drop for Forming {
    fn drop(&mut self) {
        let groups = &self.groups;
        let unformed = matches!(groups.table.lock().entries.get(&self.id), Some(Entry::Forming(_)));
        if unformed {
            groups.remove(self.id, None);
        }
    }
}

struct CollectiveActor(Arc<Groups>);

impl Actor for CollectiveActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(TICK, |Self(groups), _| {
            groups.services.devices.tick();
            groups.all().iter().for_each(|group| group.drive(|engine| engine.tick(group.explained.load(Relaxed))));
        });
    }
}

impl Handler<News> for CollectiveActor {
    type Result = ();

    fn handle(&mut self, News(link, event): News, _: &mut Context<Self>) {
        match event {
            PeerEvent::Opened => self.0.all().iter().for_each(|group| group.drive(|_| ())),
            PeerEvent::Lost(how) => self.0.all().iter().for_each(|group| group.lose(link.id, &how)),
            PeerEvent::Ended | PeerEvent::Released => {}
        }
    }
}
