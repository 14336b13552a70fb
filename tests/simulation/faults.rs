//! What goes wrong in a job, and what may then be expected of each rank.

use std::time::Duration;

use conga_actors::simulation::Network;
use fastrand::Rng;

#[derive(Clone, Debug)]
pub enum Fault {
    Crash { rank: usize, is_killed: bool },
    Partition(Vec<bool>),
}

#[derive(Debug)]
pub struct Faults {
    /// Each with the milliseconds since the one before.
    pub script: Vec<(u64, Fault)>,
    /// The sides of a partition that never heals.
    pub sides: Vec<bool>,
    /// A partition heals about when it is noticed, or comes with crashes, so any rank may be given up on.
    pub is_chaotic: bool,
}

impl Faults {
    pub fn new(random: &mut Rng, size: usize, silence: Duration) -> Self {
        let (whole, silence) = (vec![false; size], silence.as_millis() as u64);
        let split: Vec<_> = (0..size).map(|_| random.bool()).collect();
        // Low ranks lead and coordinate, so they fail most. A second fault often falls into the recovery.
        let crash = |nth: usize, random: &mut Rng| {
            let rank = if random.bool() { nth % size } else { random.usize(..size) };
            let wait = [random.u64(..15), random.u64(..400), silence + random.u64(..30)][random.usize(..3)];
            (wait, Fault::Crash { rank, is_killed: random.usize(..3) > 0 })
        };
        let crashes: Vec<_> = (0..random.usize(1..=3)).map(|nth| crash(nth, random)).collect();
        let cut = (random.u64(..400), Fault::Partition(split.clone()));
        let heal = |wait| (wait, Fault::Partition(whole.clone()));
        let (script, sides, is_chaotic) = match random.usize(..8) {
            0 => (Vec::new(), whole, false),
            1 => (vec![cut, heal(random.u64(..silence / 2))], whole, false),
            2 => (vec![cut], split, false),
            3 => (vec![cut, heal(random.u64(silence / 2..2 * silence))], whole, true),
            4 => ([vec![cut], crashes].concat(), split, true),
            _ => (crashes, whole, false),
        };
        Self { script, sides, is_chaotic }
    }

    pub async fn inflict(&self, network: &Network, stop: impl Fn(usize)) {
        for (wait, fault) in self.script.clone() {
            tokio::time::sleep(Duration::from_millis(wait)).await;
            match fault {
                Fault::Partition(sides) => network.partition(sides),
                Fault::Crash { rank, is_killed } => {
                    network.crash(rank, is_killed);
                    stop(rank);
                }
            }
        }
    }

    pub fn crashes(&self, id: usize) -> bool {
        self.script.iter().any(|(_, fault)| matches!(fault, Fault::Crash { rank, .. } if *rank == id))
    }

    /// Whether it must commit every step: it stays with a majority, or with half and the first rank.
    pub fn must_finish(&self, id: usize) -> bool {
        let stays = |other: usize| !self.crashes(other) && self.sides[other] == self.sides[id];
        let votes = 2 * (0..self.sides.len()).filter(|other| stays(*other)).count() + usize::from(stays(0));
        !self.is_chaotic && stays(id) && votes > self.sides.len()
    }

    /// Whether a rank that must finish may say that `other` is lost.
    pub fn may_blame(&self, id: usize, other: usize) -> bool {
        !self.must_finish(id) || !self.must_finish(other)
    }
}
