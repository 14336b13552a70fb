//! One simulated job: its seeded plan, and what must hold when it has ended.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::sync::Once;
use std::time::Duration;

use conga::{Config, Lane};
use conga_actors::simulation::{self, Main, Touch};
use fastrand::Rng;

use crate::collectives::Call;
use crate::faults::{Faults, Progress};
use crate::program::Program;
use crate::record::Record;
use crate::sends::Sends;
use crate::steps::{Step, Work};

/// In times for which a rank may be silent.
const PATIENCE: u32 = 15;

const LENDING: &str = "single-copy=first, in-place=first";

thread_local! {
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

#[derive(Debug)]
pub struct Plan {
    pub seed: u64,
    /// Of each rank that starts the job.
    pub hosts: Vec<usize>,
    shares_memory: bool,
    silence: Duration,
    costs: &'static str,
    queues: &'static str,
    pub steps: Vec<Step>,
    pub faults: Faults,
}

impl Plan {
    pub fn new(seed: u64) -> Rc<Self> {
        let random = &mut Rng::with_seed(seed);
        let (size, silence) = (random.choice([2, 2, 3, 3, 3, 4, 4, 5, 6, 7]).unwrap(), Duration::from_millis(600));
        let host_count = if random.bool() { random.usize(1..=2) } else { random.usize(1..=size) };
        let hosts: Vec<_> = (0..size).map(|rank| rank % host_count).collect();
        let mut steps: Vec<_> = (0..random.usize(2..=5)).map(|_| Step::new(random, size)).collect();
        let newcomers = if random.u8(..6) == 0 { random.usize(1..=2) } else { 0 };
        (0..newcomers).for_each(|_| steps.insert(random.usize(..steps.len()), Step::Grow));
        let faults = Faults::new(random, &hosts, steps.len(), newcomers, silence);
        let lending = match random.bool() {
            _ if faults.stops_in_loan(Touch::Write) => Some(Work::Collective(Call::written_back(random, size))),
            _ if !faults.stops_in_loan(Touch::Read) => None,
            true => Some(Work::Collective(Call::lent(random, size))),
            false => Some(Work::Sends(Sends::lent(random, size))),
        };
        let must_lend = lending.is_some();
        steps.splice(0..0, lending.map(Step::Commit));
        Rc::new(Self {
            seed,
            shares_memory: must_lend || random.u8(..5) > 0,
            silence,
            costs: if must_lend { LENDING } else { random.choice(["", LENDING, LENDING, "shm/eager=first"]).unwrap() },
            queues: random.choice(["queues=1MiB", "queues=96MiB"]).unwrap(),
            faults,
            hosts,
            steps,
        })
    }

    pub fn large(size: usize) -> Rc<Self> {
        Rc::new(Self {
            seed: 1,
            hosts: (0..size).map(|rank| rank % (size / 8)).collect(),
            shares_memory: false,
            silence: Duration::from_secs(5),
            costs: "",
            queues: "",
            steps: (1..4).map(|salt| Step::Commit(Work::Collective(Call::small_sum(salt)))).collect(),
            faults: Faults::two_crashes(size, [0, 700]),
        })
    }

    fn settings(&self) -> conga_transport::Settings {
        // Small frames take one network lane and large ones the other, so they overtake each other.
        let config = Config::new().costs(&format!("quic=1us+1GB/s, tls=3us+2GB/s, {}", self.costs));
        let config = config.memory(&format!("{}, {}", self.queues, self.faults.limits)).timeout(Some(self.silence));
        let mut settings = conga::__private::settings(config).unwrap();
        settings.lanes.retain(|lane| self.shares_memory || *lane != Lane::Shm);
        settings
    }

    /// Returns a digest of all that happened.
    pub fn run(self: &Rc<Self>) -> Result<u64, String> {
        watch_for_panics();
        let (record, progress) = (Rc::<Record>::default(), Progress::default());
        let main: Main = Box::new({
            let (plan, record, progress) = (self.clone(), record.clone(), progress.clone());
            move |runtime| Box::pin(Program::run(plan.clone(), record.clone(), progress.clone(), runtime))
        });
        let packets = simulation::run(self.seed, &self.settings(), &self.hosts, main, async |job| {
            self.faults.inflict(&job, &progress);
            let _ = tokio::time::timeout(PATIENCE * self.silence, job.until_ended()).await;
            let hanging = job.living_ranks();
            record.require(hanging.is_empty(), || format!("ranks {hanging:?} hang: {progress:?}"));
            record.require(record.reused.is_intact(), || "a peer wrote to memory that had been reused".into());
            job.history()
        });
        let mut digest = DefaultHasher::new();
        (packets, &*record.history.borrow(), &*record.handled.borrow(), &*record.counted.borrow()).hash(&mut digest);
        PANIC.take().or(record.problem.take()).map_or(Ok(digest.finish()), Err)
    }
}

/// A task's panic would otherwise only end that task.
fn watch_for_panics() {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.with_borrow_mut(|first| _ = first.get_or_insert_with(|| panic.to_string()));
            report(panic);
        }));
    });
}
