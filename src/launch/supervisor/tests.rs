use libc::{SIGINT, SIGKILL, SIGQUIT};

use super::*;

/// Two ranks on `a` and one on `b`, all joined.
fn running(restarts: usize) -> Supervisor {
    let (hosts, grace) = (vec![("a".into(), 2), ("b".into(), 1)], Duration::from_secs(30));
    let plan = JobPlan {
        hosts,
        has_hosts: true,
        key: "key".into(),
        keep_going: false,
        restarts,
        grace,
        expected_to_die: None,
    };
    let mut job = Supervisor::new(plan);
    for host in [0, 1] {
        job.hear(host, FromAgent::Ready { machine: host as u64 });
    }
    job.hear(0, FromAgent::Root("root".into()));
    for process in 0..3 {
        join(&mut job, process, process);
    }
    job.effects.clear();
    job
}

fn join(job: &mut Supervisor, process: u32, id: u32) {
    let joined = FromRank::Joined { id, address: Some(process.to_string()), exit_watch: None };
    job.hear(job.processes[process as usize].host, FromAgent::Noted(process, joined));
}

fn end(job: &mut Supervisor, process: u32, status: i32) {
    job.hear(job.processes[process as usize].host, FromAgent::Ended(process, status));
}

/// Ends what still runs with 0, and gives the exit code.
fn finish(mut job: Supervisor) -> u8 {
    for process in job.running().map(|(process, _)| process).collect::<Vec<_>>() {
        end(&mut job, process, 0);
    }
    for host in [0, 1] {
        job.hear(host, FromAgent::Finished);
    }
    job.outcome.unwrap().unwrap().code
}

fn sponsor(job: &Supervisor, process: usize) -> u32 {
    job.processes[process].join_request.unwrap().sponsor
}

#[test]
fn a_death_is_made_good_only_once_the_newcomer_has_joined() {
    for has_joined in [false, true] {
        let mut job = running(1);
        end(&mut job, 2, SIGKILL);
        assert_eq!((job.processes[3].host, job.processes[3].original_rank), (1, 2));
        if has_joined {
            join(&mut job, 3, 3);
        }
        assert_eq!(finish(job), if has_joined { 0 } else { 137 });
    }
}

#[test]
fn a_newcomer_whose_sponsor_dies_asks_another_at_no_cost() {
    let mut job = running(2);
    end(&mut job, 2, SIGKILL);
    let first = sponsor(&job, 3);
    end(&mut job, first, SIGKILL);
    assert!(job.effects.contains(&Effect::Send(1, ToAgent::Kill(3))));
    end(&mut job, 3, SIGKILL);
    assert_eq!([sponsor(&job, 4), sponsor(&job, 5)], [1 - first; 2]);
    join(&mut job, 4, 3);
    join(&mut job, 5, 4);
    assert_eq!((job.stage, job.restarts), (JobStage::Running, 2));
    assert_eq!(finish(job), 0);
}

#[test]
fn no_rank_is_replaced_once_the_job_is_asked_to_stop() {
    let mut job = running(5);
    job.signal(SIGTERM);
    end(&mut job, 0, SIGTERM);
    assert_eq!((job.processes.len(), job.stage), (3, JobStage::Stopping));
    assert_eq!(finish(job), 143);
}

#[test]
fn a_rank_that_the_users_sigquit_ends_is_not_replaced() {
    let mut job = running(5);
    job.signal(SIGQUIT);
    end(&mut job, 0, SIGQUIT);
    assert_eq!((job.processes.len(), job.stage), (3, JobStage::Failing));
}

#[test]
fn a_rank_that_was_left_out_or_replaced_cannot_blame_a_healthy_one() {
    for is_replaced in [false, true] {
        let mut job = running(1);
        job.hear(0, FromAgent::Noted(1, FromRank::Returned { blamed: Some(2) }));
        end(&mut job, 1, 1 << 8);
        if is_replaced {
            join(&mut job, 3, 3);
            end(&mut job, 0, SIGKILL);
        } else {
            job.hear(1, FromAgent::Noted(2, FromRank::Left { lost: vec![1] }));
        }
        end(&mut job, 2, 0);
        job.conclude().unwrap();
        let named = format!("rank {} on a failed first", if is_replaced { 0 } else { 1 });
        assert!(matches!(job.effects.last(), Some(Effect::Log(line)) if line.starts_with(&named)), "{:?}", job.effects);
    }
}

#[test]
fn the_grace_period_is_cut_short_by_a_second_interrupt_and_not_by_a_second_sigterm() {
    let mut job = running(0);
    job.signal(SIGTERM);
    job.signal(SIGTERM);
    let timers: Vec<_> = job.effects.iter().filter(|effect| matches!(effect, Effect::Wake(_))).collect();
    assert_eq!((timers, job.stage), (vec![&Effect::Wake(Duration::from_secs(30))], JobStage::Stopping));
    job.signal(SIGINT);
    assert!(job.effects.contains(&Effect::Send(1, ToAgent::Signal(SIGKILL))));
}

#[test]
fn a_host_that_never_confirms_a_kill_does_not_hold_the_launcher() {
    let mut job = running(0);
    end(&mut job, 0, 7 << 8);
    while job.outcome.is_none() {
        assert!(job.effects.drain(..).any(|effect| matches!(effect, Effect::Wake(_))));
        job.wake();
    }
    assert_eq!(job.outcome.unwrap().unwrap().code, 7);
}
