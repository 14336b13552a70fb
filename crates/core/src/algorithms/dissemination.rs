//! Dissemination barrier: ⌈log₂ n⌉ rounds, no data.

use super::{Builtin, Model, Workload, doublings};
use crate::Collective;
use crate::choreography::{Script, output};

pub(super) static ALL: [Builtin; 1] = [Builtin::new("dissemination", Collective::Barrier, barrier, time)];

fn time(model: &Model, _: f64) -> f64 {
    model.time(Workload::rounds(model.log(), 0.0, 0.0))
}

fn barrier(script: &mut Script) {
    let n = script.ranks();
    for distance in doublings(n) {
        script.sparse_round(
            |rank| [(rank + distance) % n],
            |steps, rank| steps.reduce([output(rank, 0), output((rank + n - distance) % n, 0)], output(rank, 0)),
        );
    }
}
