//! Which job a process takes itself to be in, with launchers' variables set by hand.

use std::process::Command;

use conga::prelude::*;

use crate::support::*;

const KEY: &str = "a key of sixteen or more";

/// `variables` are `NAME=value` pairs with spaces between.
fn with(mut command: Command, variables: &str) -> Command {
    command.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
    command
}

fn hello(variables: &str) -> Command {
    with(command(example("hello")), variables)
}

fn all_succeed(ranks: impl IntoIterator<Item = Running>) {
    for rank in ranks.into_iter().collect::<Vec<_>>() {
        assert!(rank.finish().succeeded().ends_with("all count 303\n"));
    }
}

#[test]
fn a_process_that_cannot_tell_its_job_says_what_it_saw() {
    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3";
    run(&mut hello(&format!("RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost {open_mpi}"))).failed_with(&[
        "disagree",
        "RANK=0 WORLD_SIZE=1",
        open_mpi,
    ]);
    run(&mut hello("PALS_RANKID=2")).failed_with(&["PALS_RANKID=2", "does not support"]);
    run(&mut hello("PMIX_RANK=1 PMIX_NAMESPACE=gone")).failed_with(&["PMIx"]);
    run(hello("RANK=1 WORLD_SIZE=2").env("CONGA_KEY", KEY)).failed_with(&["CONGA_ROOT", "MASTER_ADDR"]);
    run(&mut hello("PALS_RANKID=2 CONGA_RANK=0 CONGA_WORLD_SIZE=1")).succeeded();
}

#[test]
fn the_nearer_of_two_launchers_gives_the_job() {
    // The shell stands for mpirun. Its PMI has no descriptor, as if a wrapper had closed it.
    let open_mpi = "OMPI_COMM_WORLD_RANK=$r OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=$$";
    for inner in [open_mpi, "PMI_RANK=$r PMI_SIZE=3 MPI_LOCALNRANKS=3"] {
        for outer in ["RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost", "CONGA_RANK=0 CONGA_WORLD_SIZE=1"] {
            let mut shell = with(command("sh"), outer);
            shell.args(["-c", &format!("for r in 0 1 2; do {inner} \"$0\" & done; wait")]).arg(example("hello"));
            assert_eq!(run(&mut shell).succeeded().matches("all count 303\n").count(), 3);
        }
    }
}

#[test]
fn a_ranks_child_is_a_world_of_one_or_its_own_job() {
    let rank = as_rank(async |rank: Rank| {
        // The second is an orphan by the time it starts. The third has none of the rank's files, as under Python.
        let orphan = r#"(me=$BASHPID; while grep -q "^PPid:.$$$" /proc/$me/status; do sleep 0.01; done; exec "$0") &"#;
        let bare = r#"for fd in $(ls /proc/$$/fd); do [ $fd -le 2 ] || eval "exec $fd>&-"; done; exec "$0""#;
        for (script, ranks) in [(r#""$0""#, 1), (orphan, 1), (bare, 1), (r#"CONGA_LAUNCH=3 "$0""#, 3)] {
            let out = Ended::from(Command::new("bash").args(["-c", script]).arg(example("hello")).output().unwrap())
                .succeeded();
            let sum = if ranks == 1 { "all count 100\n" } else { "all count 303\n" };
            assert_eq!(out.matches(sum).count(), ranks, "{script} printed {out:?}");
        }
        rank.world().barrier().await
    });
    let mut job = launched(2, "shm", rank());
    // The child must not fall back to the outer launcher either.
    run(job.env("SLURM_PROCID", "1").env("SLURM_STEP_NUM_TASKS", "2")).succeeded();
}

#[test]
fn a_rank_of_another_job_with_the_same_root_and_key_is_refused() {
    let job = ByHand::new();
    let step = |step: u32, rank: usize| {
        let mut hello =
            hello(&format!("SLURM_JOB_ID=7 SLURM_STEP_ID={step} SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=3"));
        Running::start(hello.env("CONGA_ROOT", &job.root).env("CONGA_KEY", KEY))
    };
    let root = step(0, 0);
    step(1, 1).finish().failed_with(&["it is in Slurm step 7.0, and this rank in Slurm step 7.1"]);
    all_succeed([root, step(0, 1), step(0, 2)]);
}

#[test]
fn ranks_that_wait_at_start_up_say_for_whom() {
    let (job, rootless) = (ByHand::new(), ByHand::new());
    let saying = |variables: &str| {
        let mut shell = with(command("sh"), variables);
        shell.args(["-c", r#"exec "$0" 2>&1"#]).arg(example("hello")).env("CONGA_START_TIMEOUT", "10m");
        shell
    };
    let on_one_host = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    let waiting = [
        (job.rank(saying(""), 0, 4), "rank 0 is waiting for rank", "2, 3 to join"),
        (job.rank(saying(""), 1, 4), "rank 1 is waiting to join", "did not hear from every rank"),
        (rootless.rank(saying(""), 1, 2), "rank 1 is waiting to join", &rootless.root),
        (saying(&format!("{on_one_host} PMIX_NAMESPACE={}", job.root)), "rank 1 is waiting for", "rank 0"),
    ];
    for (mut rank, start, rest) in waiting.map(|(mut rank, start, rest)| (Running::start(&mut rank), start, rest)) {
        let line = rank.line(&format!("conga: {start}"));
        assert!(line.contains(rest), "{line}");
    }
}
