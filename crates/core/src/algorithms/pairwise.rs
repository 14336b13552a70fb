//! Pairwise all-to-all: in round k, a rank takes its block from the rank k before it. n rounds that do not wait for
//! each other, and (n − 1)/n · S.

use super::{Builtin, Model, Workload};
use crate::Collective;
use crate::choreography::{Script, input, output};

pub(super) static ALL: [Builtin; 1] = [Builtin::new("pairwise", Collective::AllToAll, all_to_all, time)];

fn time(model: &Model, bytes: f64) -> f64 {
    model.time(Workload::rounds(1.0, model.others(bytes), 0.0).exchanges(model.n() - 1.0))
}

fn all_to_all(script: &mut Script) {
    let n = script.ranks();
    for distance in 0..n {
        script.sparse_round(
            |rank| [(rank + distance) % n],
            |steps, rank| {
                let from = (rank + n - distance) % n;
                steps.copy(input(from, rank), output(rank, from));
            },
        );
    }
}
