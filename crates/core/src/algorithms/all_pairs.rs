//! All-pairs allreduce and allgather. In the allreduce, rank r folds chunk r of every rank in one pass
//! and the others copy it: 2 rounds, in which a rank reads 2(n − 1)/n of the buffer over n − 1 links.

use crate::choreography::{Choreography, Script, input, output};

pub struct AllPairsAllReduce;

impl Choreography for AllPairsAllReduce {
    fn chunks(&self, ranks: usize) -> usize {
        ranks
    }

    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        script.round(|_| 0..n, |steps, rank| steps.reduce((0..n).map(|from| output(from, rank)), output(rank, rank)));
        script.round(
            |_| 0..n,
            |steps, rank| {
                for owner in (1..n).map(|offset| (rank + offset) % n) {
                    steps.copy(output(owner, owner), output(rank, owner));
                }
            },
        );
    }
}

pub struct AllPairsAllGather;

impl Choreography for AllPairsAllGather {
    fn chunks(&self, ranks: usize) -> usize {
        ranks
    }

    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        script.round(
            |_| 0..n,
            |steps, rank| {
                for owner in (0..n).map(|offset| (rank + offset) % n) {
                    steps.copy(input(owner, 0), output(rank, owner));
                }
            },
        );
    }
}
