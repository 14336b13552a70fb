//! What goes wrong in a job and when, and what may then be expected of each rank.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use conga_actors::simulation::{Job, Touch};
use fastrand::Rng;
use tokio::sync::watch;

/// Times are in milliseconds.
#[derive(Clone, Debug)]
enum Fault {
    Crash {
        rank: usize,
        is_killed: bool,
    },
    Stop {
        rank: usize,
        time: u64,
    },
    StopInLoan {
        rank: usize,
        touch: Touch,
        others: usize,
    },
    Block {
        rank: usize,
        time: u64,
    },
    /// Between these ranks and the others. With none, it heals.
    Partition(Vec<usize>),
    /// Their connections to the others break, which each end finds out within this time.
    Break(Vec<usize>, u64),
    Allocation {
        rank: usize,
        nth: usize,
    },
    Link {
        rank: usize,
    },
    Applicant {
        rank: usize,
        host: usize,
    },
}

#[derive(Clone, Copy, Debug)]
enum Moment {
    /// Milliseconds after the script's last fault.
    Later(u64),
    /// With no polls, the rank has just finished the step before.
    Step { rank: usize, step: usize, polls: u32 },
    /// The rank has just gone on without another.
    Shrunk { rank: usize },
}

type Script = Vec<(Moment, Fault)>;

#[derive(Debug, Default)]
struct Reached {
    /// Each rank's step, and its polls of that.
    steps: BTreeMap<usize, (usize, u32)>,
    shrunk: BTreeSet<usize>,
}

/// How far the ranks have come, which scripts wait for.
#[derive(Clone, Default)]
pub struct Progress(watch::Sender<Reached>);

impl Progress {
    pub fn reach(&self, rank: usize, step: usize, polls: u32) {
        self.0.send_modify(|reached| _ = reached.steps.insert(rank, (step, polls)));
    }

    pub fn shrink(&self, rank: usize) {
        self.0.send_modify(|reached| _ = reached.shrunk.insert(rank));
    }

    async fn until(&self, moment: Moment) {
        let mut reached = self.0.subscribe();
        match moment {
            Moment::Later(0) => {}
            Moment::Later(time) => tokio::time::sleep(Duration::from_millis(time)).await,
            Moment::Step { rank, step, polls } => {
                drop(reached.wait_for(|reached| reached.steps.get(&rank) >= Some(&(step, polls))).await);
            }
            Moment::Shrunk { rank } => drop(reached.wait_for(|reached| reached.shrunk.contains(&rank)).await),
        }
    }
}

impl std::fmt::Debug for Progress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        Reached::fmt(&self.0.borrow(), f)
    }
}

#[derive(Debug, Default)]
pub struct Faults {
    /// They run side by side.
    scripts: Vec<Script>,
    /// Of memory domains.
    pub limits: &'static str,
    founders: usize,
    newcomers: usize,
    /// Ranks that crash, or are stopped for long enough to be given up on.
    doomed: Vec<usize>,
    /// One side of a partition that never heals.
    apart: Vec<usize>,
    /// Any rank may be given up on, as when a partition heals about when it is noticed.
    is_chaotic: bool,
}

/// Draws the parts of scripts.
struct Dice<'a> {
    random: &'a mut Rng,
    hosts: &'a [usize],
    steps: usize,
    silence: u64,
}

