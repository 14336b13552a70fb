//! Binomial-tree broadcast: ⌈log₂ n⌉ rounds, in each of which every holder sends the whole buffer.

use crate::choreography::{Choreography, Script, output};

pub struct Binomial {
    pub root: usize,
}

impl Choreography for Binomial {
    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        for holders in super::doublings(n) {
            script.round(
                |rank| [(rank + holders) % n],
                |steps, rank| {
                    if (holders..2 * holders).contains(&((rank + n - self.root) % n)) {
                        steps.copy(output((rank + n - holders) % n, 0), output(rank, 0));
                    }
                },
            );
        }
    }
}
