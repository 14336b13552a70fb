//! Jobs whose ranks are killed and stopped at random moments. `JOBS=7` repeats one, and `JOBS=0..500` runs many.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use conga::prelude::*;
use fastrand::Rng;
use rustix::process::Signal;

use crate::support::*;

const STEPS: u64 = 12;
const TIMEOUT: Duration = Duration::from_secs(2);
const JOBS_AT_ONCE: usize = 3;
/// The exit code of a rank that has run for far too long.
const HANGS: i32 = 3;

#[conga::message(reply = Attachment)]
struct Reverse(Attachment);

struct Mirror;

impl Actor for Mirror {
    type Context = Context<Self>;
}

impl Handler<Incoming<Reverse>> for Mirror {
    type Result = MessageResult<Incoming<Reverse>>;

    fn handle(&mut self, bytes: Incoming<Reverse>, _: &mut Context<Self>) -> Self::Result {
        MessageResult(bytes.0.iter().rev().copied().collect::<Vec<_>>().into())
    }
}

conga::remote!(Mirror: Reverse);

/// It checks whatever a call returns, whether or not the step is then committed.
async fn step(rank: &Rank, group: &Group, seed: u64) -> conga::Result<()> {
    let mut random = Rng::with_seed(seed);
    let len = [1, 1001, 20_003, 150_001][random.usize(..4)];
    let value = |id: usize, index: usize| (seed as u32 ^ index as u32).wrapping_mul(2 * id as u32 + 3);
    let values = |id, len| (0..len).map(move |index| value(id, index));
    let (ids, place, size) = (group.ids().collect::<Vec<_>>(), group.rank(), group.size());
    let (next, previous) = ((place + 1) % size, (place + size - 1) % size);
    let heap: Vec<_> = values(rank.id(), len).collect();
    let mut shared = rank.alloc(len)?;
    shared.copy_from_slice(&heap);
    let sums = (0..len).map(|index| ids.iter().fold(0u32, |sum, id| sum.wrapping_add(value(*id, index))));
    let is_right = match random.usize(..8) {
        0 => group.all_reduce(heap, Sum).await?.into_iter().eq(sums),
        1 => group.all_reduce(shared, Sum).await?.iter().copied().eq(sums),
        2 => group.all_gather(shared).await?.into_iter().eq(ids.iter().flat_map(|id| values(*id, len))),
        3 => group.broadcast(heap, size / 2).await?.into_iter().eq(values(ids[size / 2], len)),
        4 => group.send_recv(heap, next, vec![0; len], previous, 0).await?.1.into_iter().eq(values(ids[previous], len)),
        5 => group.send_recv(shared, next, heap, previous, 0).await?.1.into_iter().eq(values(ids[previous], len)),
        6 => {
            let window = group.window::<u32>("step", len).open()?;
            window.put(window.part(ids[next]).await?, &heap).await?;
            window.fence().await?;
            let found = window.get(window.local()).await?;
            group.barrier().await?;
            found.into_iter().eq(values(ids[previous], len))
        }
        _ => {
            let (mirror, bytes) =
                (rank.lookup::<Mirror>(ids[next], "mirror").await?, heap.iter().map(|each| *each as u8));
            let reply = mirror.ask(&Reverse(bytes.clone().collect::<Vec<_>>().into())).await?;
            reply.iter().copied().eq(bytes.rev())
        }
    };
    assert!(is_right, "a wrong result");
    Ok(())
}

async fn steps(rank: Rank) -> conga::Result<()> {
    let (mut group, seed) = (rank.world().clone(), std::env::var("SEED").unwrap().parse::<u64>().unwrap());
    std::thread::spawn(|| {
        std::thread::sleep(30 * TIMEOUT);
        std::process::exit(HANGS);
    });
    rank.spawn("mirror", Mirror)?;
    for number in 0..STEPS {
        println!("begins {number}");
        group.commit(async |group| step(&rank, group, seed * STEPS + number).await).await?;
        eprintln!("commits {number} {:?}", group.ids().collect::<Vec<_>>());
    }
    println!("begins {STEPS}");
    Ok(())
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    /// Too short to be noticed.
    Pause,
    /// It resumes about when it is given up on, or later.
    Stop,
    StopAndKill,
}

