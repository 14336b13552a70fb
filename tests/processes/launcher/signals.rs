//! The launcher under signals, and programs that stop for them.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use super::*;

/// `wait` returns at once for a signal, and a shell says nothing of a background job that one ends.
const IDLE: &str = "while :; do sleep 1 & wait; done";

fn ready(job: &mut Command, ranks: usize) -> (Running, Vec<String>) {
    let mut job = Running::start(job);
    let said = (0..ranks).map(|_| job.line("ready")).map(|rest| rest.trim().into()).collect();
    (job, said)
}

#[test]
fn ranks_get_time_for_a_checkpoint_and_the_job_then_exits_with_zero() {
    let text = format!("trap 'sleep 3; echo written; exit 0' TERM INT HUP; echo ready; {IDLE}");
    let cases = PLACES.into_iter().flat_map(|place| [Signal::TERM, Signal::INT, Signal::HUP].map(|one| (place, one)));
    let start = |(place, signal)| {
        let (job, _) = ready(&mut script(&format!("-n 2 {place}"), &text), 2);
        job.signal(signal);
        job
    };
    for job in cases.map(start).collect::<Vec<_>>() {
        assert_eq!(job.finish().succeeded(), "written\nwritten\n");
    }
}

#[test]
fn a_checkpoint_outlasts_a_wrapper_or_a_rank_that_the_signal_ends_at_once() {
    let inner = format!("trap 'sleep 3; echo written; exit 0' TERM USR1; echo ready; {IDLE}");
    let wrapped = r#"sh -c "$0"; exit"#;
    let uneven = r#"[ $CONGA_RANK = 0 ] && exec sh -c "$0"; echo ready; exec sleep 600"#;
    let cases = [(wrapped, Signal::TERM, 2), (wrapped, Signal::USR1, 2), (uneven, Signal::TERM, 1)];
    let jobs = cases.map(|(outer, signal, written)| {
        let (job, _) = ready(script("-n 2", outer).arg(&inner), 2);
        job.signal(signal);
        (job, signal, written)
    });
    for (job, signal, written) in jobs {
        let ended = job.finish();
        assert_eq!((ended.code, &ended.out), (Some(128 + signal.as_raw()), &"written\n".repeat(written)), "{ended:?}");
    }
}

#[test]
fn a_kill_is_announced_after_the_grace_period_or_a_second_interrupt() {
    let text = format!("trap 'echo asked' TERM INT; echo ready; {IDLE}");
    for place in PLACES {
        let (job, _) = ready(&mut script(&format!("-n 2 --grace 200ms {place}"), &text), 2);
        job.signal(Signal::TERM);
        let ended = job.finish();
        assert_eq!(ended.code, Some(137));
        ended.failed_with(&["killing rank 0", ", rank 1", "after the grace period of 200ms (--grace)"]);

        let (mut job, _) = ready(&mut script(&format!("-n 1 --grace 1h {place}"), &text), 1);
        job.signal(Signal::INT);
        job.line("asked");
        // Two that come together count as one.
        std::thread::sleep(Duration::from_millis(200));
        job.signal(Signal::INT);
        job.finish().failed_with(&["killing rank 0", "after a second interrupt"]);
    }
}

#[test]
fn other_signals_reach_every_rank_and_the_job_goes_on() {
    use Signal as S;
    let signals = [S::USR1, S::USR2, S::QUIT, S::ALARM, S::XCPU, S::URG, S::WINCH, S::CONT];
    let traps: String = signals.iter().map(|one| format!("trap 'echo got {0}' {0}; ", one.as_raw())).collect();
    let text = format!("ulimit -c 0; {traps} trap 'exit 0' TERM; echo ready; {IDLE}");
    for place in PLACES {
        let (mut job, _) = ready(&mut script(&format!("-n 2 {place}"), &text), 2);
        for signal in signals {
            job.signal(signal);
            assert_eq!([job.line("got "), job.line("got ")], [(); 2].map(|()| signal.as_raw().to_string()));
        }
        job.signal(Signal::TERM);
        job.finish().succeeded();
    }
}

