//! Whole jobs under seeded delays, cancellations and faults. `SEEDS=7` replays one, and `SEEDS=0..100000` runs many.

mod buffers;
mod cancellation;
mod collectives;
mod faults;
mod job;
mod messages;
mod program;
mod record;
mod sends;
mod steps;
mod windows;

use job::Plan;

fn simulate(seed: u64) -> Result<u64, String> {
    let plan = Plan::new(seed);
    plan.run().map_err(|problem| format!("SEEDS={seed}: {problem}\n{plan:?}"))
}

#[test]
fn results_are_right_survivors_agree_and_the_job_ends() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..2000".into());
    let bounds: Vec<u64> = seeds.split("..").map(|bound| bound.trim().parse().expect("SEEDS is N or A..B")).collect();
    let seeds = bounds[0]..bounds.get(1).copied().unwrap_or(bounds[0] + 1);
    let failures: Vec<_> = seeds.filter_map(|seed| simulate(seed).err()).take(5).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_seed_replays_exactly() {
    let histories = || (1000..1040).map(|seed| simulate(seed).unwrap()).collect::<Vec<_>>();
    let first = histories();
    assert_eq!(first, histories());
    assert!(first.windows(2).all(|pair| pair[0] != pair[1]));
}

#[test]
#[ignore = "needs 3,000 file descriptors and 2 GiB of memory"]
fn a_job_of_1024_ranks_outlives_its_first_rank_and_another() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    assert_eq!(Plan::large(1024).run().map(drop), Ok(()));
}
