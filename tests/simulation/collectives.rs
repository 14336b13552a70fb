//! A collective as the step of a commit, and its serial answer.

use conga::choreography::{Choreography, builtins};
use conga::prelude::*;
use conga::{Algorithm, Collective, Error};
use fastrand::Rng;

use crate::buffers::{Numbers, Place, Series};
use crate::cancellation::LookupWait;
use crate::program::Program;

#[derive(Debug)]
pub struct Call {
    collective: Collective,
    /// The cost model chooses if there is none.
    algorithm: Option<String>,
    count: usize,
    place: Place,
    salt: usize,
    /// This rank may drop its future.
    quitter: (usize, LookupWait),
}

impl Call {
    pub fn new(random: &mut Rng, size: usize) -> Self {
        use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Scan};
        let collective =
            random.choice([AllReduce, AllReduce, AllGather, AllToAll, Broadcast, ReduceScatter, Scan]).unwrap();
        let names: Vec<_> =
            builtins().filter(|each| each.collective() == collective).map(|each| each.name().to_owned()).collect();
        let count = match random.usize(..400) {
            // These take several slices, and run out of credit.
            0 if matches!(collective, AllReduce | Broadcast) => random.usize(..1_500_000),
            // Pieces of a page or more may be lent.
            ..140 if collective == AllReduce => random.usize(1024..1200 * size),
            ..140 => random.usize(900..2000),
            _ => random.usize(..40),
        };
        Self {
            collective,
            algorithm: random.choice(names).filter(|_| random.bool()),
            count,
            place: random.choice([Place::Heap, Place::Shared]).unwrap(),
            salt: random.usize(..1 << 20),
            quitter: (random.usize(..size), LookupWait::new(random, 10)),
        }
    }

    pub fn small_sum(salt: usize) -> Self {
        let quitter = (0, LookupWait::Endless);
        Self { collective: Collective::AllReduce, algorithm: None, count: 11, place: Place::Heap, salt, quitter }
    }

    pub fn lent(random: &mut Rng, size: usize) -> Self {
        let call = Self::new(random, size);
        Self { count: if call.collective == Collective::AllReduce { 1100 * size } else { 1100 }, ..call }
    }

    /// Between hosts it runs beside others.
    pub fn long(random: &mut Rng, size: usize) -> Self {
        let call = Self::new(random, size);
        let least = if matches!(call.collective, Collective::AllReduce) { 1100 * size } else { 2100 };
        Self { count: call.count.max(least), ..call }
    }

    /// Its ranks lend their buffers for writing.
    pub fn written_back(random: &mut Rng, size: usize) -> Self {
        let (algorithm, count) = (random.choice(["all-pairs", "star"]).map(Into::into), 1100 * size);
        Self { collective: Collective::AllReduce, algorithm, count, place: Place::Shared, ..Self::new(random, size) }
    }

    pub fn may_fail(&self) -> bool {
        self.quitter.1.ends()
    }

    /// Each attempt has inputs of its own, since its group is smaller than the last.
    fn input(&self, group: &Group, id: usize) -> Series {
        Series::new(&[self.salt, group.size(), id])
    }

    pub async fn run(&self, program: &Program, group: &Group) -> conga::Result<()> {
        let patience = if self.quitter.0 == program.id { self.quitter.1 } else { LookupWait::Endless };
        let output = patience.await_for(self.call(program, group)).await;
        let output = output.ok_or(Error::Invalid { problem: "this rank dropped its call".into() })??;
        let blocks = self.answer(group);
        let is_right = output.finish(|numbers| {
            numbers.chunks(self.count.max(1)).zip(blocks).all(|(block, series)| series.begins_with(block))
        });
        program.require(is_right, || format!("got a wrong {} on {group:?}", self.collective));
        Ok(())
    }

    async fn call(&self, program: &Program, group: &Group) -> conga::Result<Numbers> {
        let group = self.algorithm.as_ref().map_or(group.clone(), |name| group.with_algorithm(&Algorithm::named(name)));
        let (size, own) = (group.size(), self.input(&group, program.id));
        let input = |blocks: usize| program.buffer(self.place, blocks * self.count, own);
        let room = |blocks: usize| program.buffer(self.place, blocks * self.count, Series::default());
        let (input, output) = match self.collective {
            Collective::AllReduce => return group.all_reduce(input(1)?, Sum).await,
            Collective::Broadcast => return group.broadcast(input(1)?, self.salt % size).await,
            Collective::Scan => return group.scan(input(1)?, Sum).await,
            Collective::AllGather => group.all_gather_into(input(1)?, room(size)?).await?,
            Collective::AllToAll => group.all_to_all_into(input(size)?, room(size)?).await?,
            _ => group.reduce_scatter_into(input(size)?, room(1)?, Sum).await?,
        };
        program.require(input.finish(|numbers| own.begins_with(numbers)), || "had its input changed".into());
        Ok(output)
    }

    /// A series for each block of the output.
    fn answer(&self, group: &Group) -> Vec<Series> {
        let inputs = || group.ids().map(|id| self.input(group, id));
        let blocks = || inputs().map(|input| input.skip(group.rank() * self.count));
        let only = match self.collective {
            Collective::AllGather => return inputs().collect(),
            Collective::AllToAll => return blocks().collect(),
            Collective::Broadcast => inputs().nth(self.salt % group.size()),
            Collective::AllReduce => inputs().reduce(Series::plus),
            Collective::ReduceScatter => blocks().reduce(Series::plus),
            _ => inputs().take(group.rank() + 1).reduce(Series::plus),
        };
        vec![only.unwrap()]
    }
}