#[test]
fn a_job_is_suspended_and_continued_as_one() {
    for place in PLACES {
        let mut job = script(&format!("-n 2 {place}"), "echo ready $$; exec sleep 600");
        // Hosts give up on a silent launcher after 3 s, unless it is suspended.
        let mut job = job.env("CONGA_TIMEOUT", "250ms").spawn().unwrap();
        let lines = BufReader::new(job.stdout.take().unwrap()).lines().take(2);
        let mut all: Vec<_> = lines.map(|line| line.unwrap().replace("ready ", "")).collect();
        all.push(job.id().to_string());
        send(&all[2], Signal::TSTP);
        eventually("all are stopped", || all.iter().all(|pid| state(pid) == Some('T')));
        std::thread::sleep(Duration::from_secs(if place == HOSTS { 4 } else { 0 }));
        send(&all[2], Signal::CONT);
        eventually("all run", || all.iter().all(|pid| state(pid) == Some('S')));
        // As a shell needs it to, if it is to leave a loop.
        send(&all[2], Signal::INT);
        assert_eq!(job.wait().unwrap().signal(), Some(libc::SIGINT));
    }
}

#[test]
fn the_grace_period_does_not_run_while_the_job_is_suspended() {
    let text = format!("trap 'echo asked; read line; exit 0' TERM; echo ready; {IDLE}");
    let (input, mut keys) = std::io::pipe().unwrap();
    let (mut job, _) = ready(script("-n 1 --grace 3", &text).stdin(input), 1);
    job.signal(Signal::TERM);
    job.line("asked");
    job.signal(Signal::TSTP);
    std::thread::sleep(Duration::from_secs(4));
    job.signal(Signal::CONT);
    std::thread::sleep(Duration::from_millis(200));
    writeln!(keys).unwrap();
    job.finish().succeeded();
}

#[test]
fn what_the_parent_ignores_is_ignored_and_exit_codes_still_count() {
    let mut job = script("-n 1 --grace 0", &format!("trap 'exit 7' USR2; echo ready; {IDLE}"));
    for number in [libc::SIGHUP, libc::SIGCHLD] {
        dispose(&mut job, number, libc::SIG_IGN);
    }
    let (job, _) = ready(&mut job, 1);
    job.signal(Signal::HUP);
    job.signal(Signal::USR2);
    assert_eq!(job.finish().code, Some(7));
}

#[test]
fn a_terminal_gives_its_input_to_rank_zero_and_its_ctrl_c_to_all() {
    for place in PLACES {
        let ([mut outer, mut inner], none) = ([0; 2], std::ptr::null_mut());
        // SAFETY: `openpty` gives two new descriptors, and takes null for the rest.
        let [mut keys, terminal] = unsafe {
            assert_eq!(libc::openpty(&mut outer, &mut inner, none, std::ptr::null(), std::ptr::null()), 0);
            [outer, inner].map(|descriptor| File::from_raw_fd(descriptor))
        };
        let text = format!("trap 'echo written; exit 0' INT; read name; echo ready $name; {IDLE}");
        let launch = script(&format!("-n 2 {place}"), &text);
        let mut job = command("setsid");
        job.arg("--ctty").arg(launch.get_program()).args(launch.get_args()).stdin(terminal);
        job.envs(launch.get_envs().filter_map(|(name, value)| Some((name, value?))));
        dispose(&mut job, libc::SIGINT, libc::SIG_DFL);
        keys.write_all(b"me\n").unwrap();
        let (job, mut names) = ready(&mut job, 2);
        names.sort();
        assert_eq!(names, ["", "me"]);
        keys.write_all(b"\x03").unwrap();
        assert_eq!(job.finish().succeeded(), "written\nwritten\n");
    }
}