impl Dice<'_> {
    /// Low ranks lead and coordinate, so they fail most.
    fn rank(&mut self, nth: usize) -> usize {
        if self.random.bool() { nth % self.hosts.len() } else { self.random.usize(..self.hosts.len()) }
    }

    fn moment(&mut self, rank: usize) -> Moment {
        match self.random.usize(..5) {
            0 => Moment::Later(self.random.u64(..15)),
            1 => Moment::Later(self.random.u64(..200)),
            _ => Moment::Step { rank, step: self.random.usize(..=self.steps), polls: self.random.u32(..3) },
        }
    }

    fn any_moment(&mut self) -> Moment {
        let rank = self.rank(0);
        self.moment(rank)
    }

    fn on_a_rank(&mut self, fault: impl FnOnce(usize, &mut Rng) -> Fault) -> Script {
        let rank = self.rank(1);
        vec![(self.moment(rank), fault(rank, self.random))]
    }

    /// A second one often falls into the recovery from the first.
    fn crashes(&mut self) -> Script {
        let count = self.random.usize(1..=3);
        let crash = |nth| {
            let rank = self.rank(nth);
            let moment = match self.random.usize(..3) {
                0 if nth > 0 => Moment::Later(self.silence + self.random.u64(..30)),
                _ => self.moment(rank),
            };
            (moment, Fault::Crash { rank, is_killed: self.random.usize(..3) > 0 })
        };
        (0..count).map(crash).collect()
    }

    /// Resets and stalls, some of which hit the connections that replace the first.
    fn breaks(&mut self) -> Script {
        let mut script = vec![(self.any_moment(), Fault::Break(self.some_ranks(), 0))];
        for _ in 0..self.random.usize(..4) {
            let found_within = if self.random.bool() { 0 } else { self.silence / 2 };
            script.push((Moment::Later(self.random.u64(..150)), Fault::Break(self.some_ranks(), found_within)));
        }
        script
    }

    fn kill_once_shrunk(&mut self) -> Script {
        let rank = self.rank(0);
        vec![(Moment::Shrunk { rank }, Fault::Crash { rank, is_killed: true })]
    }

    fn some_ranks(&mut self) -> Vec<usize> {
        let sides = self.random.u32(1..(1 << self.hosts.len()) - 1);
        (0..self.hosts.len()).filter(|rank| sides >> rank & 1 == 1).collect()
    }

    fn some_hosts(&mut self) -> Vec<usize> {
        let hosts = self.some_ranks();
        (0..self.hosts.len()).filter(|rank| hosts.contains(&self.hosts[*rank])).collect()
    }

    fn partition(&mut self, ranks: Vec<usize>, heals_after: Option<std::ops::Range<u64>>) -> Script {
        let heal = heals_after.map(|time| (Moment::Later(self.random.u64(time)), Fault::Partition(Vec::new())));
        [(self.any_moment(), Fault::Partition(ranks))].into_iter().chain(heal).collect()
    }
}

impl Faults {
    pub fn new(random: &mut Rng, hosts: &[usize], steps: usize, newcomers: usize, silence: Duration) -> Self {
        let silence = silence.as_millis() as u64;
        let mut dice = Dice { random, hosts, steps, silence };
        let mut faults = Self { founders: hosts.len(), newcomers, ..Self::default() };
        faults.disrupt(&mut dice);
        for (_, fault) in faults.scripts.iter().flatten() {
            if let Fault::Crash { rank, .. } | Fault::Stop { rank, .. } | Fault::StopInLoan { rank, .. } = fault {
                faults.doomed.push(*rank);
            }
        }
        faults.hinder(&mut dice);
        for _ in 0..newcomers {
            let (rank, host) = (dice.rank(0), dice.random.usize(..=hosts.len()));
            let moment = if dice.random.u8(..4) == 0 { dice.any_moment() } else { Moment::Later(0) };
            faults.scripts.push(vec![(moment, Fault::Applicant { rank, host })]);
        }
        faults
    }

    /// Adds faults that may cost the job a rank.
    fn disrupt(&mut self, dice: &mut Dice<'_>) {
        let (noticed, kind) = (dice.silence / 2..2 * dice.silence, dice.random.usize(..22));
        let long = 3 * dice.silence / 2..3 * dice.silence;
        let long_stop = |rank, random: &mut Rng| Fault::Stop { rank, time: random.u64(long) };
        self.is_chaotic = kind >= 13;
        self.scripts = match kind {
            0..3 => Vec::new(),
            3..7 => vec![dice.crashes()],
            7 | 8 => vec![dice.on_a_rank(long_stop)],
            9 | 10 => {
                let (rank, touch) =
                    (dice.rank(0), dice.random.choice([Touch::Read, Touch::Read, Touch::Write]).unwrap());
                let others = dice.random.choice([0, 0, 0, 1, 2]).unwrap();
                vec![vec![(Moment::Later(0), Fault::StopInLoan { rank, touch, others })]]
            }
            11 => vec![dice.on_a_rank(long_stop), dice.kill_once_shrunk()],
            12 => {
                self.apart = dice.some_hosts();
                vec![dice.partition(self.apart.clone(), None)]
            }
            13 => {
                let apart = dice.some_ranks();
                vec![dice.partition(apart, None), dice.crashes()]
            }
            14 => {
                let apart = dice.some_ranks();
                vec![dice.partition(apart, Some(noticed))]
            }
            15 | 16 => {
                let apart = dice.some_ranks();
                let heals_after = dice.random.bool().then_some(dice.silence..3 * dice.silence);
                vec![dice.partition(apart, heals_after), dice.kill_once_shrunk()]
            }
            17 => vec![dice.breaks(), dice.crashes()],
            18 => {
                // Membership's path is cut as well.
                let apart = dice.some_ranks();
                let mut script = dice.partition(apart.clone(), Some(0..noticed.end));
                script.insert(1, (Moment::Later(0), Fault::Break(apart, 0)));
                vec![script]
            }
            19 => vec![dice.on_a_rank(|rank, _| Fault::Link { rank })],
            20 => {
                // It resumes about when that is noticed.
                let time = 3 * dice.silence / 4..5 * dice.silence / 4;
                vec![dice.on_a_rank(|rank, random| Fault::Stop { rank, time: random.u64(time) })]
            }
            _ => {
                // The sides change while the job recovers.
                let (first, second) = (dice.some_ranks(), dice.some_ranks());
                let mut script = dice.partition(first.clone(), None);
                let apart = [first, second].concat().into_iter().filter(|rank| *rank > 0).collect();
                script.push((Moment::Later(dice.random.u64(..2 * dice.silence)), Fault::Partition(apart)));
                vec![script, dice.kill_once_shrunk()]
            }
        };
    }