fn inflict(rank: &mut Running, fault: Fault, mut random: Rng) {
    // The moment may be in any step, in the recovery from another fault, or in the shutdown.
    rank.try_line(&format!("begins {}", random.u64(..=STEPS)));
    std::thread::sleep(Duration::from_micros(random.u64(..5000)));
    rank.signal(if fault == Fault::Kill { Signal::KILL } else { Signal::STOP });
    let pause = match fault {
        Fault::Kill => return,
        Fault::Pause => TIMEOUT.mul_f64(0.2 * random.f64()),
        Fault::Stop => TIMEOUT.mul_f64(0.8 + 0.6 * random.f64()),
        Fault::StopAndKill => TIMEOUT.mul_f64(1.4 * random.f64()),
    };
    std::thread::sleep(pause);
    rank.signal(if fault == Fault::StopAndKill { Signal::KILL } else { Signal::CONT });
}

fn job(seed: u64, rank: &(impl Fn() -> Command + Sync)) {
    let mut random = Rng::with_seed(seed);
    let (size, lanes) = (random.usize(3..=6), ["shm", "shm", "quic", "quic,tls", "tcp", "fabric"][random.usize(..6)]);
    let lanes = if lanes == "fabric" && !crate::skipping::has_libfabric() { "tcp" } else { lanes };
    // Two ranks are left alone and at most one is given up on while it lives, so those two always have a quorum.
    let mut faults = vec![None; size];
    faults[0] = random.choice([Fault::Kill, Fault::Stop, Fault::StopAndKill]);
    faults[1..size - 2].fill_with(|| random.choice([None, Some(Fault::Kill), Some(Fault::Pause)]).flatten());
    random.shuffle(&mut faults);
    let (job, plan) = (ByHand::new(), format!("JOBS={seed}: {lanes}, {faults:?}"));
    let start = |id| {
        let mut rank = job.rank(rank(), id, size);
        rank.env("CONGA_LANES", lanes).env("CONGA_FABRIC", "tcp").env("CONGA_TIMEOUT", TIMEOUT.as_secs().to_string());
        Running::start(rank.env("SEED", seed.to_string()))
    };
    let mut ranks: Vec<_> = (0..size).map(start).collect();
    ranks.iter_mut().for_each(|rank| drop(rank.line("begins 0")));
    let ends: Vec<_> = std::thread::scope(|scope| {
        let watch = |(mut rank, fault): (Running, &Option<Fault>)| {
            let (fault, random) = (*fault, random.fork());
            scope.spawn(move || {
                fault.into_iter().for_each(|fault| inflict(&mut rank, fault, random.clone()));
                rank.finish()
            })
        };
        let watchers: Vec<_> = ranks.into_iter().zip(&faults).map(watch).collect();
        watchers.into_iter().map(|watcher| watcher.join().unwrap()).collect()
    });
    let mut history = BTreeMap::new();
    for (id, (ended, fault)) in ends.iter().zip(faults).enumerate() {
        let must_finish = matches!(fault, None | Some(Fault::Pause));
        let is_sound = !ended.err.contains("panicked") && ended.code != Some(HANGS);
        assert!(is_sound && (ended.code == Some(0) || !must_finish), "{plan}, rank {id}: {ends:#?}");
        // A kill may cut the last line short.
        let commits =
            ended.err.lines().filter_map(|line| line.strip_prefix("commits ")?.strip_suffix(']')?.split_once(' '));
        for (number, members) in commits {
            assert_eq!(*history.entry(number).or_insert(members), members, "{plan} has two histories: {ends:#?}");
        }
    }
    assert_eq!(history.len() as u64, STEPS, "{plan}: {ends:#?}");
}

#[test]
fn survivors_of_random_kills_and_stops_get_right_results_and_exit_with_0() {
    let rank = as_rank(steps);
    let jobs = std::env::var("JOBS").unwrap_or("0..12".into());
    let bounds: Vec<u64> = jobs.split("..").map(|bound| bound.trim().parse().expect("JOBS is N or A..B")).collect();
    let (next, end) = (AtomicU64::new(bounds[0]), bounds.get(1).copied().unwrap_or(bounds[0] + 1));
    let work = || {
        std::iter::repeat_with(|| next.fetch_add(1, Relaxed))
            .take_while(|seed| *seed < end)
            .for_each(|seed| job(seed, &rank))
    };
    std::thread::scope(|scope| (0..JOBS_AT_ONCE).for_each(|_| drop(scope.spawn(work))));
}
