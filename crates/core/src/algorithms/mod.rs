//! The built-in choreographies, one file each.

mod all_pairs;
mod binomial;
mod bruck;
mod chain;
mod dissemination;
mod recursive_doubling;
mod ring;
mod select;
mod star;
#[cfg(test)]
mod tests;

pub use select::{Schedule, Topology};

use crate::choreography::Choreography;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    Dissemination,
    RecursiveDoubling,
    RingAllReduce,
    AllPairsAllReduce,
    Star,
    Binomial { root: usize },
    Chain { root: usize },
    Bruck,
    RingAllGather,
    AllPairsAllGather,
}

impl Algorithm {
    pub fn choreography(self) -> Box<dyn Choreography> {
        match self {
            Self::Dissemination => Box::new(dissemination::Dissemination),
            Self::RecursiveDoubling => Box::new(recursive_doubling::RecursiveDoubling),
            Self::RingAllReduce => Box::new(ring::RingAllReduce),
            Self::AllPairsAllReduce => Box::new(all_pairs::AllPairsAllReduce),
            Self::Star => Box::new(star::Star),
            Self::Binomial { root } => Box::new(binomial::Binomial { root }),
            Self::Chain { root } => Box::new(chain::Chain { root }),
            Self::Bruck => Box::new(bruck::Bruck),
            Self::RingAllGather => Box::new(ring::RingAllGather),
            Self::AllPairsAllGather => Box::new(all_pairs::AllPairsAllGather),
        }
    }
}

/// 1, 2, 4 and so on, below `limit`.
pub fn doublings(limit: usize) -> impl Iterator<Item = usize> {
    (0..).map(|power| 1 << power).take_while(move |distance| *distance < limit)
}
