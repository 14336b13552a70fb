//! A job of real [`Roster`]s that exchange really encoded messages, in rounds: what is sent in one arrives in the next.
//!
//! There are no actors, sockets or handshakes. The code that forms a job needs those, so its exchange is restated here,
//! around the real directory and referrals.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::Ipv4Addr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::{Duration, Instant};

use conga_core::agreement::{Agreements, Decision, Outcome, Vote};
use conga_core::membership::{Effect, Roster, TICKS, forming};
use conga_core::wire::{Directory, Loss, Member, Membership as Wire, Profile, decode, encode};
use conga_core::{Departure, NodeId};

use super::meter::Meter;

const RANKS_ON_A_HOST: usize = 8;
const SILENCE: Duration = Duration::from_secs(5);
const ROOT: usize = 0;
/// Each message follows its length.
const PREFIX_BYTES: usize = 4;

/// An amount in the whole job, and at the rank that has most of it.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub all: usize,
    pub most: usize,
}

impl FromIterator<usize> for Amount {
    fn from_iter<I: IntoIterator<Item = usize>>(ranks: I) -> Self {
        ranks.into_iter().fold(Self::default(), |sum, own| Self { all: sum.all + own, most: sum.most.max(own) })
    }
}

/// What one phase took. A rank's messages and bytes are those that it sent and those that it received.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub rounds: usize,
    pub messages: Amount,
    pub bytes: Amount,
    /// How far the heap rose above what it was before.
    pub memory: Amount,
    /// What the busiest rank computed for. It varies from run to run.
    pub time: Duration,
}

struct Packet {
    from: usize,
    to: usize,
    /// The sender is charged for them until they arrive.
    bytes: Rc<Vec<u8>>,
}

#[derive(Default)]
struct Rank {
    roster: Option<Roster>,
    /// What arrived before the directory did.
    early: Vec<(usize, Wire)>,
    /// The encoded directory, while it is on its way from this rank.
    welcome: Weak<Vec<u8>>,
    attended: BTreeSet<usize>,
    decision: Option<Decision>,
    is_done: bool,
    is_gone: bool,
    meter: Meter,
    messages: usize,
    bytes: usize,
}

pub struct Job {
    seed: u64,
    ranks: Vec<Rank>,
    profiles: Vec<(usize, Box<Profile>)>,
    /// Every rank is charged for a copy of its own, but the rosters share this one, so that the job fits in memory.
    members: Vec<Arc<Member>>,
    travelling: Vec<Packet>,
    now: Instant,
    /// The survivors of the last agreement, who make the next.
    group: Arc<[NodeId]>,
    agreements: u64,
    cost: Cost,
}

fn profile(rank: usize, size: usize) -> Profile {
    let host = rank / RANKS_ON_A_HOST;
    let addresses = [10, 172].map(|net| Ipv4Addr::from(net << 24 | host as u32).into()).into();
    let member = Member { addresses, machine: host as u64, exit_watch: rank as u128, ..Member::default() };
    Profile { job: String::new(), size: size as u32, member, cpus: (0..64).collect(), quota: None }
}

fn node(rank: usize) -> NodeId {
    NodeId(rank as u32)
}

impl Job {
    pub fn new(seed: u64, size: usize) -> Self {
        let (profiles, members, travelling, cost) = Default::default();
        let ranks = (0..size).map(|_| Rank::default()).collect();
        let group = (0..size).map(node).collect();
        Self { seed, ranks, profiles, members, travelling, now: Instant::now(), group, agreements: 0, cost }
    }

    pub fn measure(&mut self, phase: impl FnOnce(&mut Self)) -> Cost {
        self.cost = Cost::default();
        for rank in &mut self.ranks {
            (rank.messages, rank.bytes) = (0, 0);
            rank.meter.restart();
        }
        phase(self);
        let most = |of: fn(&Rank) -> usize| self.ranks.iter().map(of).max().unwrap();
        Cost {
            messages: Amount { most: most(|rank| rank.messages), ..self.cost.messages },
            bytes: Amount { most: most(|rank| rank.bytes), ..self.cost.bytes },
            memory: self.ranks.iter().map(|rank| rank.meter.rise()).collect(),
            time: self.ranks.iter().map(|rank| rank.meter.time).max().unwrap(),
            ..self.cost
        }
    }

