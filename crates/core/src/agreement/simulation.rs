//! Runs the real state machine under seeded schedules: late entries, crashes, departures and partitions.

use fastrand::Rng;

use super::*;

const TOPIC: Topic = (7, 1);

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Late,
    Entered,
    Left,
    Crashed,
}

struct Rank {
    agreements: Agreements,
    state: State,
    outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Enter(usize),
    Leave(usize),
    Crash(usize),
    Partition,
    Deliver(usize, usize),
    /// The first rank notices that the second is gone.
    Notice(usize, usize),
    Tick(usize),
}

struct Job {
    ranks: Vec<Rank>,
    members: Arc<[NodeId]>,
    /// A rank learns of a loss only over a link that one of the two has used.
    links: BTreeMap<(usize, usize), VecDeque<AgreementMessage>>,
    sides: Vec<bool>,
    is_split: bool,
    /// Ranks that crash as soon as they have decided, before anyone hears of it.
    doomed: Vec<usize>,
    events: Vec<Event>,
    random: Rng,
    messages: usize,
}

fn vote(rank: usize) -> Vote {
    Vote { flags: !(1 << (rank % 64)), group: 100 + rank as u32 }
}

impl Job {
    fn new(seed: u64, size: usize) -> Self {
        let members: Arc<[_]> = (0..size as u32).map(NodeId).collect();
        let rank = |id: &NodeId| Rank { agreements: Agreements::new(*id), state: State::Late, outcome: None };
        let (ranks, mut random) = (members.iter().map(rank).collect(), Rng::with_seed(seed));
        let (sides, events) = ((0..size).map(|_| random.bool()).collect(), (0..size).map(Event::Enter).collect());
        Self {
            ranks,
            members,
            links: BTreeMap::new(),
            sides,
            is_split: false,
            doomed: Vec::new(),
            events,
            random,
            messages: 0,
        }
    }

    fn is_cut(&self, from: usize, to: usize) -> bool {
        self.is_split && self.sides[from] != self.sides[to]
    }

    fn notice_if_broken(&mut self, rank: usize, other: usize) {
        if self.is_cut(rank, other) || self.ranks[other].state == State::Crashed {
            self.events.push(Event::Notice(rank, other));
        }
    }

    fn apply(&mut self, event: Event) {
        match event {
            Event::Crash(rank) => self.ranks[rank].state = State::Crashed,
            Event::Partition => self.is_split = true,
            Event::Deliver(from, to) => {
                let message = self.links.get_mut(&(from, to)).unwrap().pop_front().unwrap();
                if !self.is_cut(from, to) {
                    self.act(to, |rank| rank.agreements.hear(NodeId(from as u32), TOPIC, message));
                }
            }
            Event::Notice(rank, other) => {
                // A death may be seen across a partition, by a neighbour.
                let Rank { state, agreements, .. } = &self.ranks[other];
                let is_dead = *state == State::Crashed && !agreements.outvoted().contains(&NodeId(rank as u32));
                self.act(rank, |rank| rank.agreements.lose(NodeId(other as u32), is_dead));
            }
            Event::Tick(rank) => self.act(rank, |rank| rank.agreements.tick()),
            Event::Enter(id) if self.ranks[id].state == State::Late => {
                let members = self.members.clone();
                self.ranks[id].state = State::Entered;
                self.act(id, |rank| rank.agreements.enter(TOPIC, members, vote(id)));
            }
            Event::Leave(id) if self.ranks[id].state == State::Late => {
                self.ranks[id].state = State::Left;
                self.act(id, |rank| rank.agreements.leave());
            }
            Event::Enter(_) | Event::Leave(_) => {}
        }
        if matches!(event, Event::Crash(_) | Event::Partition) {
            for (rank, other) in self.links.keys().copied().collect::<Vec<_>>() {
                self.notice_if_broken(rank, other);
            }
        }
    }

    fn act(&mut self, id: usize, action: impl FnOnce(&mut Rank)) {
        let rank = &mut self.ranks[id];
        if rank.state == State::Crashed {
            return;
        }
        action(rank);
        for (_, outcome) in rank.agreements.ended.drain(..) {
            assert_eq!(rank.outcome.replace(outcome), None, "rank {id} ended twice");
        }
        for (to, _, message) in std::mem::take(&mut rank.agreements.outbox) {
            if !self.links.contains_key(&(id, to.index())) {
                for (rank, other) in [(id, to.index()), (to.index(), id)] {
                    self.links.insert((rank, other), VecDeque::new());
                    self.notice_if_broken(rank, other);
                }
            }
            self.links.get_mut(&(id, to.index())).unwrap().push_back(message);
            self.events.push(Event::Deliver(id, to.index()));
            self.messages += 1;
        }
        if self.doomed.contains(&id) && matches!(self.ranks[id].outcome, Some(Outcome::Decided(_))) {
            self.apply(Event::Crash(id));
        }
    }

    /// Each fault strikes after its number of steps. Ends when nothing moves, even after a tick.
    fn run(&mut self, faults: &[(usize, Event)]) {
        for step in 0.. {
            faults.iter().filter(|(due, _)| *due == step).for_each(|(_, fault)| self.apply(*fault));
            if self.events.is_empty() {
                (0..self.ranks.len()).for_each(|rank| self.apply(Event::Tick(rank)));
            }
            if self.events.is_empty() {
                return;
            }
            let next = match self.random.usize(..10) == 0 {
                true => Event::Tick(self.random.usize(0..self.ranks.len())),
                false => self.events.swap_remove(self.random.usize(0..self.events.len())),
            };
            self.apply(next);
        }
    }

