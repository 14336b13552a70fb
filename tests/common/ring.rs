//! A user's own choreography.

use conga::Collective;
use conga::choreography::{Choreography, Script, Shape, output};

/// A ring that keeps its partial results in the output. With a `slip`, its last round takes the wrong chunk.
pub struct Ring {
    pub slip: bool,
}

impl Choreography for Ring {
    fn name(&self) -> &str {
        "my ring"
    }

    fn collective(&self) -> Collective {
        Collective::AllReduce
    }

    fn chunks(&self, shape: &Shape) -> usize {
        shape.ranks()
    }

    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        for hop in 0..2 * (n - 1) {
            script.round(|steps, rank| {
                let (left, chunk) =
                    ((rank + n - 1) % n, (rank + 2 * n - 1 - hop + usize::from(self.slip && hop == 2 * n - 3)) % n);
                match hop < n - 1 {
                    true => steps.reduce([output(left, chunk), output(rank, chunk)], output(rank, chunk)),
                    false => steps.copy(output(left, chunk), output(rank, chunk)),
                }
            });
        }
    }
}
