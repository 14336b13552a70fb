//! Star allreduce: rank 0 folds every buffer in one pass and the others copy the result. 2 rounds, in
//! which each rank acts once: the fewest turns for ranks that share a CPU or a GPU.

use crate::choreography::{Choreography, Script, output};

pub struct Star;

impl Choreography for Star {
    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        script.round(
            |_| [0],
            |steps, rank| {
                if rank == 0 {
                    steps.reduce((0..n).map(|from| output(from, 0)), output(0, 0));
                }
            },
        );
        script.round(
            |rank| if rank == 0 { 1..n } else { 0..0 },
            |steps, rank| {
                if rank != 0 {
                    steps.copy(output(0, 0), output(rank, 0));
                }
            },
        );
    }
}
