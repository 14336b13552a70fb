//! Records a choreography: all of it, or only what one rank takes part in.

use smallvec::{SmallVec, smallvec};

use super::{Buffer, Choreography, Chunk, Shape, input, output};
use crate::Result;
use crate::limits::{self, CHOREOGRAPHY_STEPS};

/// `into` becomes a copy of its one source, or the reduction of its sources from left to right.
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub sources: SmallVec<[Chunk; 2]>,
    pub into: Chunk,
    pub reduces: bool,
    /// Orders one rank's steps in a round: the scope of the part that it is from, and its place there.
    pub part: u16,
    pub turn: u32,
    /// Set if it breaks what its round declared.
    pub misdeclared: Option<Misdeclared>,
}

/// The step writes to a rank whose turn it is not, or reads from a rank that did not list it as a reader.
#[derive(Clone, Copy, Debug)]
pub(super) enum Misdeclared {
    Writer,
    Reader,
}

impl Step {
    pub fn chunks_mut(&mut self) -> impl Iterator<Item = &mut Chunk> {
        self.sources.iter_mut().chain([&mut self.into])
    }
}

/// One rank's steps in one round. They run in order.
#[derive(Debug)]
pub struct Steps(Vec<Step>);

impl Steps {
    /// Copies a chunk of any rank to one of this rank.
    pub fn copy(&mut self, source: Chunk, into: Chunk) {
        self.0.push(Step {
            sources: smallvec![source],
            into,
            reduces: false,
            part: 0,
            turn: self.0.len() as u32,
            misdeclared: None,
        });
    }

    /// Reduces chunks, from left to right, into one of this rank. At most one may come from each other rank.
    ///
    /// A reduction into the output is rounded to the element type, so keep partial results in scratch.
    pub fn reduce(&mut self, sources: impl IntoIterator<Item = Chunk>, into: Chunk) {
        self.0.push(Step {
            sources: sources.into_iter().collect(),
            into,
            reduces: true,
            part: 0,
            turn: self.0.len() as u32,
            misdeclared: None,
        });
    }
}

/// Which steps a script keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Viewpoint {
    Everyone,
    /// This rank's steps, and those that read from it.
    Rank(usize),
    /// Only how many rounds there are.
    Outsider,
    /// Only the size of everyone's steps, up to the limit.
    Counter,
}

/// The rounds of a choreography, as [`Choreography::describe`] writes them.
///
/// Every step of a round reads other ranks' chunks as they were before the round. Ranks do not wait for a round
/// to end, only for the chunks that they need.
#[derive(Debug)]
pub struct Script {
    shape: Shape,
    viewpoint: Viewpoint,
    pub(super) rounds: Vec<Vec<Step>>,
    scopes: u16,
    /// The work of recording so far, in steps. Asking a rank for its steps counts as a fraction of one. A `Counter`
    /// stops once this is over the limit.
    pub(super) size: usize,
}

impl Script {
    /// Everyone's steps. They are counted first, so that refusing too many takes no memory.
    pub(super) fn whole(choreography: &dyn Choreography, shape: &Shape) -> Result<Self> {
        let size = Self::record(choreography, shape, Viewpoint::Counter).size;
        limits::check("steps in a choreography", CHOREOGRAPHY_STEPS, size)?;
        Ok(Self::record(choreography, shape, Viewpoint::Everyone))
    }

    pub(super) fn record(choreography: &dyn Choreography, shape: &Shape, viewpoint: Viewpoint) -> Self {
        let mut script = Self { shape: shape.clone(), viewpoint, rounds: Vec::new(), scopes: 1, size: 0 };
        choreography.describe(&mut script);
        if choreography.collective().is_in_place() {
            let chunks = script.rounds.iter_mut().flatten().flat_map(Step::chunks_mut);
            chunks
                .filter(|chunk| chunk.slot.buffer == Buffer::Input)
                .for_each(|chunk| chunk.slot.buffer = Buffer::Output);
        }
        script
    }

