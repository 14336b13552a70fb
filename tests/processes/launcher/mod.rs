//! `conga run`.

mod output;
mod remote;
mod restarts;
mod signals;
mod ssh;

use std::os::unix::process::CommandExt;
use std::process::Command;

use conga::prelude::*;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

/// Flags that spread a job over two stand-in hosts, `a` and `b`.
const HOSTS: &str = "--hosts a,b";
/// What holds on one host holds on several.
const PLACES: [&str; 2] = ["", HOSTS];

/// `conga run FLAGS --`, as an interactive shell starts a job, whatever signals the tests' own parent ignores.
fn launcher(flags: &str) -> Command {
    let mut job = conga(&["run"]);
    let stand_in = shlex::try_quote(tool("remote-shell").to_str().unwrap()).unwrap().into_owned();
    job.args(flags.split_whitespace()).arg("--").env("CONGA_REMOTE_SHELL", stand_in).process_group(0);
    for number in [libc::SIGINT, libc::SIGQUIT, libc::SIGHUP, libc::SIGTSTP] {
        dispose(&mut job, number, libc::SIG_DFL);
    }
    job
}

fn dispose(command: &mut Command, number: i32, action: libc::sighandler_t) {
    // SAFETY: a forked child may call `signal`, and the action is no function.
    unsafe {
        command.pre_exec(move || {
            libc::signal(number, action);
            Ok(())
        })
    };
}

fn script(flags: &str, script: &str) -> Command {
    let mut job = launcher(flags);
    job.args(["sh", "-c", script]);
    job
}

fn shell(ranks: &str, text: &str) -> Command {
    script(&format!("-n {ranks} --tag-output"), text)
}

fn job_of(flags: &str, rank: Command) -> Command {
    let mut job = launcher(flags);
    job.arg(rank.get_program()).args(rank.get_args());
    job
}

fn state(pid: &str) -> Option<char> {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit_once(") ")?.1.chars().next()
}

fn is_alive(pid: &str) -> bool {
    state(pid).is_some_and(|state| state != 'Z')
}

fn send(pid: &str, signal: Signal) {
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort();
    lines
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
    let ended = run(&mut script("-n 3 --grace 1", "[ $CONGA_RANK = 1 ] && exit 7; trap '' TERM; sleep 600"));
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
fn the_launcher_does_not_wait_for_a_stopped_rank_that_was_left_out() {
    let rank = as_rank(async |rank: Rank| {
        let mut group = rank.world().clone();
        while group.size() == 3 {
            group.commit(async |group| group.barrier().await).await?;
            if rank.id() == 2 {
                kill_process(rustix::process::getpid(), Signal::STOP).unwrap();
            }
        }
        Ok(())
    });
    for place in PLACES {
        // Under a wrapper, so that the stopped process is not the launcher's child.
        let (mut job, rank) = (script(&format!("-n 3 --keep-going {place}"), r#""$0" "$@"; exit"#), rank());
        let ended = run(job.arg(rank.get_program()).args(rank.get_args()).env("CONGA_TIMEOUT", "3s"));
        ended.failed_with(&["was left out of the job and is still stopped; killing it", "2 of 3 ranks exited with 0"]);
    }
}

#[test]
fn the_launcher_does_not_wait_for_a_rank_that_was_stopped_before_the_job_formed() {
    for place in PLACES {
        let text = r#"[ $CONGA_RANK = 1 ] && kill -STOP $$; exec "$0""#;
        let mut job = script(&format!("-n 2 --keep-going -x CONGA_START_TIMEOUT=3 {place}"), text);
        run(job.arg(example("hello"))).failed_with(&["start-up failed", "still stopped; killing it"]);
    }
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
        let ending = if signal.is_some() { "wait" } else { "" };
        let mut job = Running::start(
            shell("1", &format!("trap '' TERM; sleep 600 & echo $$ $!; {ending}")).env("CONGA_GRACE", "1"),
        );
        let pids = job.line("[0] ");
        signal.inspect(|signal| job.signal(*signal));
        assert_eq!(job.finish().code == Some(0), signal.is_none());
        eventually("the rank and its child are gone", || !pids.split(' ').any(is_alive));
    }
}

#[test]
fn a_rank_that_has_left_the_process_group_still_ends_with_the_launcher() {
    let rank = as_rank(async |_: Rank| {
        println!("is {}", std::process::id());
        std::future::pending().await
    });
    for place in PLACES {
        let (mut job, rank) = (launcher(&format!("-n 2 {place}")), rank());
        let mut job =
            Running::start(job.args(["setsid", "--wait", "--fork"]).arg(rank.get_program()).args(rank.get_args()));
        let pids = [job.line("is "), job.line("is ")];
        job.signal(Signal::KILL);
        eventually("the ranks are gone", || !pids.iter().any(|pid| is_alive(pid)));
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
        send(pids.split(' ').nth(round % 3).unwrap(), Signal::KILL);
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
    for (flags, cause) in [
        ("", "--ranks"),
        ("-n 1 --grace soon", "expected a time"),
        ("-n 1 --restart many", "--restart"),
        ("-n 1 -x NO_SUCH_VARIABLE", "no such variable"),
        ("-n 1 -x CONGA_LANES=smh", "CONGA_LANES"),
        ("-n 1 --wdir /no/such/folder", "cannot work in \"/no/such/folder\""),
    ] {
        run(launcher(flags).arg("true")).failed_with(&[cause]);
    }
    for count in ["four", "0", "70000"] {
        run(command(example("hello")).env("CONGA_LAUNCH", count)).failed_with(&["CONGA_LAUNCH", count]);
    }
}

#[test]
fn a_program_that_cannot_run_gives_the_exit_code_that_a_shell_would() {
    for place in PLACES {
        for (program, code) in [("no-such-program", 127), ("/dev/null", 126)] {
            let ended = run(launcher(&format!("-n 2 {place}")).arg(program));
            assert_eq!((ended.code, ended.err.lines().count()), (Some(code), 1), "{ended:#?}");
        }
    }
}

#[test]
fn a_bad_setting_is_reported_once_and_starts_no_rank() {
    for setting in ["CONGA_ALGORITHMS=ring", "CONGA_COSTS=rdma=off", "CONGA_MEMORY=heap=1GiB", "CONGA_TIMEOUT=1ms"] {
        let ended = run(&mut script(&format!("-n 3 -x {setting}"), "echo started"));
        ended.failed_with(&[setting.split_once('=').unwrap().0]);
        assert_eq!((&*ended.out, ended.err.lines().count()), ("", 1));
    }
}

#[test]
fn bound_ranks_share_the_cpus_out_and_keep_them() {
    if !crate::skipping::has_linux_calls("binding ranks") {
        return;
    }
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
