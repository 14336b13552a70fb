//! Picks an algorithm from facts that every rank shares, so that all pick the same.

use super::Algorithm;
use crate::{Collective, Signature};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Up to this many ranks on one host, a link to every other rank costs less than the rounds it saves.
const FULL_MESH: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Topology {
    pub ranks: usize,
    /// All ranks are on one host and allow shared memory.
    pub shared_memory: bool,
    /// Ranks take turns on CPUs.
    pub crowded: bool,
    /// No rank has a second GPU to choose, so on one host they take turns on one.
    pub one_gpu: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub algorithm: Algorithm,
    /// The most of a chunk that one slice covers.
    pub piece_bytes: usize,
}

impl Topology {
    #[inline]
    pub fn schedule(&self, call: &Signature) -> Schedule {
        let bytes = call.count as usize * call.data_type.size();
        let piece_bytes = match (call.on_device, self.shared_memory) {
            // Every piece costs a launch, and a context switch on a shared GPU.
            (true, true) => 1024 * MIB,
            (true, false) => 2 * MIB,
            // A piece and its destination stay in the second-level cache.
            (false, _) => 256 * KIB,
        };
        Schedule { algorithm: self.algorithm(call, bytes), piece_bytes }
    }

    #[inline]
    fn algorithm(&self, call: &Signature, bytes: usize) -> Algorithm {
        let mesh = self.shared_memory && self.ranks <= FULL_MESH;
        let takes_turns = mesh && (self.crowded || call.on_device);
        // Below this, a round's latency outweighs the bytes that a longer algorithm saves.
        let small = if self.shared_memory { 8 * KIB } else { 16 * KIB * self.ranks.min(16) / 2 };
        let root = usize::from(call.root);
        match call.collective {
            Collective::Barrier if takes_turns => Algorithm::Star,
            Collective::Barrier => Algorithm::Dissemination,
            Collective::AllReduce if mesh && call.on_device && self.one_gpu => Algorithm::Star,
            Collective::AllReduce if self.ranks == 1 || (takes_turns && bytes <= small) => Algorithm::Star,
            Collective::AllReduce if bytes <= small => Algorithm::RecursiveDoubling,
            Collective::AllReduce if mesh => Algorithm::AllPairsAllReduce,
            Collective::AllReduce => Algorithm::RingAllReduce,
            // A chain pays off once it has about a slice per rank to keep its links busy.
            Collective::Broadcast if self.shared_memory || bytes < 256 * KIB * self.ranks => {
                Algorithm::Binomial { root }
            }
            Collective::Broadcast => Algorithm::Chain { root },
            Collective::AllGather if mesh => Algorithm::AllPairsAllGather,
            Collective::AllGather if bytes <= 8 * KIB => Algorithm::Bruck,
            Collective::AllGather => Algorithm::RingAllGather,
        }
    }
}
