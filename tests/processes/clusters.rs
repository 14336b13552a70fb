//! The second tier: the same program under real launchers, each in a network namespace with loopback alone.
//! `MPIRUN`, `MPIEXEC` and `TORCHRUN` name the programs if they are not on the path.

use std::process::Command;

use crate::support::*;

const KEY: &str = "CONGA_KEY=0123456789abcdef0123";

/// `script` may use `$HELLO`, `$CONGA` and `$SLURM`.
fn isolated(script: &str) -> Command {
    let mut shell = command("unshare");
    shell.args(["--net", "--uts", "bash", "-ec", &format!("ip link set lo up; {script}")]);
    shell.env("HELLO", example("hello")).env("CONGA", env!("CARGO_BIN_EXE_conga")).env("SLURM", tool("slurm"));
    shell
}

/// How many ranks of a job of three got the right sum.
fn right_sums(script: &str) -> usize {
    run(&mut isolated(script)).succeeded().matches(" all count 303\n").count()
}

#[test]
#[ignore = "needs root and Slurm"]
fn srun_with_and_without_pmi() {
    let steps = format!(
        "for mpi in none pmi2; do srun --mpi=$mpi -N1 -n3 $HELLO; {KEY} srun --mpi=$mpi -N2 -n3 $HELLO; done; \
         srun -N2 -n2 env CONGA_LAUNCH=3 $HELLO"
    );
    assert_eq!(right_sums(&format!("$SLURM bash -ec '{steps}'")), 6 * 3);
    run(&mut isolated("$SLURM srun -N2 -n3 $HELLO")).failed_with(&["CONGA_KEY", "conga keygen"]);
}

#[test]
#[ignore = "needs root and torchrun"]
fn torchrun_on_one_node_and_on_two() {
    let torchrun = "timeout 120 ${TORCHRUN:-torchrun} --no-python --master-addr 127.0.0.1";
    assert_eq!(right_sums(&format!("{torchrun} --nproc-per-node 3 $HELLO")), 3);
    let node = |rank, ranks| format!("{torchrun} --nnodes 2 --node-rank {rank} --nproc-per-node {ranks} $HELLO");
    assert_eq!(right_sums(&format!("export {KEY}; {} & {}; wait $!", node(0, 2), node(1, 1))), 3);
}

#[test]
#[ignore = "needs root and Open MPI"]
fn mpirun_runs_two_jobs_at_once_and_its_binding_is_kept() {
    let mpirun = "timeout 120 ${MPIRUN:-mpirun} --allow-run-as-root";
    let job = format!("{mpirun} --oversubscribe -n 3 $HELLO");
    assert_eq!(right_sums(&format!("{job} & {job}; wait $!")), 6);
    let report =
        run(&mut isolated(&format!("{mpirun} --bind-to hwthread --use-hwthread-cpus -n 2 $CONGA doctor"))).succeeded();
    assert!(report.contains("ranks per CPU: 1") && report.contains("rank 0 to rank 1: shm"), "{report}");
}

#[test]
#[ignore = "needs root and MPICH"]
fn mpiexec_on_one_host_and_on_two() {
    let mpiexec = "timeout 120 ${MPIEXEC:-mpiexec}";
    assert_eq!(right_sums(&format!("{mpiexec} -n 3 $HELLO")), 3);
    let apart = format!("{mpiexec} -launcher fork -localhost 127.0.0.1 -hosts 127.0.0.3,127.0.0.4 -n 3 $HELLO");
    assert_eq!(right_sums(&format!("{KEY} {apart}")), 3);
    run(&mut isolated(&apart)).failed_with(&["conga keygen"]);
}