    fn check(&self) -> Result<(), String> {
        let require = |holds: bool, problem: &str| holds.then_some(()).ok_or(problem.to_owned());
        let mut decisions = self.ranks.iter().filter_map(|rank| match &rank.outcome {
            Some(Outcome::Decided(decision)) => Some(decision),
            _ => None,
        });
        let decision = decisions.next();
        require(decisions.all(|other| Some(other) == decision), "two decisions differ")?;
        let survivors: Vec<_> = decision.iter().flat_map(|decision| decision.survivors(&self.members)).collect();
        let flags = survivors.iter().fold(u64::MAX, |flags, (id, _)| flags & vote(id.index()).flags);
        require(decision.is_none_or(|decision| decision.flags == flags), "the flags are not the survivors'")?;
        require(survivors.iter().all(|(id, group)| *group == vote(id.index()).group), "a group's number is wrong")?;
        // With both kinds of fault, no side need be the greater.
        let is_mixed =
            self.is_split && self.ranks.iter().any(|rank| matches!(rank.state, State::Crashed | State::Left));
        for (id, rank) in self.ranks.iter().enumerate().filter(|(_, rank)| rank.state == State::Entered) {
            require(rank.outcome.is_some(), "a rank never ended")?;
            let side = (0..self.ranks.len()).filter(|other| !self.is_cut(id, *other)).count();
            if !is_mixed && 2 * side + usize::from(!self.is_cut(id, 0)) > self.ranks.len() {
                require(matches!(rank.outcome, Some(Outcome::Decided(_))), "the greater side did not go on")?;
                require(survivors.iter().any(|(other, _)| other.index() == id), "a rank in reach was left out")?;
            }
        }
        Ok(())
    }
}

fn simulate(seed: u64) {
    let size = 1 + seed as usize % 9;
    let mut job = Job::new(seed, size);
    let random = &mut job.random;
    let (has_partition, has_crashes) = [(true, false), (false, true), (true, true)][random.usize(..3)];
    let mut faults = Vec::from_iter(has_partition.then(|| (random.usize(0..6 * size), Event::Partition)));
    for nth in 0..if has_crashes { random.usize(0..=size) } else { 0 } {
        // Low ranks lead, so they fail most.
        let (rank, step) = (if random.bool() { nth } else { random.usize(0..size) }, random.usize(0..8 * size));
        match random.usize(..5) {
            0 => faults.push((step, Event::Leave(rank))),
            1 => job.doomed.push(rank),
            _ => faults.push((step, Event::Crash(rank))),
        }
    }
    job.run(&faults);
    assert_eq!(job.check(), Ok(()), "seed {seed}: {size} ranks, {faults:?}, doomed {:?}", job.doomed);
}

#[test]
fn survivors_agree_whatever_fails() {
    (0..100_000).for_each(simulate);
}

#[test]
fn a_large_job_outlives_two_leaders_with_a_few_words_for_each_rank() {
    let mut job = Job::new(1, 1024);
    job.run(&[(1500, Event::Crash(0)), (4000, Event::Crash(1))]);
    assert_eq!(job.check(), Ok(()));
    assert!(job.messages < 20 * 1024, "{} words", job.messages);
}

#[test]
fn a_rank_that_is_cut_off_finds_a_thousand_silent_leaders_in_a_few_detection_times() {
    let (mut rank, mut detections) = (Agreements::new(NodeId(1000)), 0);
    rank.enter(TOPIC, (0..1024).map(NodeId).collect(), vote(0));
    while rank.ended.is_empty() {
        rank.tick();
        let polled =
            std::mem::take(&mut rank.outbox).into_iter().filter(|(.., message)| *message == AgreementMessage::Poll);
        polled.for_each(|(id, ..)| rank.lose(id, false));
        detections += 1;
        assert!(detections <= 8);
    }
    assert_eq!(rank.ended, [(TOPIC, Outcome::NoQuorum { reached: 1, of: 1024 })]);
}

#[test]
fn losses_that_others_found_do_not_make_a_rank_poll_more_leaders() {
    let mut rank = Agreements::new(NodeId(1000));
    (0..100).for_each(|id| rank.lose(NodeId(id), false));
    rank.enter(TOPIC, (0..1024).map(NodeId).collect(), vote(0));
    (0..10).for_each(|_| rank.tick());
    assert!(matches!(
        rank.outbox[..],
        [(NodeId(100), _, AgreementMessage::Vote(..)), (NodeId(100), _, AgreementMessage::Poll)]
    ));
}

#[test]
fn a_busy_group_does_not_push_out_the_outcome_of_another() {
    let mut rank = Agreements::new(NodeId(0));
    for topic in [TOPIC].into_iter().chain((1..2 * REMEMBERED as u64).map(|number| (8, number))) {
        rank.enter(topic, [NodeId(0)].into(), vote(0));
    }
    rank.hear(NodeId(1), TOPIC, AgreementMessage::Poll);
    assert!(matches!(rank.outbox[..], [(NodeId(1), TOPIC, AgreementMessage::Ended(_))]));
}
