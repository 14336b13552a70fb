use conga::prelude::*;
use rustix::process::Signal;

use crate::support::*;

fn shell(ranks: &str, script: &str) -> std::process::Command {
    conga(&["run", "-n", ranks, "--tag-output", "--", "sh", "-c", script])
}

fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn output_is_tagged_and_arguments_stay_as_typed() {
    let ended = run(shell("2", "printf '%s' \"$CONGA_RANK $0\"; echo oops >&2").arg("$(x); -n 3"));
    let mut lines: Vec<_> = ended.out.lines().chain(ended.err.lines()).collect();
    lines.sort();
    assert_eq!(lines, ["[0] 0 $(x); -n 3", "[0] oops", "[1] 1 $(x); -n 3", "[1] oops"]);
}

#[test]
fn the_first_failure_is_named_and_ends_the_job() {
    let ended = run(&mut shell("3", "[ $CONGA_RANK = 1 ] && exit 7; trap '' TERM; sleep 600"));
    ended.failed_with(&["rank 1 failed first, with exit status: 7"]);
    assert_eq!(ended.code, Some(7));
}

#[test]
fn the_rank_that_failed_is_named_and_not_one_that_noticed() {
    let rank = as_rank(async |rank: Rank| {
        rank.world().barrier().await?;
        assert!(rank.id() != 2, "a bug");
        rank.world().barrier().await
    });
    for lane in LANES {
        run(&mut launched(4, lane, rank())).failed_with(&["rank 2 failed first", "rank 2 failed: panicked: a bug"]);
    }
}

#[test]
fn with_keep_going_a_killed_rank_is_reported_and_the_rest_are_counted() {
    let script = "[ $CONGA_RANK = 1 ] && kill -9 $$; sleep 2";
    let ended = run(shell("3", script).env("CONGA_KEEP_GOING", "1"));
    ended.failed_with(&[
        "rank 1 ended with signal: 9 (SIGKILL); the others are left running",
        "rank 1 failed first, with signal: 9 (SIGKILL); 2 of 3 ranks exited with 0",
    ]);
    assert_eq!(ended.code, Some(137));
}

#[test]
fn a_rank_that_exits_with_zero_in_mid_job_is_named() {
    let rank = as_rank(async |rank: Rank| {
        rank.world().barrier().await?;
        if rank.id() == 1 {
            std::process::exit(0);
        }
        rank.world().barrier().await
    });
    run(&mut launched(2, "shm", rank())).failed_with(&["rank 1 was lost first, and then rank 0 failed"]);
}

#[test]
fn no_process_is_left_however_the_launcher_ends() {
    for signal in [Some(Signal::KILL), Some(Signal::TERM), Some(Signal::INT), None] {
        let ending = if signal.is_some() { "trap '' TERM; wait" } else { "" };
        let mut job = Running::start(&mut shell("1", &format!("sleep 600 & echo $$ $!; {ending}")));
        let pids = job.line("[0] ");
        signal.inspect(|signal| job.signal(*signal));
        assert_eq!(job.finish().code == Some(0), signal.is_none());
        eventually("the rank and its child are gone", || !pids.split(' ').any(is_alive));
    }
}

#[test]
fn ranks_killed_in_mid_transfer_leave_no_file_or_process() {
    let rank = as_rank(async |rank: conga::Rank| {
        let world = rank.world();
        let pids = world.all_gather([std::process::id()]).await?;
        let mut buffer = world.all_reduce(vec![1u8; 3_000_000], conga::ReduceOp::Max).await?;
        println!("pids {} {} {}", pids[0], pids[1], pids[2]);
        loop {
            buffer = world.all_reduce(buffer, conga::ReduceOp::Max).await?;
        }
    });
    let (folder, shared) = (tempfile::tempdir().unwrap(), || std::fs::read_dir("/dev/shm").unwrap().count());
    let before = shared();
    for round in 0..20 {
        let mut job = launched(3, "shm", rank());
        let mut job = Running::start(job.current_dir(&folder).env("TMPDIR", folder.path()));
        let pids = job.line("pids ");
        let victim = pids.split(' ').nth(round % 3).unwrap().parse().unwrap();
        rustix::process::kill_process(rustix::process::Pid::from_raw(victim).unwrap(), Signal::KILL).unwrap();
        job.finish().failed_with(&[&format!("rank {}", round % 3)]);
        assert!(!pids.split(' ').any(is_alive), "of {pids}");
    }
    assert_eq!((std::fs::read_dir(&folder).unwrap().count(), shared()), (0, before));
}

#[test]
fn a_local_job_has_its_own_key_and_listens_on_loopback_only() {
    let rank = as_rank(async |rank: Rank| {
        rank.world().barrier().await?;
        let files = std::fs::read_dir("/proc/self/fd").unwrap().filter_map(|entry| entry.ok()?.path().read_link().ok());
        let own: Vec<_> = files.map(|file| file.to_string_lossy().into_owned()).collect();
        for table in ["udp", "udp6", "tcp", "tcp6"].map(|table| std::fs::read_to_string(format!("/proc/net/{table}"))) {
            for row in
                table.iter().flat_map(|table| table.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>())
            {
                if own.contains(&format!("socket:[{}]", row[9])) {
                    println!("listens on {}", row[1]);
                }
            }
        }
        println!("key {}", std::env::var("CONGA_KEY").unwrap());
        Ok(())
    });
    let outputs = [(); 2].map(|()| run(&mut launched(2, "shm,quic", rank())).succeeded());
    let addresses: Vec<_> = outputs[0].lines().filter_map(|line| line.strip_prefix("listens on ")).collect();
    assert!(
        !addresses.is_empty() && addresses.iter().all(|address| address[2..].starts_with("00007F:")),
        "{addresses:?}"
    );
    let [first, second] = outputs.each_ref().map(|out| out.lines().find(|line| line.starts_with("key ")).unwrap());
    assert_ne!(first, second);
}

#[test]
fn bad_launches_are_explained() {
    run(&mut conga(&["run", "-n", "2", "--", "/no/such/program"])).failed_with(&["/no/such/program", "No such file"]);
    run(&mut conga(&["run", "-n", "2", "no-such-program"])).failed_with(&["no-such-program", "not on PATH"]);
    run(&mut conga(&["run", "-n", "0", "--", "true"])).failed_with(&["--ranks"]);
    run(conga(&["run", "-n", "2", "true"]).env("CONGA_LANES", "smh")).failed_with(&["CONGA_LANES", "\"smh\""]);
    for count in ["four", "0", "70000"] {
        run(command(example("hello")).env("CONGA_LAUNCH", count)).failed_with(&["CONGA_LAUNCH", count]);
    }
}

#[test]
fn bound_ranks_share_the_cpus_out_and_keep_them() {
    let cpus = |set: rustix::thread::CpuSet| (0..1024).filter(move |cpu| set.is_set(*cpu));
    let rank = as_rank(async move |rank: conga::Rank| {
        rank.world().barrier().await?;
        cpus(rustix::thread::sched_getaffinity(None).unwrap()).for_each(|cpu| println!("cpu {cpu}"));
        Ok(())
    });
    let (all, program): (Vec<_>, _) = (cpus(rustix::thread::sched_getaffinity(None).unwrap()).collect(), rank());
    let mut job = conga(&["run", "--bind", "-n", &all.len().min(3).to_string(), "--"]);
    let out = run(job.arg(program.get_program()).args(program.get_args())).succeeded();
    let mut used: Vec<usize> = out.lines().filter_map(|line| line.strip_prefix("cpu ")?.parse().ok()).collect();
    used.sort();
    assert_eq!(used, all);
}
