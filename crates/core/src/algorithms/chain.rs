//! Chain broadcast: n − 1 rounds. Slices follow each other down it, so no rank sends the buffer twice.

use crate::choreography::{Choreography, Script, output};

pub struct Chain {
    pub root: usize,
}

impl Choreography for Chain {
    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        for hop in 1..n {
            script.round(
                |rank| [(rank + 1) % n],
                |steps, rank| {
                    if rank == (self.root + hop) % n {
                        steps.copy(output((rank + n - 1) % n, 0), output(rank, 0));
                    }
                },
            );
        }
    }
}
