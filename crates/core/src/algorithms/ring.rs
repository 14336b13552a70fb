//! Ring allreduce and allgather. Each takes n − 1 rounds per lap, moving 1/n of the buffer in each;
//! the allreduce makes two laps.

use crate::choreography::{Choreography, Script, input, output, scratch};

pub struct RingAllReduce;

impl Choreography for RingAllReduce {
    fn chunks(&self, ranks: usize) -> usize {
        ranks
    }

    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        for hop in 1..n {
            script.round(
                |rank| [(rank + 1) % n],
                |steps, rank| {
                    let (left, chunk) = ((rank + n - 1) % n, (rank + n - 1 - hop) % n);
                    let so_far = if hop == 1 { output(left, chunk) } else { scratch(left, (hop - 1) % 2) };
                    let into = if hop == n - 1 { output(rank, chunk) } else { scratch(rank, hop % 2) };
                    steps.reduce([so_far, output(rank, chunk)], into);
                },
            );
        }
        (1..n).for_each(|hop| pass_on(script, hop));
    }
}

pub struct RingAllGather;

impl Choreography for RingAllGather {
    fn chunks(&self, ranks: usize) -> usize {
        ranks
    }

    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        script.round(
            |rank| [(rank + 1) % n],
            |steps, rank| {
                let left = (rank + n - 1) % n;
                steps.copy(input(rank, 0), output(rank, rank));
                if left != rank {
                    steps.copy(input(left, 0), output(rank, left));
                }
            },
        );
        (2..n).for_each(|hop| pass_on(script, hop));
    }
}

/// Each rank takes from its left the chunk that set out `hop` ranks away.
fn pass_on(script: &mut Script, hop: usize) {
    let n = script.ranks();
    script.round(
        |rank| [(rank + 1) % n],
        |steps, rank| {
            let chunk = (rank + n - hop) % n;
            steps.copy(output((rank + n - 1) % n, chunk), output(rank, chunk));
        },
    );
}
