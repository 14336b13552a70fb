//! Records a choreography: all of it, or only what one rank takes part in.

use smallvec::{SmallVec, smallvec};

use super::{Choreography, Chunk};

/// `into` becomes a copy of its one source, or the reduction of its sources from left to right.
#[derive(Clone, Debug)]
pub struct Step {
    pub sources: SmallVec<[Chunk; 2]>,
    pub into: Chunk,
    pub reduces: bool,
}

/// The steps of one round.
#[derive(Debug, Default)]
pub struct Steps(Vec<Step>);

impl Steps {
    pub fn copy(&mut self, source: Chunk, into: Chunk) {
        self.0.push(Step { sources: smallvec![source], into, reduces: false });
    }

    /// A reduction into the output is final: it is rounded, and an average is divided.
    pub fn reduce(&mut self, sources: impl IntoIterator<Item = Chunk>, into: Chunk) {
        self.0.push(Step { sources: sources.into_iter().collect(), into, reduces: true });
    }
}

#[derive(Debug)]
pub struct Script {
    ranks: usize,
    viewpoint: Option<usize>,
    rounds: Vec<Vec<Step>>,
}

impl Script {
    /// The rounds of a choreography. From a `viewpoint`, they hold that rank's steps and those of its readers.
    pub fn record(choreography: &dyn Choreography, ranks: usize, viewpoint: Option<usize>) -> Vec<Vec<Step>> {
        let mut script = Self { ranks, viewpoint, rounds: Vec::new() };
        choreography.describe(&mut script);
        script.rounds
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Adds a round. `steps` gives the steps that write to one rank. `readers` gives the ranks whose steps
    /// may read from one rank, which lets it plan without building everyone's steps.
    pub fn round<R>(&mut self, readers: impl Fn(usize) -> R, steps: impl Fn(&mut Steps, usize))
    where
        R: IntoIterator<Item = usize>,
    {
        let mut round = Steps::default();
        match self.viewpoint {
            None => (0..self.ranks).for_each(|rank| steps(&mut round, rank)),
            Some(me) => {
                let others = readers(me).into_iter().filter(|rank| *rank != me && *rank < self.ranks);
                others.chain([me]).for_each(|rank| steps(&mut round, rank));
            }
        }
        if !round.0.is_empty() {
            self.rounds.push(round.0);
        }
    }
}
