//! Bruck allgather: ⌈log₂ n⌉ rounds, doubling what a rank holds in each; (n − 1)/n of the output in all.

use crate::choreography::{Choreography, Script, input, output};

pub struct Bruck;

impl Choreography for Bruck {
    fn chunks(&self, ranks: usize) -> usize {
        ranks
    }

    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        script.round(|_| None, |steps, rank| steps.copy(input(rank, 0), output(rank, rank)));
        for held in super::doublings(n) {
            script.round(
                |rank| [(rank + n - held) % n],
                |steps, rank| {
                    let from = (rank + held) % n;
                    for chunk in (0..held.min(n - held)).map(|offset| (from + offset) % n) {
                        steps.copy(output(from, chunk), output(rank, chunk));
                    }
                },
            );
        }
    }
}