    /// Adds faults that no rank may be lost to.
    fn hinder(&mut self, dice: &mut Dice<'_>) {
        let (unnoticed, long) = (0..dice.silence / 2, 0..2 * dice.silence);
        let script = match dice.random.usize(..16) {
            0 if self.scripts.is_empty() => {
                let apart = dice.some_ranks();
                dice.partition(apart, Some(unnoticed))
            }
            0 | 1 => dice.on_a_rank(|rank, random| Fault::Stop { rank, time: random.u64(unnoticed) }),
            2 => dice.on_a_rank(|rank, random| Fault::Block { rank, time: random.u64(long) }),
            3 | 4 => dice.on_a_rank(|rank, random| Fault::Allocation { rank, nth: random.usize(1..5) }),
            5 | 7 | 8 => dice.breaks(),
            6 => return self.limits = dice.random.choice(["scratch=8KiB", "staging=8KiB", "user=40KiB"]).unwrap(),
            _ => return,
        };
        self.scripts.push(script);
    }

    /// The first is killed, and the second falls silent.
    pub fn two_crashes(founders: usize, ranks: [usize; 2]) -> Self {
        let script = vec![
            (Moment::Later(150), Fault::Crash { rank: ranks[0], is_killed: true }),
            (Moment::Later(20), Fault::Crash { rank: ranks[1], is_killed: false }),
        ];
        Self { scripts: vec![script], founders, doomed: ranks.into(), ..Self::default() }
    }

    pub fn inflict(&self, job: &Rc<Job>, progress: &Progress) {
        for script in self.scripts.clone() {
            let (job, progress) = (job.clone(), progress.clone());
            conga::actix::spawn(async move {
                for (moment, fault) in script {
                    progress.until(moment).await;
                    match fault {
                        Fault::Crash { rank, is_killed } => job.crash(rank, is_killed),
                        Fault::Stop { rank, time } => job.stop(rank, Duration::from_millis(time)),
                        Fault::StopInLoan { rank, touch, others } => job.stop_in_loan(rank, touch, others),
                        Fault::Block { rank, time } => job.block(rank, Duration::from_millis(time)),
                        Fault::Partition(ranks) => job.partition(&ranks),
                        Fault::Break(ranks, time) => job.break_connections(&ranks, Duration::from_millis(time)),
                        Fault::Allocation { rank, nth } => job.fail_allocation(rank, nth),
                        Fault::Link { rank } => job.fail_link(rank),
                        Fault::Applicant { rank, host } => job.apply(rank, host),
                    }
                }
            });
        }
    }

    fn any(&self, is_it: impl Fn(&Fault) -> bool) -> bool {
        self.scripts.iter().flatten().any(|(_, fault)| is_it(fault))
    }

    pub fn lacks_memory(&self) -> bool {
        !self.limits.is_empty() || self.any(|fault| matches!(fault, Fault::Allocation { .. }))
    }

    pub fn stops_in_loan(&self, touch: Touch) -> bool {
        self.any(|fault| matches!(fault, Fault::StopInLoan { touch: own, .. } if *own == touch))
    }

    /// Whether it must take every step: it stays with a majority, or with half and the first rank. A newcomer has a
    /// vote even if the rank that was to welcome it is lost first.
    pub fn must_finish(&self, id: usize) -> bool {
        if self.is_chaotic || (self.doomed.is_empty() && self.apart.is_empty()) {
            return !self.is_chaotic;
        }
        let stays = |other: &usize| {
            *other < self.founders
                && !self.doomed.contains(other)
                && self.apart.contains(other) == self.apart.contains(&id)
        };
        let votes = 2 * (0..self.founders).filter(stays).count() + usize::from(stays(&0));
        stays(&id) && votes > self.founders + self.newcomers
    }

    /// Whether a rank may say that `other` is lost.
    pub fn may_blame(&self, id: usize, other: usize) -> bool {
        !self.must_finish(id) || !self.must_finish(other)
    }
}
