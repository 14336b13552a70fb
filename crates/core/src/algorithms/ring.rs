//! Pipelined ring. A lap is n − 1 rounds and (n − 1)/n · S; the allreduce makes two, and the others one.

use super::{Builtin, Model, Workload};
use crate::Collective;
use crate::choreography::{Chunk, Order, Script, Shape, input, output, scratch};

pub(super) static ALL: [Builtin; 3] = [
    Builtin::new("ring", Collective::AllReduce, all_reduce, |model, bytes| time(model, 2.0, bytes, bytes))
        .order(Order::Any)
        .chunks(Shape::ranks),
    Builtin::new("ring", Collective::ReduceScatter, reduce_scatter, |model, bytes| time(model, 1.0, bytes, bytes))
        .order(Order::Any),
    Builtin::new("ring", Collective::AllGather, all_gather, |model, bytes| time(model, 1.0, bytes, 0.0)),
];

fn time(model: &Model, laps: f64, bytes: f64, reduced: f64) -> f64 {
    model.time(Workload::rounds(laps * (model.n() - 1.0), laps * model.others(bytes), model.others(reduced)))
}

/// Chunk r starts on the rank after r, has each rank's part added to it, and ends in `result(r)`.
fn reducing_lap(script: &mut Script, result: impl Fn(usize) -> Chunk) {
    let n = script.ranks();
    for hop in 1..n {
        script.sparse_round(
            |rank| [(rank + 1) % n],
            |steps, rank| {
                let (left, chunk) = ((rank + n - 1) % n, (rank + n - 1 - hop) % n);
                let so_far = if hop == 1 { input(left, chunk) } else { scratch(left, (hop - 1) % 2) };
                steps.reduce(
                    [so_far, input(rank, chunk)],
                    if hop == n - 1 { result(rank) } else { scratch(rank, hop % 2) },
                );
            },
        );
    }
}

/// Each rank copies from its left neighbour the chunk that started `hop` ranks away.
fn pass_on(script: &mut Script, hop: usize) {
    let n = script.ranks();
    script.sparse_round(
        |rank| [(rank + 1) % n],
        |steps, rank| {
            let chunk = (rank + n - hop) % n;
            steps.copy(output((rank + n - 1) % n, chunk), output(rank, chunk));
        },
    );
}

fn all_reduce(script: &mut Script) {
    reducing_lap(script, |rank| output(rank, rank));
    (1..script.ranks()).for_each(|hop| pass_on(script, hop));
}

fn reduce_scatter(script: &mut Script) {
    if script.ranks() == 1 {
        script.round(|steps, _| steps.reduce([input(0, 0)], output(0, 0)));
    }
    reducing_lap(script, |rank| output(rank, 0));
}

fn all_gather(script: &mut Script) {
    let n = script.ranks();
    script.sparse_round(
        |rank| [(rank + 1) % n],
        |steps, rank| {
            let left = (rank + n - 1) % n;
            steps.copy(input(rank, 0), output(rank, rank));
            if left != rank {
                steps.copy(input(left, 0), output(rank, left));
            }
        },
    );
    (2..n).for_each(|hop| pass_on(script, hop));
}
