//! Runs one round as the engine would with the least credit: each rank's sends in order, its steps in order, and
//! one chunk on a link at a time. A round waits only for earlier ones, so each can be checked alone.

use rustc_hash::{FxHashMap, FxHashSet};

use super::StepError;
use crate::choreography::Chunk;
use crate::choreography::script::{Step, transfers};

pub(super) fn check(round: &[Step], ranks: usize, written: &FxHashSet<Chunk>) -> Result<(), StepError> {
    let sent =
        |step: &Step| step.sources.iter().any(|source| source.rank() != step.into.rank() && written.contains(source));
    // A deadlock needs a chunk that is both sent and overwritten in this round. Without one, the earliest step that is
    // left can always go on.
    if !round.iter().any(sent) {
        return Ok(());
    }
    // Each rank's queues, with the next at the back.
    let (mut sends, mut steps) = (FxHashMap::<_, Vec<_>>::default(), FxHashMap::<_, Vec<_>>::default());
    let mut unsent = FxHashMap::<Chunk, usize>::default();
    for (index, from) in transfers(round, ranks).into_iter().rev() {
        sends.entry(from.rank()).or_default().push((round[index].into.rank(), from));
        *unsent.entry(from).or_default() += 1;
    }
    (0..round.len()).rev().for_each(|index| steps.entry(round[index].into.rank()).or_default().push(index));
    let mut occupied = FxHashSet::default();
    let mut runnable: Vec<_> = sends.keys().chain(steps.keys()).copied().collect();
    while let Some(rank) = runnable.pop() {
        while let Some((to, from)) = sends.entry(rank).or_default().pop_if(|(to, _)| occupied.insert((rank, *to))) {
            unsent.entry(from).and_modify(|count| *count -= 1);
            runnable.push(to);
        }
        let senders =
            |index: usize| round[index].sources.iter().map(|source| source.rank()).filter(|from| *from != rank);
        let free = |index: usize| unsent.get(&round[index].into).is_none_or(|count| *count == 0);
        while let Some(index) = steps
            .entry(rank)
            .or_default()
            .pop_if(|index| free(*index) && senders(*index).all(|from| occupied.contains(&(from, rank))))
        {
            for from in senders(index) {
                occupied.remove(&(from, rank));
                runnable.push(from);
            }
        }
    }
    let stuck = steps.values().filter_map(|left| left.last().copied());
    match stuck.min_by_key(|index| (unsent.get(&round[*index].into).is_none_or(|count| *count == 0), *index)) {
        None => Ok(()),
        Some(index) => {
            let problem = "cannot be overwritten until it is sent, and its send waits for this step: a deadlock";
            Err((index, round[index].into, problem.into()))
        }
    }
}
