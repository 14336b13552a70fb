//! Checks that steps of one rank that touch the same chunk are ordered, by their `tb` or by dependencies.

use rustc_hash::FxHashMap;

use super::parse::{LocalChunk, ParsedFile};
use super::{FileError, StepId};

/// Bounds the memory of a rank's vector clocks. Each block and each dependency has one, with a word for each block.
const MOST_WORDS: usize = 64 << 20;

#[derive(Default)]
struct History {
    writer: Option<StepId>,
    /// The latest step of each block that has read the chunk since it was written.
    readers: FxHashMap<usize, usize>,
}

/// `order` is one in which the steps can run.
pub(super) fn check(file: &ParsedFile, rank: usize, order: &[StepId]) -> Result<(), FileError> {
    let blocks = &file.gpus[rank].blocks;
    let dependencies = blocks.iter().flat_map(|block| &block.steps).filter_map(|step| step.after);
    if blocks.len() * (blocks.len() + dependencies.clone().count()) > MOST_WORDS {
        return Err((file.gpus[rank].at, "the rank has too many `tb`s and dependencies to check for races".into()));
    }
    // A clock says how many steps of each block are known to be done.
    let mut awaited: FxHashMap<StepId, Vec<u32>> = dependencies.map(|place| (place, Vec::new())).collect();
    let (mut clocks, mut cells) =
        (vec![vec![0u32; blocks.len()]; blocks.len()], FxHashMap::<LocalChunk, History>::default());
    for &place @ (block, number) in order {
        let (step, clock) = (&blocks[block].steps[number], &mut clocks[block]);
        if let Some(before) = step.after {
            clock.iter_mut().zip(&awaited[&before]).for_each(|(ours, theirs)| *ours = (*ours).max(*theirs));
        }
        clock[block] = number as u32 + 1;
        let touched = step.reads.iter().map(|cell| (*cell, false)).chain(step.writes.map(|cell| (cell, true)));
        for ((buffer, first), writes) in touched {
            for index in first..first + step.count {
                let history = cells.entry((buffer, index)).or_default();
                let readers = if writes { std::mem::take(&mut history.readers) } else { FxHashMap::default() };
                if let Some((other, its)) =
                    history.writer.into_iter().chain(readers).find(|(other, its)| clock[*other] as usize <= *its)
                {
                    let both = format!("`tb` {block}, step {number} and `tb` {other}, step {its}");
                    return Err((step.at, format!("on rank {rank}, {both} race for {buffer} chunk {index}")));
                }
                if writes { history.writer = Some(place) } else { _ = history.readers.insert(block, number) }
            }
        }
        awaited.entry(place).and_modify(|saved| saved.clone_from(clock));
    }
    Ok(())
}