    /// The group that it is written for.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.shape.ranks()
    }

    /// The root of a broadcast, reduce, gather or scatter.
    pub fn root(&self) -> usize {
        self.shape.root()
    }

    /// Adds a round. `steps` is called for each rank, and gives the steps that write to that rank.
    pub fn round(&mut self, steps: impl Fn(&mut Steps, usize)) {
        let writers = 0..if self.viewpoint == Viewpoint::Outsider { 0 } else { self.ranks() };
        self.write(writers, steps);
    }

    /// As [`round`](Self::round), but `readers` gives the ranks that may read from a rank. Then a rank plans its
    /// part without asking for everyone's steps, which matters from some hundreds of ranks on.
    pub fn sparse_round<R>(&mut self, readers: impl Fn(usize) -> R, steps: impl Fn(&mut Steps, usize))
    where
        R: IntoIterator<Item = usize>,
    {
        let ranks = self.ranks();
        let with_itself = |rank| {
            let mut all: SmallVec<[_; 4]> =
                readers(rank).into_iter().filter(|reader| *reader < ranks).chain([rank]).collect();
            all.sort_unstable();
            all.dedup();
            all
        };
        if let Viewpoint::Rank(me) = self.viewpoint {
            return self.write(with_itself(me), steps);
        }
        self.round(steps);
        let mut declared = rustc_hash::FxHashMap::default();
        for step in self.rounds.last_mut().into_iter().flatten() {
            let mut sources = step.sources.iter().map(|source| source.rank()).filter(|rank| *rank < ranks);
            if sources.any(|rank| {
                declared.entry(rank).or_insert_with(|| with_itself(rank)).binary_search(&step.into.rank()).is_err()
            }) {
                step.misdeclared.get_or_insert(Misdeclared::Reader);
            }
        }
    }

    fn write(&mut self, writers: impl IntoIterator<Item = usize>, steps: impl Fn(&mut Steps, usize)) {
        let (mut round, mut own) = (Vec::new(), Steps(Vec::new()));
        for (asked, rank) in writers.into_iter().enumerate() {
            if self.size > CHOREOGRAPHY_STEPS && self.viewpoint == Viewpoint::Counter {
                return;
            }
            steps(&mut own, rank);
            // Asking a rank that has no step costs a small share of one.
            self.size +=
                own.0.iter().map(|step| step.sources.len().div_ceil(2)).sum::<usize>() + usize::from(asked % 16 == 0);
            if self.viewpoint == Viewpoint::Counter {
                own.0.clear();
            }
            for mut step in own.0.drain(..) {
                step.misdeclared = (step.into.rank() != rank).then_some(Misdeclared::Writer);
                let concerns = |me| rank == me || step.sources.iter().any(|source| source.rank() == me);
                if !matches!(self.viewpoint, Viewpoint::Rank(me) if !concerns(me)) {
                    round.push(step);
                }
            }
        }
        self.rounds.push(round);
    }

    /// Adds another choreography's rounds after those so far.
    pub fn then(&mut self, part: Part<'_>) {
        self.side_by_side([part]);
    }

    /// Adds several choreographies whose first rounds are one round, and so on.
    pub fn side_by_side<'a>(&mut self, parts: impl IntoIterator<Item = Part<'a>>) {
        let start = self.rounds.len();
        for Part { choreography, ranks, root, input, output } in parts {
            let ranks = ranks.unwrap_or_else(|| (0..self.ranks()).collect());
            let viewpoint = match self.viewpoint {
                Viewpoint::Rank(me) => {
                    ranks.iter().position(|rank| *rank == me).map_or(Viewpoint::Outsider, Viewpoint::Rank)
                }
                other => other,
            };
            if ranks.is_empty() || (self.size > CHOREOGRAPHY_STEPS && viewpoint == Viewpoint::Counter) {
                continue;
            }
            let mut inner = Self::record(choreography, &self.shape.among(&ranks).with_root(root), viewpoint);
            let repeats = ranks.iter().collect::<rustc_hash::FxHashSet<_>>().len() < ranks.len();
            for step in inner.rounds.iter_mut().flatten() {
                let mut strays = repeats;
                step.part = step.part.wrapping_add(self.scopes);
                for chunk in step.chunks_mut() {
                    let rank = ranks.get(chunk.rank()).copied().unwrap_or(usize::MAX);
                    *chunk = match chunk.slot.buffer {
                        Buffer::Input => input(rank, chunk.index()),
                        Buffer::Output => output(rank, chunk.index()),
                        Buffer::Scratch => {
                            chunk.slot.scope = chunk.slot.scope.wrapping_add(self.scopes);
                            chunk.on(rank)
                        }
                    };
                    strays |= chunk.rank() != rank;
                }
                step.misdeclared = step.misdeclared.or(strays.then_some(Misdeclared::Writer));
            }
            (self.scopes, self.size) = (self.scopes.wrapping_add(inner.scopes), self.size + inner.size);
            self.rounds.resize_with(self.rounds.len().max(start + inner.rounds.len()), Vec::new);
            self.rounds[start..].iter_mut().zip(inner.rounds).for_each(|(round, more)| round.extend(more));
        }
    }
}

type ChunkMap<'a> = Box<dyn Fn(usize, usize) -> Chunk + 'a>;

/// A choreography as a part of another, with scratch of its own.
#[must_use]
pub struct Part<'a> {
    choreography: &'a dyn Choreography,
    ranks: Option<Vec<usize>>,
    root: usize,
    input: ChunkMap<'a>,
    output: ChunkMap<'a>,
}

impl<'a> Part<'a> {
    /// On all ranks, with root 0, and on the chunks of the same names.
    pub fn new(choreography: &'a dyn Choreography) -> Self {
        Self { choreography, ranks: None, root: 0, input: Box::new(input), output: Box::new(output) }
    }

    /// On these ranks alone, which it knows as 0, 1 and so on.
    pub fn among(self, ranks: impl IntoIterator<Item = usize>) -> Self {
        Self { ranks: Some(ranks.into_iter().collect()), ..self }
    }

    /// With another root, by the part's own numbering.
    pub fn with_root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    /// Says where its input is. `place` gets a rank of the whole and the index of a chunk of the part's input,
    /// and gives a chunk of that rank.
    pub fn with_input(self, place: impl Fn(usize, usize) -> Chunk + 'a) -> Self {
        Self { input: Box::new(place), ..self }
    }

    /// Likewise for its output, or for the one buffer of a part that works in place.
    pub fn with_output(self, place: impl Fn(usize, usize) -> Chunk + 'a) -> Self {
        Self { output: Box::new(place), ..self }
    }
}

impl std::fmt::Debug for Part<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Part").field(&self.choreography.name()).finish()
    }
}

/// A round's transfers, each as its step's index and its source, in the order in which their senders make them.
///
/// That is the order of the readers' turns, so the earliest step of a round never waits behind a later one.
pub(super) fn transfers(round: &[Step], ranks: usize) -> Vec<(usize, Chunk)> {
    let sources =
        round.iter().enumerate().flat_map(|(index, step)| step.sources.iter().map(move |source| (index, *source)));
    let mut transfers: Vec<_> = sources.filter(|(index, source)| source.rank() != round[*index].into.rank()).collect();
    transfers.sort_by_key(|(index, source)| {
        let step = &round[*index];
        (source.rank(), step.part, step.turn, (step.into.rank() + ranks - source.rank()) % ranks)
    });
    transfers
}
