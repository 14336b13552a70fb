//! Star: one rank deals with every other, and folds in one pass. 1 round each way, in which that rank moves
//! (n − 1)·S, or S for a gather or scatter. Each rank acts once: the fewest turns for ranks that share a CPU or GPU.

use super::{Builtin, Model, Workload};
use crate::Collective;
use crate::choreography::{Script, input, output};

pub(super) static ALL: [Builtin; 5] = [
    Builtin::new("star", Collective::Barrier, all_reduce, |model, _| time(model, 2.0, 0.0, 0.0)),
    Builtin::new("star", Collective::AllReduce, all_reduce, all_reduce_time),
    Builtin::new("star", Collective::Reduce, reduce, |model, bytes| time(model, 1.0, bytes, bytes)),
    Builtin::new("star", Collective::Gather, gather, |model, bytes| time(model, 1.0, bytes / model.n(), 0.0)),
    Builtin::new("star", Collective::Scatter, scatter, |model, bytes| time(model, 1.0, bytes / model.n(), 0.0)),
];

pub(super) fn all_reduce_time(model: &Model, bytes: f64) -> f64 {
    time(model, 2.0, bytes, bytes)
}

fn time(model: &Model, rounds: f64, each: f64, reduced: f64) -> f64 {
    let others = model.n() - 1.0;
    let work = Workload::rounds(rounds, rounds * others * each, others * reduced).exchanges(rounds * others);
    model.meshed_time(Workload { busy: 1.0 / model.n(), ..work })
}

fn all_reduce(script: &mut Script) {
    let (n, root) = (script.ranks(), script.root());
    reduce(script);
    script.sparse_round(
        |rank| if rank == root { 0..n } else { 0..0 },
        |steps, rank| {
            if rank != root {
                steps.copy(output(root, 0), output(rank, 0));
            }
        },
    );
}

fn reduce(script: &mut Script) {
    let (n, root) = (script.ranks(), script.root());
    script.sparse_round(
        |_| [root],
        |steps, rank| {
            if rank == root {
                steps.reduce((0..n).map(|from| input(from, 0)), output(root, 0));
            }
        },
    );
}

fn gather(script: &mut Script) {
    let (n, root) = (script.ranks(), script.root());
    script.sparse_round(
        |_| [root],
        |steps, rank| {
            for from in (0..n).map(|offset| (root + offset) % n).take_while(|_| rank == root) {
                steps.copy(input(from, 0), output(root, from));
            }
        },
    );
}

fn scatter(script: &mut Script) {
    let (n, root) = (script.ranks(), script.root());
    script.sparse_round(
        |rank| if rank == root { 0..n } else { 0..0 },
        |steps, rank| steps.copy(input(root, rank), output(rank, 0)),
    );
}
