//! The built-in choreographies, one file each, and the choice between them.
//!
//! Each file states its rounds, and the bytes that its busiest rank sends, for n ranks and a buffer of S bytes.

mod all_pairs;
mod binomial;
mod bruck;
mod chain;
mod dissemination;
mod double_binary_tree;
mod hierarchy;
mod model;
mod pairwise;
mod rabenseifner;
mod recursive_doubling;
mod ring;
mod star;
#[cfg(test)]
mod tests;

use model::Workload;
pub use model::{Arithmetic, Model, Placed};

use crate::choreography::{Choreography, Order, Script, Shape};
use crate::{Collective, Error, Result};

/// One of Conga's own choreographies.
#[derive(Debug)]
pub struct Builtin {
    name: &'static str,
    collective: Collective,
    /// The order that its reductions keep, which the verifier confirms at every size.
    order: Order,
    chunks: fn(&Shape) -> usize,
    describe: fn(&mut Script),
    /// Predicts its time in nanoseconds, given the size in bytes of the larger buffer.
    time: fn(&Model, f64) -> f64,
}

impl Builtin {
    const fn new(
        name: &'static str,
        collective: Collective,
        describe: fn(&mut Script),
        time: fn(&Model, f64) -> f64,
    ) -> Self {
        Self { name, collective, order: Order::Serial, chunks: |_| 1, describe, time }
    }

    const fn order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    const fn chunks(self, chunks: fn(&Shape) -> usize) -> Self {
        Self { chunks, ..self }
    }

    /// The digests that name it in a call's signature: without reproducible mode, and with it.
    #[doc(hidden)]
    pub fn digests(&self) -> [u32; 2] {
        ["", " serial"].map(|mode| crate::Signature::shorten(crate::digest([self.name, mode])))
    }

    #[doc(hidden)]
    pub fn keeps(&self, order: Order) -> bool {
        self.order >= order
    }
}

impl Choreography for Builtin {
    fn name(&self) -> &str {
        self.name
    }

    fn collective(&self) -> Collective {
        self.collective
    }

    fn chunks(&self, shape: &Shape) -> usize {
        (self.chunks)(shape)
    }

    fn describe(&self, script: &mut Script) {
        (self.describe)(script);
    }
}

/// All built-in choreographies.
pub fn builtins() -> impl Iterator<Item = &'static Builtin> + Clone {
    let files: [&[Builtin]; 11] = [
        &star::ALL,
        &dissemination::ALL,
        &recursive_doubling::ALL,
        &all_pairs::ALL,
        &rabenseifner::ALL,
        &ring::ALL,
        &binomial::ALL,
        &double_binary_tree::ALL,
        &chain::ALL,
        &pairwise::ALL,
        &bruck::ALL,
    ];
    files.into_iter().flatten().chain(&hierarchy::ALL)
}

/// The built-in choreography of this name for a collective, such as `ring` or `recursive-doubling`.
pub fn builtin(collective: Collective, name: &str) -> Result<&'static Builtin> {
    let (known, wanted) = (builtins().filter(|each| each.collective == collective), crate::element::plain(name));
    known.clone().find(|each| crate::element::plain(each.name) == wanted).ok_or_else(|| {
        let known: Vec<_> = known.map(|each| each.name).collect();
        Error::invalid(format!("{collective} has no algorithm {name:?}; choose from {}", known.join(", ")))
    })
}

/// 1, 2, 4 and so on, below `limit`.
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().ilog2()).map(|power| 1 << power)
}
