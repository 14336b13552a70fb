//! Binomial tree: ⌈log₂ n⌉ rounds. The root moves S in each for a broadcast or reduce, and (n − 1)/n · S in all
//! for a gather or scatter.

use super::{Builtin, Model, Workload, doublings};
use crate::Collective;
use crate::choreography::{Chunk, Order, Script, input, output, scratch};

pub(super) static ALL: [Builtin; 4] = [
    Builtin::new("binomial", Collective::Broadcast, broadcast, |model, bytes| {
        time(model, model.log() * bytes, 0.0, model.log())
    }),
    Builtin::new("binomial", Collective::Reduce, reduce, |model, bytes| {
        time(model, model.log() * bytes, model.log() * bytes, model.log())
    })
    .order(Order::ByRank),
    Builtin::new("binomial", Collective::Gather, gather, blocks_time),
    Builtin::new("binomial", Collective::Scatter, scatter, blocks_time),
];

fn time(model: &Model, moved: f64, reduced: f64, pieces: f64) -> f64 {
    model.time(Workload { pieces, busy: 1.0 / model.log().max(1.0), ..Workload::rounds(model.log(), moved, reduced) })
}

/// The factor of 1.5 allows for blocks being forwarded at each level of the tree.
fn blocks_time(model: &Model, bytes: f64) -> f64 {
    time(model, model.others(bytes) * 1.5, 0.0, model.n() * 1.5)
}

fn broadcast(script: &mut Script) {
    let (n, root) = (script.ranks(), script.root());
    for holders in doublings(n) {
        script.sparse_round(
            |rank| [(rank + holders) % n],
            |steps, rank| {
                if (holders..2 * holders).contains(&((rank + n - root) % n)) {
                    steps.copy(output((rank + n - holders) % n, 0), output(rank, 0));
                }
            },
        );
    }
}

/// The tree is rooted at rank 0, which keeps the operands in rank order. Only the last fold is made at the call's root.
fn reduce(script: &mut Script) {
    let (n, root) = (script.ranks(), script.root());
    let partial = |rank: usize, covered| if covered == 1 || rank + 1 == n { input(rank, 0) } else { scratch(rank, 0) };
    if n == 1 {
        script.round(|steps, _| steps.reduce([input(0, 0)], output(0, 0)));
    }
    for bit in doublings(n) {
        let is_last = 2 * bit >= n;
        script.sparse_round(
            |rank| [if is_last { root } else { rank & !bit }],
            |steps, rank| {
                if is_last && rank == root {
                    steps.reduce([partial(0, bit), partial(bit, bit)], output(root, 0));
                } else if !is_last && rank % (2 * bit) == 0 && rank + bit < n {
                    steps.reduce([partial(rank, bit), partial(rank + bit, bit)], scratch(rank, 0));
                }
            },
        );
    }
}

/// Returns a function that says in which chunk the rank at `holder` keeps the block of the rank at `owner`. Both are
/// distances from the root.
fn holding(
    script: &Script,
    of_root: fn(usize, usize) -> Chunk,
    own: fn(usize, usize) -> Chunk,
) -> impl Fn(usize, usize) -> Chunk + use<> {
    let (n, root) = (script.ranks(), script.root());
    move |holder, owner| match (root + holder) % n {
        rank if holder == 0 => of_root(rank, (root + owner) % n),
        rank if holder == owner => own(rank, 0),
        rank => scratch(rank, owner - holder),
    }
}

fn gather(script: &mut Script) {
    let (n, root, held) = (script.ranks(), script.root(), holding(script, output, input));
    script.sparse_round(
        |_| None,
        |steps, rank| {
            if rank == root {
                steps.copy(input(root, 0), held(0, 0))
            }
        },
    );
    for bit in doublings(n) {
        script.sparse_round(
            |rank| [(rank + n - bit) % n],
            |steps, rank| {
                let place = (rank + n - root) % n;
                for owner in (place + bit..n.min(place + 2 * bit)).take_while(|_| place % (2 * bit) == 0) {
                    steps.copy(held(place + bit, owner), held(place, owner));
                }
            },
        );
    }
}

fn scatter(script: &mut Script) {
    let (n, root, held) = (script.ranks(), script.root(), holding(script, input, output));
    for bit in doublings(n).rev() {
        script.sparse_round(
            |rank| [(rank + bit) % n],
            |steps, rank| {
                let place = (rank + n - root) % n;
                for owner in (place..n.min(place + bit)).take_while(|_| place % (2 * bit) == bit) {
                    steps.copy(held(place - bit, owner), held(place, owner));
                }
            },
        );
    }
    script.sparse_round(
        |_| None,
        |steps, rank| {
            if rank == root {
                steps.copy(held(0, 0), output(root, 0))
            }
        },
    );
}
