//! Rabenseifner's allreduce: a reduce-scatter by recursive halving, then an allgather by recursive doubling.
//! 2⌊log₂ n⌋ rounds and under 2S; if n is no power of two, 2 rounds and 2S more.

use super::recursive_doubling::Core;
use super::{Builtin, Model, Work, doublings};
use crate::Collective;
use crate::choreography::{Order, Script, output, scratch};

pub(super) static ALL: [Builtin; 1] = [Builtin::new("rabenseifner", Collective::AllReduce, all_reduce, time)
    .order(Order::ByRank)
    .chunks(|shape| Core::of(shape.ranks()).size)];

fn time(model: &Model, bytes: f64) -> f64 {
    let ((exchanges, extra), size) = (Core::rounds(model), Core::of(model.placed.ranks).size as f64);
    let (lap, pieces) = (bytes * (size - 1.0) / size + bytes * extra / 2.0, 2.0 * (size - 1.0) + extra * size);
    model.time(Work { pieces, ..Work::rounds(2.0 * exchanges + extra, 2.0 * lap, lap) })
}

fn all_reduce(script: &mut Script) {
    let core = Core::of(script.ranks());
    // The chunks that a member answers for once its partial results cover `covered` members.
    let share = |member: usize, covered: usize| (member % covered..core.size).step_by(covered);
    let partial = |member, chunk, covered| match covered {
        1 => core.start(member, chunk),
        _ if covered == core.size => output(core.rank(member), chunk),
        _ => scratch(core.rank(member), chunk),
    };
    core.fold_in(script, core.size);
    for bit in doublings(core.size) {
        script.sparse_round(
            |rank| core.partner(rank, bit),
            |steps, rank| {
                let Some(member) = core.member(rank) else { return };
                for chunk in share(member, 2 * bit) {
                    let halves = [member & !bit, member | bit].map(|half| partial(half, chunk, bit));
                    steps.reduce(halves, partial(member, chunk, 2 * bit));
                }
            },
        );
    }
    for bit in doublings(core.size).rev() {
        script.sparse_round(
            |rank| core.partner(rank, bit),
            |steps, rank| {
                let Some(other) = core.member(rank).map(|member| member ^ bit) else { return };
                share(other, 2 * bit)
                    .for_each(|chunk| steps.copy(output(core.rank(other), chunk), output(rank, chunk)));
            },
        );
    }
    core.hand_out(script, core.size);
}
