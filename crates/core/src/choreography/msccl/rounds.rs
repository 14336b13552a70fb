//! Lays a schedule's flow out in rounds, each chunk as early as it can be made.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::Move;
use super::flow::{Dataflow, Derivation};
use super::parse::ParsedFile;
use crate::choreography::{Buffer, Chunk, input, output, scratch};

#[derive(Clone, Default)]
struct Placing {
    needed: bool,
    /// Inputs are there in round 0.
    round: usize,
    /// The last round in which it is read, and how often it is read in that one.
    last_read: (usize, usize),
    home: Option<Chunk>,
}

fn sources(derivation: Derivation) -> impl Iterator<Item = usize> {
    match derivation {
        Derivation::Input(_) => [None, None],
        Derivation::From(first, second) => [Some(first), second],
    }
    .into_iter()
    .flatten()
}

fn read_in(placing: &mut Placing, round: usize) {
    let (last, reads) = placing.last_read;
    placing.last_read = if round == last { (last, reads + 1) } else { (last, reads).max((round, 1)) };
}

pub(super) fn lay_out(file: &ParsedFile, mut flow: Dataflow) -> Vec<Vec<Move>> {
    let outputs = file.receivers().flat_map(|rank| (0..file.chunk_counts()[1]).map(move |index| output(rank, index)));
    let results: Vec<_> = outputs
        .filter_map(|chunk| {
            Some((chunk, flow.read(file, chunk.rank(), file.cell(chunk.rank(), Buffer::Output, chunk.index()))?))
        })
        .collect();

    let mut placings = vec![Placing::default(); flow.nodes.len()];
    results.iter().for_each(|(_, node)| placings[*node].needed = true);
    for (index, node) in flow.nodes.iter().enumerate().rev() {
        if placings[index].needed {
            sources(node.derivation).for_each(|source| placings[source].needed = true);
        }
    }
    for (index, node) in flow.nodes.iter().enumerate() {
        let round = sources(node.derivation).map(|source| placings[source].round + 1).max().unwrap_or(0);
        placings[index].round = round;
        match node.derivation {
            Derivation::Input(chunk) => placings[index].home = Some(input(node.rank, chunk)),
            derivation if placings[index].needed => {
                sources(derivation).for_each(|source| read_in(&mut placings[source], round))
            }
            _ => {}
        }
    }

    let in_place = file.collective.is_in_place();
    for (chunk, node) in results {
        // In place, a result may not replace an input that another step has yet to read.
        let replaced = flow.inputs.get(&(chunk.rank(), chunk.index())).copied().filter(|_| in_place);
        let (last, reads) = replaced.map_or((0, 0), |replaced| placings[replaced].last_read);
        let only_by_itself = reads == 1 && sources(flow.nodes[node].derivation).any(|source| Some(source) == replaced);
        let round = placings[node].round;
        if replaced == Some(node) {
            continue;
        } else if placings[node].home.is_none() && (last < round || (last == round && only_by_itself)) {
            placings[node].home = Some(chunk);
        } else {
            let round = round.max(last) + 1;
            read_in(&mut placings[node], round);
            flow.add(chunk.rank(), Derivation::From(node, None), flow.nodes[node].at);
            placings.push(Placing { needed: true, round, last_read: (0, 0), home: Some(chunk) });
        }
    }

    let mut order: Vec<_> =
        (0..placings.len()).filter(|node| placings[*node].needed && placings[*node].round > 0).collect();
    order.sort_by_key(|node| (placings[*node].round, flow.nodes[*node].rank));
    // Each rank's scratch chunks, with the round after which they are free.
    let (mut taken, mut rounds) = (vec![BinaryHeap::new(); file.gpus.len()], Vec::<Vec<Move>>::new());
    for index in order {
        let (node, Placing { round, last_read: (last_read, _), home, .. }) = (flow.nodes[index], &mut placings[index]);
        let into = *home.get_or_insert_with(|| {
            let taken = &mut taken[node.rank];
            let reusable = taken.peek().is_some_and(|Reverse((free_after, _))| *free_after < *round);
            let slot = reusable.then(|| taken.pop()).flatten().map_or(taken.len(), |Reverse((_, slot))| slot);
            taken.push(Reverse((*last_read, slot)));
            scratch(node.rank, slot)
        });
        rounds.resize_with(*round, Vec::new);
        let mut homes = sources(node.derivation).filter_map(|source| placings[source].home);
        if let (Some(first), Some(round)) = (homes.next(), rounds.last_mut()) {
            round.push(Move { first, second: homes.next(), into, at: node.at });
        }
    }
    rounds
}
