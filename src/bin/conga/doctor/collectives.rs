//! Every algorithm, type and operation against a serial answer.

use conga::choreography::{Choreography, builtins};
use conga::prelude::*;
use conga::{Algorithm, Collective, DataType, ReduceOp};

use super::watchdog::{STEP_TIME, Watchdog};
use crate::case::{BufferKind, Case, CaseResult, Fallible, Repetition};

/// Element counts: none, fewer than there are ranks, and two that get different algorithms.
const COUNTS: [usize; 4] = [0, 2, 1001, 70_003];
/// Element counts that need more slices than there are channels: one for host memory, and one for staging from a GPU.
const LONG: [usize; 2] = [2_000_001, 15_000_001];

/// Each case, and the algorithm that is to run it if not the one that is chosen.
fn cases(ranks: usize, long: usize) -> Vec<(Case, Option<Algorithm>)> {
    let case = |collective, data_type, op, count| Case { collective, data_type, op, root: ranks - 1, count };
    let pairs = Case::TYPES
        .iter()
        .flat_map(|&each| ReduceOp::ALL.iter().filter(move |op| op.supports(each)).map(move |&op| (each, op)));
    let pairs: Vec<_> = pairs.collect();
    let mut cases = Vec::new();
    for &(data_type, op) in &pairs {
        cases.extend(COUNTS[2..].iter().map(|count| (case(Collective::AllReduce, data_type, op, *count), None)));
    }
    for collective in [Collective::AllReduce, Collective::Broadcast, Collective::AllGather] {
        cases
            .extend(COUNTS.into_iter().chain([long]).map(|count| (case(collective, DataType::Bf16, Sum, count), None)));
    }
    let mut random = fastrand::Rng::with_seed(ranks as u64);
    for (builtin, count) in builtins().flat_map(|builtin| COUNTS[1..].iter().map(move |count| (builtin, *count))) {
        let (data_type, op) = pairs[random.usize(..pairs.len())];
        cases.push((case(builtin.collective(), data_type, op, count), Some(Algorithm::named(builtin.name()))));
    }
    cases
}

pub async fn check(rank: &Rank, kinds: [BufferKind; 2], watchdog: &Watchdog) -> Fallible<()> {
    let cases = cases(rank.size(), LONG[usize::from(matches!(kinds[0], BufferKind::Device))]);
    for buffers in kinds {
        for (case, algorithm) in &cases {
            let group = algorithm
                .as_ref()
                .map_or_else(|| rank.world().clone(), |algorithm| rank.world().with_algorithm(algorithm));
            let what = format!("{case} by {algorithm:?} on {buffers:?} buffers");
            // The longest moves megabytes for each rank.
            watchdog.step(&what, STEP_TIME * (4 + rank.size() as u32 / 8));
            let CaseResult { wrong, .. } =
                case.run(rank, &group, buffers, Repetition::Twice).await.map_err(|error| format!("{what}: {error}"))?;
            if wrong > 0 {
                return Err(format!("{what} gave {wrong} wrong elements").into());
            }
        }
        if rank.id() == 0 {
            say!("  {} cases on {buffers:?} buffers are exact", cases.len());
        }
    }
    Ok(())
}
