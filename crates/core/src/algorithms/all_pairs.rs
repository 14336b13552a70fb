//! All-pairs: rank r folds chunk r of every rank in one pass, or copies every rank's block. Each is 1 round and
//! (n − 1)/n · S over n − 1 links; the allreduce is both.

use super::{Builtin, Model, Workload};
use crate::Collective;
use crate::choreography::{Script, Shape, input, output};

pub(super) static ALL: [Builtin; 3] = [
    Builtin::new("all-pairs", Collective::AllReduce, all_reduce, all_reduce_time).chunks(Shape::ranks),
    Builtin::new("all-pairs", Collective::ReduceScatter, reduce_scatter, |model, bytes| time(model, 1.0, bytes, bytes)),
    Builtin::new("all-pairs", Collective::AllGather, all_gather, |model, bytes| time(model, 1.0, bytes, 0.0)),
];

pub(super) fn all_reduce_time(model: &Model, bytes: f64) -> f64 {
    time(model, 2.0, bytes, bytes)
}

fn time(model: &Model, rounds: f64, bytes: f64, reduced: f64) -> f64 {
    let work = Workload::rounds(rounds, rounds * model.others(bytes), model.others(reduced));
    model.meshed_time(work.exchanges(rounds * (model.n() - 1.0)))
}

fn all_reduce(script: &mut Script) {
    let n = script.ranks();
    script.round(|steps, rank| steps.reduce((0..n).map(|from| input(from, rank)), output(rank, rank)));
    script.round(|steps, rank| {
        for owner in (1..n).map(|offset| (rank + offset) % n) {
            steps.copy(output(owner, owner), output(rank, owner));
        }
    });
}

fn reduce_scatter(script: &mut Script) {
    let n = script.ranks();
    script.round(|steps, rank| steps.reduce((0..n).map(|from| input(from, rank)), output(rank, 0)));
}

fn all_gather(script: &mut Script) {
    let n = script.ranks();
    script.round(|steps, rank| {
        for owner in (0..n).map(|offset| (rank + offset) % n) {
            steps.copy(input(owner, 0), output(rank, owner));
        }
    });
}
