//! Every collective, type and operation against a serial answer.

use conga::prelude::*;
use conga::{Collective, DataType, ReduceOp};

use crate::verify::{Buffers, Calls, Case, Fallible, Report};

/// Empty, fewer than the ranks, one algorithm's range, and another's.
const COUNTS: [usize; 4] = [0, 2, 1001, 70_003];
/// More slices than channels, even when staging.
const LONG: usize = 15_000_001;

pub async fn check(rank: Rank, kinds: [Buffers; 2]) -> Fallible<()> {
    let case = |collective, data_type, op, count| Case { collective, data_type, op, root: rank.size() - 1, count };
    let mut cases = Vec::new();
    for &data_type in DataType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|op| op.supports(data_type)) {
            cases.extend(COUNTS[2..].iter().map(|count| case(Collective::AllReduce, data_type, op, *count)));
        }
    }
    for collective in [Collective::AllReduce, Collective::Broadcast, Collective::AllGather] {
        cases.extend(COUNTS.into_iter().chain([LONG]).map(|count| case(collective, DataType::Bf16, Sum, count)));
    }
    for buffers in kinds {
        for case in &cases {
            let Report { wrong, .. } =
                case.run(&rank, buffers, Calls::Twice).await.map_err(|error| format!("{case}: {error}"))?;
            if wrong > 0 {
                return Err(format!("{case} on {buffers:?} buffers gave {wrong} wrong elements").into());
            }
        }
        if rank.id() == 0 {
            println!("  {} cases on {buffers:?} buffers are exact", cases.len());
        }
    }
    Ok(())
}
