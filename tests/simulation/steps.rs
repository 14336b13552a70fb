//! The collectives that a job commits, and their serial answers.

use conga::choreography::{Choreography, builtins};
use conga::prelude::*;
use conga::{Algorithm, Collective};
use fastrand::Rng;

#[derive(Clone, Debug)]
pub struct Step {
    pub collective: Collective,
    /// The cost model chooses if there is none.
    pub algorithm: Option<String>,
    pub count: usize,
    pub salt: u32,
}

impl Step {
    pub fn new(random: &mut Rng) -> Self {
        use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Scan};
        let collective =
            random.choice([AllReduce, AllReduce, AllGather, AllToAll, Broadcast, ReduceScatter, Scan]).unwrap();
        let names: Vec<_> =
            builtins().filter(|each| each.collective() == collective).map(|each| each.name().to_owned()).collect();
        // The longest take several slices, and run out of credit.
        let most = match random.usize(..200) {
            0 if matches!(collective, AllReduce | Broadcast) => 1_500_000,
            ..30 => 6000,
            _ => 40,
        };
        Self {
            collective,
            algorithm: random.choice(names).filter(|_| random.bool()),
            count: random.usize(..most),
            salt: random.u32(..),
        }
    }

    fn input(&self, id: usize, len: usize) -> impl Iterator<Item = u32> + use<> {
        let start = self.salt.wrapping_mul(2 * id as u32 + 1);
        (0..len as u32).map(move |index| (start ^ index).wrapping_mul(0x9e37_79b9))
    }

    fn input_len(&self, ranks: usize) -> usize {
        self.count * if matches!(self.collective, Collective::AllToAll | Collective::ReduceScatter) { ranks } else { 1 }
    }

    pub async fn run(&self, group: &Group, id: usize) -> conga::Result<Vec<u32>> {
        let group = self.algorithm.as_ref().map_or(group.clone(), |name| group.with_algorithm(&Algorithm::named(name)));
        let input: Vec<_> = self.input(id, self.input_len(group.size())).collect();
        match self.collective {
            Collective::AllReduce => group.all_reduce(input, Sum).await,
            Collective::AllGather => group.all_gather(input).await,
            Collective::AllToAll => group.all_to_all(input).await,
            Collective::Broadcast => group.broadcast(input, self.salt as usize % group.size()).await,
            Collective::ReduceScatter => group.reduce_scatter(input, Sum).await,
            _ => group.scan(input, Sum).await,
        }
    }

    pub fn answer(&self, ids: &[usize], place: usize) -> Vec<u32> {
        let input = |id: &usize| self.input(*id, self.input_len(ids.len()));
        let block = |id: &usize| input(id).skip(place * self.count).take(self.count);
        let mut sum = vec![0u32; self.count];
        let mut add = |values: &mut dyn Iterator<Item = u32>| {
            sum.iter_mut().zip(values).for_each(|(sum, value)| *sum = sum.wrapping_add(value))
        };
        match self.collective {
            Collective::AllGather => return ids.iter().flat_map(input).collect(),
            Collective::AllToAll => return ids.iter().flat_map(block).collect(),
            Collective::Broadcast => return input(&ids[self.salt as usize % ids.len()]).collect(),
            Collective::AllReduce => ids.iter().for_each(|id| add(&mut input(id))),
            Collective::ReduceScatter => ids.iter().for_each(|id| add(&mut block(id))),
            _ => ids[..=place].iter().for_each(|id| add(&mut input(id))),
        }
        sum
    }
}
