//! Rabenseifner's allreduce: a reduce-scatter by recursive halving, then an allgather by recursive doubling.
//! 2⌊log₂ n⌋ rounds and under 2S; if n is no power of two, 2 rounds and 2S more.

use super::recursive_doubling::ActiveRanks;
use super::{Builtin, Model, Workload, doublings};
use crate::Collective;
use crate::choreography::{Order, Script, output, scratch};

pub(super) static ALL: [Builtin; 1] = [Builtin::new("rabenseifner", Collective::AllReduce, all_reduce, time)
    .order(Order::ByRank)
    .chunks(|shape| ActiveRanks::of(shape.ranks()).size)];

fn time(model: &Model, bytes: f64) -> f64 {
    let ((exchanges, extra), size) = (ActiveRanks::rounds(model), ActiveRanks::of(model.placed.ranks).size as f64);
    let (lap, pieces) = (bytes * (size - 1.0) / size + bytes * extra / 2.0, 2.0 * (size - 1.0) + extra * size);
    model.time(Workload { pieces, ..Workload::rounds(2.0 * exchanges + extra, 2.0 * lap, lap) })
}

fn all_reduce(script: &mut Script) {
    let active = ActiveRanks::of(script.ranks());
    // The chunks that a member reduces once its partial results cover `covered` members.
    let share = |member: usize, covered: usize| (member % covered..active.size).step_by(covered);
    let partial = |member, chunk, covered| match covered {
        1 => active.start(member, chunk),
        _ if covered == active.size => output(active.rank(member), chunk),
        _ => scratch(active.rank(member), chunk),
    };
    active.fold_in(script, active.size);
    for bit in doublings(active.size) {
        script.sparse_round(
            |rank| active.partner(rank, bit),
            |steps, rank| {
                let Some(member) = active.member(rank) else { return };
                for chunk in share(member, 2 * bit) {
                    let halves = [member & !bit, member | bit].map(|half| partial(half, chunk, bit));
                    steps.reduce(halves, partial(member, chunk, 2 * bit));
                }
            },
        );
    }
    for bit in doublings(active.size).rev() {
        script.sparse_round(
            |rank| active.partner(rank, bit),
            |steps, rank| {
                let Some(other) = active.member(rank).map(|member| member ^ bit) else { return };
                share(other, 2 * bit)
                    .for_each(|chunk| steps.copy(output(active.rank(other), chunk), output(rank, chunk)));
            },
        );
    }
    active.hand_out(script, active.size);
}
