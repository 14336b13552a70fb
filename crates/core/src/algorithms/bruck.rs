//! Bruck: ⌈log₂ n⌉ rounds over as many links. The allgather doubles what a rank holds in each, (n − 1)/n · S in all.
//! The all-to-all moves a block by one bit of its distance in each, S/2 per round.

use super::{Builtin, Model, Workload, doublings};
use crate::Collective;
use crate::choreography::{Script, input, output, scratch};

pub(super) static ALL: [Builtin; 2] = [
    Builtin::new("bruck", Collective::AllGather, all_gather, |model, bytes| time(model, model.n() - 1.0, bytes)),
    Builtin::new("bruck", Collective::AllToAll, all_to_all, |model, bytes| {
        time(model, model.log() * model.n() / 2.0, bytes)
    }),
];

fn time(model: &Model, pieces: f64, bytes: f64) -> f64 {
    model.time(Workload { pieces, ..Workload::rounds(model.log(), pieces * bytes / model.n(), 0.0) })
}

fn all_gather(script: &mut Script) {
    let n = script.ranks();
    script.sparse_round(|_| None, |steps, rank| steps.copy(input(rank, 0), output(rank, rank)));
    for held in doublings(n) {
        script.sparse_round(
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

fn all_to_all(script: &mut Script) {
    let n = script.ranks();
    // Where a rank holds the block that must go `distance` ranks in all, and has gone `gone` of them.
    let held = |rank: usize, distance: usize, gone: usize| match gone {
        0 => input(rank, (rank + distance) % n),
        _ if gone == distance => output(rank, (rank + n - distance) % n),
        _ => scratch(rank, 2 * distance + gone.count_ones() as usize % 2),
    };
    script.sparse_round(|_| None, |steps, rank| steps.copy(input(rank, rank), output(rank, rank)));
    for bit in doublings(n) {
        script.sparse_round(
            |rank| [(rank + bit) % n],
            |steps, rank| {
                for distance in (bit..n).filter(|distance| distance & bit != 0) {
                    steps.copy(
                        held((rank + n - bit) % n, distance, distance % bit),
                        held(rank, distance, distance % (2 * bit)),
                    );
                }
            },
        );
    }
}
