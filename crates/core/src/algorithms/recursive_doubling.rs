//! Recursive-doubling allreduce: ⌊log₂ n⌋ exchanges of the whole buffer. If n is no power of two,
//! the ranks beyond one hand in their data first and get the result last.

use crate::choreography::{Choreography, Script, output, scratch};

pub struct RecursiveDoubling;

impl Choreography for RecursiveDoubling {
    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        let exchanges = n.ilog2() as usize;
        let core = 1 << exchanges;
        // Where a rank's partial result lies after `done` exchanges.
        let partial = |rank, done| match done {
            _ if done == exchanges => output(rank, 0),
            0 if rank + core >= n => output(rank, 0),
            _ => scratch(rank, done % 2),
        };

        script.round(
            |rank| rank.checked_sub(core),
            |steps, rank| {
                if rank + core < n {
                    steps.reduce([output(rank, 0), output(rank + core, 0)], partial(rank, 0));
                }
            },
        );
        for done in 0..exchanges {
            let bit = 1 << done;
            script.round(
                |rank| [rank ^ bit],
                |steps, rank| {
                    if rank < core {
                        steps.reduce([partial(rank & !bit, done), partial(rank | bit, done)], partial(rank, done + 1));
                    }
                },
            );
        }
        script.round(
            |rank| [rank + core],
            |steps, rank| {
                if rank >= core {
                    steps.copy(output(rank - core, 0), output(rank, 0));
                }
            },
        );
    }
}
