//! Runs the projected plans on symbolic values, in random orders, lending every chunk that may be lent.

use std::collections::{HashMap, VecDeque};

use super::*;
use crate::choreography::{Buffer, Chunk, Plan, Script, Source, input, output};

/// The (rank, chunk) contributions in a value, in the order in which they were folded.
type Value = Vec<(usize, usize)>;

/// Pieces on their way from one rank to another: the send's index, and the value if it is a snapshot.
type Link = VecDeque<(usize, Option<Value>)>;

struct Simulation {
    plans: Vec<Plan>,
    memory: HashMap<Chunk, Value>,
    links: HashMap<(usize, usize), Link>,
    /// Per rank, for each send made: whether its chunk is free again.
    released: Vec<Vec<bool>>,
    folded: Vec<usize>,
}

impl Simulation {
    fn try_send(&mut self, rank: usize) -> Option<()> {
        let index = self.released[rank].len();
        let send = self.plans[rank].sends.get(index).filter(|send| send.after_folds <= self.folded[rank])?;
        // One piece per link is the least that credit ever allows.
        let link = Some(self.links.entry((rank, send.to)).or_default()).filter(|link| link.is_empty())?;
        link.push_back((index, send.snapshot.then(|| self.memory[&Chunk { rank, slot: send.from }].clone())));
        self.released[rank].push(send.snapshot);
        Some(())
    }

    fn try_fold(&mut self, rank: usize) -> Option<()> {
        let fold = self.plans[rank].folds.get(self.folded[rank])?;
        let free = fold.after_sends.iter().all(|send| self.released[rank].get(*send) == Some(&true));
        let arrived = fold.sources.iter().all(|source| match source {
            Source::Peer { rank: from, .. } => self.links.get(&(*from, rank)).is_some_and(|link| !link.is_empty()),
            Source::Local(_) => true,
        });
        (free && arrived).then_some(())?;
        let mut value = Value::new();
        for source in &fold.sources {
            value.extend(match *source {
                Source::Local(slot) => self.memory[&Chunk { rank, slot }].clone(),
                Source::Peer { rank: from, buffer } => {
                    let (index, snapshot) = self.links.get_mut(&(from, rank))?.pop_front()?;
                    let slot = self.plans[from].sends[index].from;
                    assert_eq!(slot.buffer, buffer);
                    self.released[from][index] = true;
                    snapshot.unwrap_or_else(|| self.memory[&Chunk { rank: from, slot }].clone())
                }
            });
        }
        self.memory.insert(Chunk { rank, slot: fold.into }, value);
        self.folded[rank] += 1;
        Some(())
    }
}

/// Each rank's output chunks.
fn run(algorithm: Algorithm, ranks: usize) -> Vec<Vec<Value>> {
    let plans: Vec<_> = (0..ranks).map(|rank| Plan::project(&*algorithm.choreography(), ranks, rank)).collect();
    let chunks = plans[0].chunks;
    let mut memory = HashMap::new();
    for rank in 0..ranks {
        memory.insert(input(rank, 0), vec![(rank, usize::MAX)]);
        memory.extend((0..chunks).map(|chunk| (output(rank, chunk), vec![(rank, chunk)])));
    }
    let mut left: usize = plans.iter().map(|plan| plan.sends.len() + plan.folds.len()).sum();
    let (released, folded) = (vec![Vec::new(); ranks], vec![0; ranks]);
    let mut simulation = Simulation { plans, memory, links: HashMap::new(), released, folded };
    let mut random = fastrand::Rng::with_seed(ranks as u64);
    while left > 0 {
        let first = random.usize(..2 * ranks);
        let mut moves = (0..2 * ranks).map(|turn| (first + turn) % (2 * ranks));
        let moved = moves.find_map(|m| if m < ranks { simulation.try_send(m) } else { simulation.try_fold(m - ranks) });
        assert!(moved.is_some(), "{algorithm:?} deadlocks on {ranks} ranks");
        left -= 1;
    }
    assert!(simulation.links.values().all(VecDeque::is_empty));
    (0..ranks).map(|rank| (0..chunks).map(|chunk| simulation.memory[&output(rank, chunk)].clone()).collect()).collect()
}

