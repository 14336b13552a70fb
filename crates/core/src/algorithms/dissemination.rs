//! Dissemination barrier: ⌈log₂ n⌉ rounds, no data.

use crate::choreography::{Choreography, Script, output};

pub struct Dissemination;

impl Choreography for Dissemination {
    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        for distance in super::doublings(n) {
            script.round(
                |rank| [(rank + distance) % n],
                |steps, rank| steps.reduce([output(rank, 0), output((rank + n - distance) % n, 0)], output(rank, 0)),
            );
        }
    }
}
