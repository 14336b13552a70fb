//! Chain: n − 1 rounds down a line of ranks, and as many back for an allreduce. Slices follow each other, so a rank
//! sends S each way. It folds as a serial loop does, with two links per rank.

use super::{Builtin, Model, Workload};
use crate::Collective;
use crate::choreography::{Chunk, Script, Steps, input, output, scratch};

pub(super) static ALL: [Builtin; 6] = [
    Builtin::new("chain", Collective::Broadcast, broadcast, |model, bytes| time(model, 1.0, bytes, 0.0)),
    Builtin::new("chain", Collective::Reduce, reduce, reducing_time),
    Builtin::new("chain", Collective::AllReduce, all_reduce, |model, bytes| time(model, 2.0, bytes, bytes)),
    Builtin::new("chain", Collective::ReduceScatter, reduce_scatter, |model, bytes| time(model, 2.0, bytes, bytes)),
    Builtin::new("chain", Collective::Scan, |script| scan(script, false), reducing_time),
    Builtin::new("chain", Collective::ExclusiveScan, |script| scan(script, true), reducing_time),
];

fn time(model: &Model, ways: f64, bytes: f64, reduced: f64) -> f64 {
    let hops = model.n() - 1.0;
    model.time(Workload::rounds(ways * hops, ways * model.pipelined(bytes, hops), model.pipelined(reduced, hops)))
}

fn reducing_time(model: &Model, bytes: f64) -> f64 {
    time(model, 1.0, bytes, bytes)
}

/// Adds a round in which only `writer` has steps. It reads from the rank `from`.
fn hop(script: &mut Script, from: usize, writer: usize, steps: impl Fn(&mut Steps)) {
    script.sparse_round(
        |rank| (rank == from).then_some(writer),
        |own, rank| {
            if rank == writer {
                steps(own)
            }
        },
    );
}

/// Where the total of the ranks up to `rank` lies.
fn total(rank: usize, chunk: usize) -> Chunk {
    if rank == 0 { input(0, chunk) } else { scratch(rank, chunk) }
}

/// Folds all ranks but the last. Returns the sources that give a chunk's result.
fn all_but_the_last(script: &mut Script, chunks: usize) -> impl Fn(usize) -> Vec<Chunk> + use<> {
    let last = script.ranks() - 1;
    for rank in 1..last {
        hop(script, rank - 1, rank, |steps| {
            (0..chunks)
                .for_each(|chunk| steps.reduce([total(rank - 1, chunk), input(rank, chunk)], total(rank, chunk)));
        });
    }
    move |chunk| {
        last.checked_sub(1).map(|before| total(before, chunk)).into_iter().chain([input(last, chunk)]).collect()
    }
}

fn broadcast(script: &mut Script) {
    let (n, root) = (script.ranks(), script.root());
    for (from, to) in (1..n).map(|place| ((root + place - 1) % n, (root + place) % n)) {
        hop(script, from, to, |steps| steps.copy(output(from, 0), output(to, 0)));
    }
}

fn reduce(script: &mut Script) {
    let (root, result) = (script.root(), all_but_the_last(script, 1));
    script.sparse_round(
        |_| [root],
        |steps, rank| {
            if rank == root {
                steps.reduce(result(0), output(root, 0))
            }
        },
    );
}

fn all_reduce(script: &mut Script) {
    let (last, result) = (script.ranks() - 1, all_but_the_last(script, 1));
    hop(script, last.saturating_sub(1), last, |steps| steps.reduce(result(0), output(last, 0)));
    for rank in (0..last).rev() {
        hop(script, rank + 1, rank, |steps| steps.copy(output(rank + 1, 0), output(rank, 0)));
    }
}

fn reduce_scatter(script: &mut Script) {
    let n = script.ranks();
    let result = all_but_the_last(script, n);
    script.sparse_round(
        |rank| if rank + 2 >= n { 0..n } else { 0..0 },
        |steps, rank| steps.reduce(result(rank), output(rank, 0)),
    );
}

fn scan(script: &mut Script, exclusive: bool) {
    let before = |rank| scratch(rank, 1);
    for rank in 1..script.ranks() {
        hop(script, rank - 1, rank, |steps| steps.copy(total(rank - 1, 0), before(rank)));
        hop(script, rank, rank, |steps| steps.reduce([before(rank), input(rank, 0)], total(rank, 0)));
    }
    script.sparse_round(
        |_| None,
        |steps, rank| match (exclusive, rank) {
            (true, 0) => {}
            (true, _) => steps.reduce([before(rank)], output(rank, 0)),
            (false, _) => steps.reduce([total(rank, 0)], output(rank, 0)),
        },
    );
}