    pub fn form(&mut self) {
        let size = self.ranks.len();
        self.ranks[ROOT].meter.run(|| self.profiles.push((ROOT, profile(ROOT, size).into())));
        (1..size).for_each(|rank| self.send(rank, ROOT, &Wire::Join(profile(rank, size).into())));
        self.settle(false);
        assert!(self.ranks.iter().all(|rank| rank.roster.is_some()));
    }

    /// For as long as a rank may be silent.
    pub fn idle(&mut self) {
        (0..TICKS).for_each(|_| self.tick());
    }

    /// The neighbours that watch it see it end.
    pub fn kill(&mut self, victim: usize) {
        self.ranks[victim].is_gone = true;
        for rank in self.living() {
            if self.ranks[rank].attended.contains(&victim) {
                let loss = Loss { id: node(victim), how: Departure::Died, proof: Some(Vec::new()) };
                self.drive(rank, |roster, now| roster.lose(loss, now));
            }
        }
    }

    /// The first `count` living ranks fall silent, as when their hosts fail.
    pub fn silence(&mut self, count: usize) {
        self.living().into_iter().take(count).for_each(|rank| self.ranks[rank].is_gone = true);
    }

    /// `number` gives each rank's own for the group of the survivors.
    pub fn agree(&mut self, number: impl Fn(usize) -> u32) {
        self.agreements += 1;
        let (topic, members, living) = ((0, self.agreements), self.group.clone(), self.living());
        for &rank in &living {
            self.ranks[rank].decision = None;
            let vote = Vote { flags: 1, group: number(rank) };
            self.drive(rank, |roster, _| roster.agree(|agreements| agreements.enter(topic, members.clone(), vote)));
        }
        self.settle(living.len() < members.len());
        let deadline = self.now + 3 * SILENCE;
        while living.iter().any(|rank| self.ranks[*rank].decision.is_none()) {
            assert!(self.now < deadline, "the agreement did not end");
            self.tick();
        }
        let decision = self.ranks[living[0]].decision.as_ref().unwrap();
        assert!(living.iter().all(|rank| self.ranks[*rank].decision.as_ref() == Some(decision)));
        assert!(decision.survivors(&members).eq(living.iter().map(|rank| (node(*rank), number(*rank)))));
        self.group = living.into_iter().map(node).collect();
    }

    pub fn end(&mut self) {
        let living = self.living();
        living.iter().for_each(|rank| self.drained(*rank, 0));
        self.settle(false);
        assert!(self.ranks[living[0]].is_done);
        // This stands for the close of each of the coordinator's connections.
        let goodbye = Wire::Lost(Loss::unproven(node(living[0]), Departure::Left));
        living[1..].iter().for_each(|rank| self.send(living[0], *rank, &goodbye));
        self.settle(false);
        assert!(living.iter().all(|rank| self.ranks[*rank].is_done));
    }

    /// Every rank has sent messages, so the first wave is not quiet.
    fn drained(&mut self, rank: usize, wave: u64) {
        self.drive(rank, |roster, now| roster.drained(wave, wave > 0, now));
    }

    fn living(&self) -> Vec<usize> {
        (0..self.ranks.len()).filter(|rank| !self.ranks[*rank].is_gone).collect()
    }

    fn tick(&mut self) {
        self.now += SILENCE / TICKS;
        self.living().into_iter().for_each(|rank| self.drive(rank, Roster::tick));
        self.settle(true);
    }

    /// If rounds `are_slow`, each is long enough for the ranks in an agreement to poll those that they wait for.
    fn settle(&mut self, are_slow: bool) {
        while !self.travelling.is_empty() {
            self.cost.rounds += 1;
            let mut arriving = std::mem::take(&mut self.travelling);
            // The sort is stable, so messages between two ranks keep their order.
            arriving.sort_by_cached_key(|Packet { from, to, .. }| {
                let mut hasher = DefaultHasher::new();
                (self.seed, self.cost.rounds, from, to).hash(&mut hasher);
                (*to, hasher.finish())
            });
            arriving.into_iter().for_each(|packet| self.deliver(packet));
            if are_slow {
                self.living().into_iter().for_each(|rank| self.drive(rank, |roster, _| roster.agree(Agreements::tick)));
            }
        }
    }

    fn send(&mut self, from: usize, to: usize, message: &Wire) {
        let bytes = self.ranks[from].meter.run(|| Rc::new(encode(message)));
        self.post(Packet { from, to, bytes });
    }

