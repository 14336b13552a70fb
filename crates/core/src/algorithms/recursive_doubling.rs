//! Recursive doubling. The allreduce is ⌊log₂ n⌋ exchanges of S; if n is no power of two, some ranks hand their
//! data to a neighbour first and get the result last, which adds 2 rounds. A scan is ⌈log₂ n⌉ rounds of S, and
//! one more if it is exclusive.

use super::{Builtin, Model, Workload, doublings};
use crate::Collective;
use crate::choreography::{Chunk, Order, Script, input, output, scratch};

pub(super) static ALL: [Builtin; 3] = [
    Builtin::new("recursive-doubling", Collective::AllReduce, all_reduce, |model, bytes| {
        let (exchanges, extra) = ActiveRanks::rounds(model);
        time(model, exchanges + extra, bytes)
    })
    .order(Order::ByRank),
    Builtin::new(
        "recursive-doubling",
        Collective::Scan,
        |script| scan(script, 0),
        |model, bytes| time(model, model.log(), bytes),
    )
    .order(Order::ByRank),
    Builtin::new(
        "recursive-doubling",
        Collective::ExclusiveScan,
        |script| scan(script, 1),
        |model, bytes| time(model, model.log() + 1.0, bytes),
    )
    .order(Order::ByRank),
];

fn time(model: &Model, rounds: f64, bytes: f64) -> f64 {
    model.time(Workload::rounds(rounds, rounds * bytes, rounds * bytes))
}

/// The ranks that take part in the exchanges, called *members*. Their number is the largest power of two that fits. The
/// first `pairs` members each act for themselves and for the next rank.
#[derive(Clone, Copy)]
pub(super) struct ActiveRanks {
    pub size: usize,
    pairs: usize,
}

impl ActiveRanks {
    pub fn of(ranks: usize) -> Self {
        let size = 1 << ranks.ilog2();
        Self { size, pairs: ranks - size }
    }

    /// The number of rounds of exchanges, and of the extra rounds that the pairs need.
    pub fn rounds(model: &Model) -> (f64, f64) {
        let active = Self::of(model.placed.ranks);
        (active.size.ilog2().into(), if active.pairs > 0 { 2.0 } else { 0.0 })
    }

    pub fn rank(self, member: usize) -> usize {
        member + member.min(self.pairs)
    }

    pub fn member(self, rank: usize) -> Option<usize> {
        if rank < 2 * self.pairs { rank.is_multiple_of(2).then_some(rank / 2) } else { Some(rank - self.pairs) }
    }

    pub fn partner(self, rank: usize, bit: usize) -> Option<usize> {
        self.member(rank).map(|member| self.rank(member ^ bit))
    }

    /// Where a member's contribution is after `fold_in`.
    pub fn start(self, member: usize, chunk: usize) -> Chunk {
        if member < self.pairs { scratch(self.rank(member), chunk) } else { input(self.rank(member), chunk) }
    }

    /// Adds a round in which each pair reduces its two inputs on its member.
    pub fn fold_in(self, script: &mut Script, chunks: usize) {
        script.sparse_round(
            |rank| [rank & !1],
            |steps, rank| {
                for chunk in (0..chunks).take_while(|_| rank < 2 * self.pairs && rank % 2 == 0) {
                    steps.reduce([input(rank, chunk), input(rank + 1, chunk)], scratch(rank, chunk));
                }
            },
        );
    }

    /// Adds a round in which each pair's member gives the result to the other rank.
    pub fn hand_out(self, script: &mut Script, chunks: usize) {
        script.sparse_round(
            |rank| [rank | 1],
            |steps, rank| {
                for chunk in (0..chunks).take_while(|_| self.member(rank).is_none()) {
                    steps.copy(output(rank - 1, chunk), output(rank, chunk));
                }
            },
        );
    }
}

fn all_reduce(script: &mut Script) {
    let active = ActiveRanks::of(script.ranks());
    // Where a member's partial result lies once it covers `covered` members.
    let partial = |member, covered: usize| match covered {
        1 => active.start(member, 0),
        _ if covered == active.size => output(active.rank(member), 0),
        _ => scratch(active.rank(member), covered.ilog2() as usize % 2),
    };
    active.fold_in(script, 1);
    for bit in doublings(active.size) {
        script.sparse_round(
            |rank| active.partner(rank, bit),
            |steps, rank| {
                if let Some(member) = active.member(rank) {
                    steps.reduce([partial(member & !bit, bit), partial(member | bit, bit)], partial(member, 2 * bit));
                }
            },
        );
    }
    active.hand_out(script, 1);
}

/// Rank r's result is the running total of rank r − `lag`.
fn scan(script: &mut Script, lag: usize) {
    let n = script.ranks();
    // Where a rank's running total lies once it reaches back over `reach` ranks, or to rank 0.
    let partial = |rank: usize, reach: usize| match reach.min((rank + 1).next_power_of_two()).ilog2() as usize {
        0 => input(rank, 0),
        folds => scratch(rank, folds % 2),
    };
    for distance in doublings(n - lag) {
        script.sparse_round(
            |rank| [rank + distance],
            |steps, rank| {
                if (distance..n - lag).contains(&rank) {
                    steps.reduce(
                        [partial(rank - distance, distance), partial(rank, distance)],
                        partial(rank, 2 * distance),
                    );
                }
            },
        );
    }
    script.sparse_round(
        |rank| [rank + lag],
        |steps, rank| {
            if let Some(from) = rank.checked_sub(lag) {
                steps.reduce([partial(from, usize::MAX)], output(rank, 0));
            }
        },
    );
}
