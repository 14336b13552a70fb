//! Double binary tree allreduce: each half of the buffer goes up and down a tree of its own, and one tree's leaves
//! are the other's inner ranks. 2⌊log₂ n⌋ rounds, and 2S.

use super::{Builtin, Model, Workload, doublings};
use crate::Collective;
use crate::choreography::{Order, Part, Script, input, output, scratch};

pub(super) static ALL: [Builtin; 1] =
    [Builtin::new("double-binary-tree", Collective::AllReduce, all_reduce, time).order(Order::Any).chunks(|_| 2)];

static TREE: Builtin = Builtin::new("tree", Collective::AllReduce, one_tree, time);

fn time(model: &Model, bytes: f64) -> f64 {
    let rounds = 2.0 * f64::from(model.placed.ranks.ilog2());
    model.time(Workload::rounds(rounds, 2.0 * model.pipelined(bytes, rounds / 2.0), bytes).exchanges(rounds + 4.0))
}

fn all_reduce(script: &mut Script) {
    let n = script.ranks();
    let tree = |half| {
        Part::new(&TREE).among((0..n).map(|rank| (rank + half) % n)).with_output(move |rank, _| output(rank, half))
    };
    script.side_by_side([tree(0), tree(1)]);
}

/// Rank r is node r + 1 of a tree whose odd nodes are leaves, and in which a node's lowest bit is its height.
fn one_tree(script: &mut Script) {
    let n = script.ranks();
    let (top, height) = (1 << n.ilog2(), |node: usize| 1usize << node.trailing_zeros());
    let parent = |node: usize| {
        let above = |node: &usize| Some((node & !height(*node)) | (2 * height(*node)));
        std::iter::successors(Some(node), above)
            .take_while(|node| height(*node) <= top)
            .skip(1)
            .find(|above| *above <= n)
    };
    let children = |node: usize| {
        let right = doublings(height(node)).rev().map(move |step| node + step).find(|child| *child <= n);
        [(height(node) > 1).then(|| node - height(node) / 2), right]
    };
    let partial = |node: usize| if height(node) == 1 { input(node - 1, 0) } else { scratch(node - 1, 0) };
    for level in doublings(top).map(|half| 2 * half) {
        script.sparse_round(
            |rank| parent(rank + 1).map(|node| node - 1),
            |steps, rank| {
                if height(rank + 1) == level {
                    let [left, right] = children(rank + 1).map(|child| child.map(partial));
                    let into = if level == top { output(rank, 0) } else { scratch(rank, 0) };
                    steps.reduce([left, Some(input(rank, 0)), right].into_iter().flatten(), into);
                }
            },
        );
    }
    for level in doublings(top).rev() {
        script.sparse_round(
            |rank| children(rank + 1).into_iter().flatten().map(|node| node - 1),
            |steps, rank| {
                if let Some(above) = (height(rank + 1) == level).then(|| parent(rank + 1)).flatten() {
                    steps.copy(output(above - 1, 0), output(rank, 0));
                }
            },
        );
    }
}
