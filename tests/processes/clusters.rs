//! The second tier: the same program under real launchers, each in network namespaces of its own.
//! `MPIRUN`, `MPIEXEC` and `TORCHRUN` name the programs if they are not on the path.

use std::process::Command;

use crate::namespaces::Hosts;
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
#[ignore = "needs root and Slurm"]
fn slurms_pmi_may_be_stale_spent_or_absent() {
    let steps = format!(
        r#"export {KEY}
        srun --mpi=pmi2 -n1 env -u SLURM_NNODES -u SLURM_TASKS_PER_NODE srun --overlap --mpi=none -n3 $HELLO
        for nodes in 1 2; do srun --mpi=pmi2 -N$nodes -n3 sh -ec "$HELLO; $HELLO"; done
        srun --mpi=pmi2 -N2 -n3 env -u PMI_FD $HELLO
        srun --mpi=cray_shasta -N2 -n3 $HELLO"#
    );
    assert_eq!(right_sums(&format!("$SLURM bash -ec '{steps}'")), 7 * 3);
    run(&mut isolated("RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost $SLURM srun -n3 $HELLO"))
        .failed_with(&["RANK=0 WORLD_SIZE=1, but SLURM_PROCID="]);
}

#[test]
#[ignore = "needs root and Slurm"]
fn eleven_steps_with_one_key_and_ten_ports_for_roots_do_not_mix() {
    let body = async |rank: conga::Rank| {
        let step: u32 = std::env::var("SLURM_STEP_ID").unwrap().parse().unwrap();
        assert_eq!(rank.world().all_gather([step]).await?, [step; 2]);
        // Every step keeps its ports until all have formed.
        let folder = std::path::PathBuf::from(std::env::var_os("FORMED").unwrap());
        std::fs::write(folder.join(step.to_string()), "").unwrap();
        eventually("all steps have formed", || folder.read_dir().unwrap().count() == 11);
        Ok(())
    };
    if std::env::var_os("FORMED").is_some() {
        return assert!(conga::__private::main(body) == std::process::ExitCode::SUCCESS);
    }
    let rank = as_rank(body)();
    let steps = r#"for step in $(seq 11); do srun --overlap -N2 -n2 "$@" & steps="$steps $!"; done
        for step in $steps; do wait $step; done"#;
    let (mut shell, folder) =
        (isolated(r#"$SLURM salloc -N2 sh -ec "$STEPS" sh "$0" "$@""#), tempfile::tempdir().unwrap());
    shell.arg(rank.get_program()).args(rank.get_args()).env("STEPS", steps).env("FORMED", folder.path());
    run(shell.env("CONGA_KEY", &KEY["CONGA_KEY=".len()..]).env("CONGA_PORTS", "40000-40099")).succeeded();
    assert_eq!(folder.path().read_dir().unwrap().count(), 11);
}

#[test]
#[ignore = "needs root and Slurm"]
fn rank_0_is_found_on_whichever_node_slurm_puts_it() {
    let steps = format!(
        "export {KEY}
        srun -w node08 -n1 $HELLO : -w node07 -n2 $HELLO
        salloc -N2 -n4 srun -w node08 -n1 $HELLO : -w node07 -n2 $HELLO
        srun -m arbitrary -w node08,node07,node08 -n3 $HELLO"
    );
    assert_eq!(right_sums(&format!("$SLURM bash -ec '{steps}'")), 3 * 3);
}

#[test]
#[ignore = "needs root, Slurm and torchrun"]
fn torchrun_under_srun() {
    let torchrun = "${TORCHRUN:-torchrun} --no-python --nnodes 2 --master-addr 192.0.2.7 --node-rank $SLURM_PROCID";
    let step = format!("srun -N2 -n2 sh -c '{torchrun} --nproc-per-node $((SLURM_PROCID + 1)) $HELLO'");
    assert_eq!(right_sums(&format!("{KEY} $SLURM {step}")), 3);
}

#[test]
#[ignore = "needs root and Open MPI"]
fn mpirun_and_prterun_make_one_job_whatever_is_set_around_them() {
    let script = r#"mpirun=$(command -v ${MPIRUN:-mpirun}); export RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost
        for launcher in $mpirun $(dirname $mpirun)/prterun; do
            timeout 120 $launcher --allow-run-as-root --map-by :oversubscribe -n 3 $HELLO
        done"#;
    assert_eq!(right_sums(script), 6);
}

#[test]
#[ignore = "needs root, iproute2 and Open MPI"]
fn open_mpi_on_two_hosts_needs_no_root() {
    let hosts = Hosts::new("pmix");
    // In place of ssh. Open MPI tells hosts apart by name.
    let (folder, there) = (tempfile::tempdir().unwrap(), hosts.name(1));
    let agent = format!("#!/bin/sh\nshift\nexec ip netns exec {there} unshare --uts sh -c \"hostname far; $*\"\n");
    let script = r#"printf %s "$0" >agent; chmod +x agent; mpirun=$(command -v ${MPIRUN:-mpirun})
        for launcher in $mpirun $(dirname $mpirun)/prterun; do
            timeout 120 $launcher --allow-run-as-root --prtemca plm_ssh_agent $PWD/agent -x CONGA_KEY --bind-to none \
                --host 192.0.2.2:2,192.0.2.1:1 -n 3 sh -ec "[ \$PMIX_RANK != 0 ] || sleep 3; $1; $1"
        done"#;
    let mut shell = hosts.on(0, "sh");
    shell.args(["-ec", script, &agent]).arg(example("hello")).current_dir(&folder);
    let out = run(shell.env("CONGA_KEY", &KEY["CONGA_KEY=".len()..])).succeeded();
    assert_eq!(out.matches(" all count 303\n").count(), 4 * 3);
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
    assert_eq!(right_sums(&format!("{mpiexec} -n 3 sh -ec '$HELLO; $HELLO'")), 6);
    run(&mut isolated(&format!("{mpiexec} -pmi-port -n 3 $HELLO"))).failed_with(&["PMI_ID=", "does not support"]);
    let apart = format!("{mpiexec} -launcher fork -localhost 127.0.0.1 -hosts 127.0.0.3,127.0.0.4 -n 3 $HELLO");
    assert_eq!(right_sums(&format!("{KEY} {apart}")), 3);
    run(&mut isolated(&apart)).failed_with(&["conga keygen"]);
}