async fn count_until_stopped(rank: Rank) -> conga::Result<()> {
    let mut steps = 0;
    while !rank.world().stop_requested().await? {
        assert_eq!(rank.world().all_reduce(vec![1u32; 100_000], Sum).await?, [3; 100_000]);
        if steps == 0 {
            println!("ready");
        }
        steps += 1;
    }
    println!("stopped at {steps}");
    Ok(())
}

#[track_caller]
fn assert_all_stopped_together(out: &str) {
    let steps: Vec<_> = out.lines().filter(|line| line.starts_with("stopped at ")).collect();
    assert_eq!(steps, [steps[0]; 3]);
}

#[test]
fn every_rank_learns_of_a_stop_at_the_same_step() {
    let rank = as_rank(count_until_stopped);
    for (place, signal) in [("", Signal::TERM), ("", Signal::USR1), (HOSTS, Signal::INT)] {
        let (job, _) = ready(&mut job_of(&format!("-n 3 {place}"), rank()), 3);
        job.signal(signal);
        assert_all_stopped_together(&job.finish().succeeded());
    }
}

#[test]
fn a_rank_that_a_script_runs_in_another_process_group_gets_signals_and_time() {
    let rank = as_rank(async |rank: Rank| {
        count_until_stopped(rank).await?;
        tokio::time::sleep(Duration::from_secs(1)).await;
        println!("written");
        Ok(())
    });
    for place in PLACES {
        let (mut job, rank) = (script(&format!("-n 3 {place}"), r#"timeout 100 "$0" "$@"; exit"#), rank());
        let (job, _) = ready(job.arg(rank.get_program()).args(rank.get_args()), 3);
        job.signal(Signal::TERM);
        let out = job.finish().out;
        assert_eq!(out.matches("written\n").count(), 3, "{out}");
        assert_all_stopped_together(&out);
    }
}

#[test]
fn an_interrupt_that_a_wrapper_repeats_counts_once() {
    let rank = as_rank(async |rank: Rank| {
        assert!(!rank.world().stop_requested().await?);
        for _ in 0..2 {
            // SAFETY: it takes no pointer.
            unsafe { libc::raise(libc::SIGINT) };
        }
        assert!(rank.world().stop_requested().await?);
        Ok(())
    });
    run(&mut job_of("-n 1", rank())).succeeded();
}

#[test]
fn under_another_launcher_a_signal_to_one_rank_stops_them_all() {
    let (rank, job) = (as_rank(count_until_stopped), ByHand::new());
    let mut ranks: Vec<_> = (0..3).map(|id| Running::start(&mut job.rank(rank(), id, 3))).collect();
    ranks[1].line("ready");
    ranks[1].signal(Signal::TERM);
    assert_all_stopped_together(&ranks.into_iter().map(|rank| rank.finish().succeeded()).collect::<String>());
}

#[test]
fn a_rank_catches_no_signal_until_it_asks_and_a_second_interrupt_still_ends_it() {
    let rank = as_rank(async |rank: Rank| {
        let caught = || {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:")).unwrap();
            let mask = u64::from_str_radix(mask.trim(), 16).unwrap();
            [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGHUP].map(|number| mask >> (number - 1) & 1)
        };
        let embedded = conga::Config::new().start().await?;
        assert_eq!(caught(), [0; 4]);
        assert!(!embedded.world().stop_requested().await?);
        assert_eq!(caught(), [1, 1, 1, 0]);
        println!("ready");
        while !rank.world().stop_requested().await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        println!("asked");
        std::future::pending().await
    });
    let mut alone = ByHand::new().rank(rank(), 0, 1);
    dispose(&mut alone, libc::SIGINT, libc::SIG_DFL);
    dispose(&mut alone, libc::SIGHUP, libc::SIG_IGN);
    let (mut alone, _) = ready(alone.env_remove("CONGA_ROOT"), 1);
    alone.signal(Signal::INT);
    alone.line("asked");
    // Two that come together count as one.
    std::thread::sleep(Duration::from_millis(200));
    alone.signal(Signal::INT);
    assert_eq!(alone.finish().code, None);
}
