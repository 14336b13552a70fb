//! One simulated job, and what must hold of it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use conga::prelude::*;
use conga::{Collective, Config, Error};
use conga_actors::simulation::{self, Starting};
use fastrand::Rng;

use crate::faults::{Fault, Faults};
use crate::side_traffic::{Handled, SideTraffic};
use crate::steps::Step;

/// In times for which a rank may be silent.
const PATIENCE: u32 = 40;

#[derive(Debug)]
pub struct Plan {
    seed: u64,
    size: usize,
    hosts: usize,
    silence: Duration,
    queues: &'static str,
    steps: Vec<Step>,
    faults: Faults,
}

#[derive(Default)]
pub struct Record {
    problem: RefCell<Option<String>>,
    /// Who took part in each step.
    committed: RefCell<BTreeMap<usize, Vec<usize>>>,
    counted: RefCell<BTreeSet<(&'static str, usize, u64)>>,
    pub handled: Handled,
    pub told: RefCell<BTreeMap<(usize, usize, u8), u64>>,
}

impl Record {
    pub fn require(&self, holds: bool, problem: impl FnOnce() -> String) {
        if !holds {
            self.problem.borrow_mut().get_or_insert_with(problem);
        }
    }

    pub fn saw(&self, window: &'static str, owner: usize, value: u64) {
        let is_new = self.counted.borrow_mut().insert((window, owner, value));
        self.require(is_new, || format!("the {window} counter of rank {owner} gave {value} twice"));
    }
}

impl Plan {
    pub fn new(seed: u64) -> Rc<Self> {
        let mut random = Rng::with_seed(seed);
        let (size, silence) = (random.usize(2..=7), Duration::from_millis(600));
        let (hosts, queues) = (random.usize(1..=size), ["queues=1MiB", "queues=96MiB"][random.usize(..2)]);
        let steps = (0..random.usize(2..=5)).map(|_| Step::new(&mut random)).collect();
        Rc::new(Self { seed, size, hosts, silence, queues, steps, faults: Faults::new(&mut random, size, silence) })
    }

    pub fn large(size: usize) -> Rc<Self> {
        let step = |salt| Step { collective: Collective::AllReduce, algorithm: None, count: 11, salt };
        let script =
            vec![(150, Fault::Crash { rank: 0, is_killed: true }), (20, Fault::Crash { rank: 700, is_killed: false })];
        let (faults, silence) =
            (Faults { script, sides: vec![false; size], is_chaotic: false }, Duration::from_secs(5));
        Rc::new(Self { seed: 1, size, hosts: size / 8, silence, queues: "", steps: (1..4).map(step).collect(), faults })
    }

    /// Returns a digest of all that happened.
    pub fn run(self: &Rc<Self>) -> Result<u64, String> {
        // Small frames take one lane and large ones the other, so they overtake each other.
        let config =
            Config::new().costs("quic=1us+1GB/s, tls=3us+2GB/s").memory(self.queues).timeout(Some(self.silence));
        let (mut settings, record) = (conga::__private::settings(config).unwrap(), Rc::<Record>::default());
        settings.size = self.size;
        let history = simulation::run(self.seed, &settings, self.hosts, async |network, ranks| {
            let live = |(id, starting)| conga::actix::spawn(self.clone().live(id, starting, record.clone()));
            let lives: Vec<_> = ranks.into_iter().enumerate().map(live).collect();
            self.faults.inflict(&network, |rank| lives[rank].abort()).await;
            let deadline = tokio::time::Instant::now() + PATIENCE * self.silence;
            for (id, life) in lives.into_iter().enumerate() {
                let ended = tokio::time::timeout_at(deadline, life).await;
                record.require(ended.is_ok(), || format!("rank {id} hangs"));
                record.require(!matches!(ended, Ok(Err(error)) if error.is_panic()), || format!("rank {id} panicked"));
            }
            network.history()
        });
        let handled = record.handled.lock().unwrap();
        for (way @ (to, from, _), told) in record.told.borrow().iter() {
            let is_owed = self.faults.must_finish(*to) && self.faults.must_finish(*from);
            record.require(!is_owed || handled.get(way) == Some(told), || {
                format!("rank {to} missed messages of rank {from}")
            });
        }
        record.problem.take().map_or(Ok(history), Err)
    }

    async fn live(self: Rc<Self>, id: usize, starting: Starting, record: Rc<Record>) {
        let runtime = starting.await.unwrap();
        match self.main(conga::__private::rank(runtime.node().clone()), &record).await {
            Ok(()) => self.excuse(id, runtime.finish().await, &record),
            Err(error) => {
                let is_left_out = matches!(error, Error::NoQuorum { .. } | Error::Evicted { .. });
                record.require(is_left_out && !self.faults.must_finish(id), || format!("rank {id} failed: {error}"));
                runtime.abort(error.to_string()).await;
            }
        }
    }

    fn excuse(&self, id: usize, outcome: conga::Result<()>, record: &Record) {
        let Err(error) = outcome else { return };
        let is_fair = matches!(error, Error::RankLost { rank, .. } if self.faults.may_blame(id, rank));
        record.require(is_fair, || format!("rank {id} met this: {error}"));
    }

    async fn main(&self, rank: Rank, record: &Rc<Record>) -> conga::Result<()> {
        let (id, mut group) = (rank.id(), rank.world().clone());
        let mut side_traffic = SideTraffic::new(&rank, record.clone(), self.seed)?;
        for (number, step) in self.steps.iter().enumerate() {
            let (output, aside) =
                futures::join!(group.commit(async |group| step.run(group, id).await), side_traffic.act());
            self.excuse(id, aside, record);
            let (output, ids) = (output?, group.ids().collect::<Vec<_>>());
            record.require(output == step.answer(&ids, group.rank()), || format!("rank {id} got step {number} wrong"));
            let first = record.committed.borrow_mut().entry(number).or_insert_with(|| ids.clone()).clone();
            record.require(first == ids, || format!("step {number} was committed by both {first:?} and {ids:?}"));
            let wronged =
                (0..self.size).find(|other| self.faults.must_finish(*other) && group.rank_of(*other).is_none());
            record.require(wronged.is_none(), || format!("{ids:?} left out the healthy rank {wronged:?}"));
        }
        Ok(())
    }
}