    fn post(&mut self, packet: Packet) {
        let bytes = PREFIX_BYTES + packet.bytes.len();
        self.cost.messages.all += 1;
        self.cost.bytes.all += bytes;
        for end in [packet.from, packet.to] {
            if !self.ranks[end].is_gone {
                self.ranks[end].messages += 1;
                self.ranks[end].bytes += bytes;
            }
        }
        self.travelling.push(packet);
    }

    fn deliver(&mut self, Packet { from, to, bytes }: Packet) {
        if !self.ranks[to].is_gone {
            let message = self.ranks[to].meter.run(|| decode(&bytes).unwrap());
            self.hear(from, to, message);
        }
        self.ranks[from].meter.run(|| drop(bytes));
    }

    fn hear(&mut self, from: usize, to: usize, message: Wire) {
        match message {
            Wire::Join(profile) => {
                self.ranks[ROOT].meter.run(|| self.profiles.push((from, profile)));
                if self.profiles.len() == self.ranks.len() {
                    self.send_directory();
                }
            }
            Wire::Welcome(directory, _) => self.start(to, directory),
            Wire::Refer { source, job, .. } => self.send(to, source.index(), &Wire::Fetch(job)),
            message if self.ranks[to].roster.is_none() => self.ranks[to].early.push((from, message)),
            Wire::Fetch(_) => self.welcome(to, from),
            message => self.drive(to, |roster, now| drop(roster.hear(node(from), message, now))),
        }
    }

    fn send_directory(&mut self) {
        let directory = self.ranks[ROOT].meter.run(|| {
            self.profiles.sort_by_key(|(rank, _)| *rank);
            let profiles = std::mem::take(&mut self.profiles).into_iter().map(|(_, profile)| *profile);
            forming::directory(profiles.collect(), false)
        });
        self.members = directory.members.iter().cloned().map(Arc::new).collect();
        for rank in 1..self.ranks.len() {
            match forming::referral(&directory, node(rank)) {
                Some(referral) => self.send(ROOT, rank, &referral),
                None => self.welcome(ROOT, rank),
            }
        }
        self.start(ROOT, directory);
        self.drive(ROOT, |roster, _| roster.announce(&Wire::Costs(Box::default())));
    }

    fn welcome(&mut self, from: usize, to: usize) {
        let Rank { meter, welcome, .. } = &mut self.ranks[from];
        let bytes = meter.run(|| {
            let bytes = welcome.upgrade().unwrap_or_else(|| Rc::new(forming::welcome(&self.members, false)));
            *welcome = Rc::downgrade(&bytes);
            bytes
        });
        self.post(Packet { from, to, bytes });
    }

    /// The rank stays charged for `directory`, which is dropped outside its turn.
    fn start(&mut self, rank: usize, directory: Directory) {
        let (Rank { meter, roster, early, .. }, size) = (&mut self.ranks[rank], directory.members.len());
        *roster = Some(meter.run(|| Roster::new(node(rank), (self.members.clone(), size), Vec::new(), Some(SILENCE))));
        let early = std::mem::take(early);
        self.drive(rank, |_, _| ());
        early.into_iter().for_each(|(from, message)| self.hear(from, rank, message));
    }

    /// Changes a rank's roster, and does what it then asks for.
    fn drive(&mut self, rank: usize, change: impl FnOnce(&mut Roster, Instant)) {
        let Rank { meter, roster: Some(roster), is_gone: false, .. } = &mut self.ranks[rank] else { return };
        let effects = meter.run(|| {
            change(roster, self.now);
            std::mem::take(&mut roster.effects)
        });
        for effect in &effects {
            match effect {
                Effect::Send(to, message) => self.send(rank, to.index(), message),
                Effect::WatchExit(id) => _ = self.ranks[rank].attended.insert(id.index()),
                Effect::Agreed(_, Outcome::Decided(decision)) => self.ranks[rank].decision = Some(decision.clone()),
                Effect::Agreed(_, outcome) => panic!("rank {rank} got {outcome:?}"),
                Effect::Drain(wave) => self.drained(rank, *wave),
                Effect::Done => self.ranks[rank].is_done = true,
                _ => {}
            }
        }
        self.ranks[rank].meter.run(|| drop(effects));
    }
}