fn sizes() -> impl Iterator<Item = usize> {
    (1..=33).chain([64])
}

const ALLREDUCES: [Algorithm; 4] =
    [Algorithm::RecursiveDoubling, Algorithm::RingAllReduce, Algorithm::AllPairsAllReduce, Algorithm::Star];

#[test]
fn allreduces_fold_each_contribution_once_and_alike_on_all_ranks() {
    for (algorithm, ranks) in ALLREDUCES.into_iter().flat_map(|algorithm| sizes().map(move |n| (algorithm, n))) {
        let outputs = run(algorithm, ranks);
        assert!(outputs.iter().all(|output| *output == outputs[0]), "{algorithm:?} on {ranks}");
        for (chunk, mut value) in outputs[0].iter().cloned().enumerate() {
            value.sort();
            assert!(value.into_iter().eq((0..ranks).map(|rank| (rank, chunk))), "{algorithm:?} on {ranks}");
        }
    }
}

#[test]
fn allreduces_round_only_once() {
    for (algorithm, ranks) in ALLREDUCES.into_iter().flat_map(|algorithm| sizes().map(move |n| (algorithm, n))) {
        let mut rounded = Vec::new();
        for round in Script::record(&*algorithm.choreography(), ranks, None) {
            let mut reductions = round.iter().filter(|step| step.reduces);
            assert!(reductions.clone().flat_map(|step| &step.sources).all(|source| !rounded.contains(source)));
            rounded.extend(reductions.by_ref().map(|step| step.into).filter(|into| into.slot.buffer == Buffer::Output));
        }
    }
}

#[test]
fn a_barrier_hears_from_everyone() {
    for ranks in sizes() {
        for output in run(Algorithm::Dissemination, ranks) {
            assert!((0..ranks).all(|rank| output[0].contains(&(rank, 0))));
        }
    }
}

#[test]
fn broadcasts_spread_the_root() {
    for (ranks, root) in sizes().flat_map(|n| [0, n / 2, n - 1].map(|root| (n, root))) {
        for algorithm in [Algorithm::Binomial { root }, Algorithm::Chain { root }] {
            assert_eq!(run(algorithm, ranks), vec![vec![vec![(root, 0)]]; ranks], "{algorithm:?}");
        }
    }
}

#[test]
fn allgathers_put_each_input_in_its_place() {
    for ranks in sizes() {
        let gathered: Vec<_> = (0..ranks).map(|rank| vec![(rank, usize::MAX)]).collect();
        for algorithm in [Algorithm::Bruck, Algorithm::RingAllGather, Algorithm::AllPairsAllGather] {
            assert_eq!(run(algorithm, ranks), vec![gathered.clone(); ranks], "{algorithm:?}");
        }
    }
}

#[test]
fn planning_builds_only_the_steps_next_to_one_rank() {
    let rounds = Script::record(&*Algorithm::RingAllReduce.choreography(), 1024, Some(77));
    assert_eq!(rounds.iter().map(Vec::len).sum::<usize>(), 2 * 2 * 1023);
}

#[test]
fn a_result_may_be_written_back_only_where_both_sides_agree() {
    // In recursive doubling the fifth rank would allow it, but no one fold both reads its chunk and makes its result.
    let cases =
        [(Algorithm::Star, (4, 4)), (Algorithm::AllPairsAllReduce, (20, 20)), (Algorithm::RecursiveDoubling, (0, 1))];
    for (algorithm, expected) in cases {
        let plans: Vec<_> = (0..5).map(|rank| Plan::project(&*algorithm.choreography(), 5, rank)).collect();
        let returns = plans.iter().flat_map(|plan| &plan.folds).map(|fold| fold.returns.len()).sum::<usize>();
        let writable = plans.iter().flat_map(|plan| &plan.sends).filter(|send| send.writable).count();
        assert_eq!((returns, writable), expected, "{algorithm:?}");
    }
}
