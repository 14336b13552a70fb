//! `--restart`.

use std::collections::HashMap;

use super::*;

/// A job of `examples/elastic.rs`, and what its ranks have said.
pub struct Elastic {
    pub job: Running,
    lines: Vec<String>,
}

impl Elastic {
    pub fn start(launcher: &mut Command) -> Self {
        Self { job: Running::start(launcher.arg(example("elastic"))), lines: Vec::new() }
    }

    /// Waits until all these ranks have said that they are the group, and gives their process ids.
    pub fn formed(&mut self, ids: &[usize]) -> HashMap<usize, String> {
        let group = format!("ranks, {ids:?}");
        while self.lines.iter().filter(|line| line.ends_with(&group)).count() < ids.len() {
            self.lines.push(self.job.line(""));
        }
        let pid = |id| self.lines.iter().find_map(|line| Some(line.split_once(&format!("rank {id} is process "))?.1));
        ids.iter().map(|id| (*id, pid(id).unwrap().into())).collect()
    }

    /// Kills each in turn once the job is at full size again, and then stops it.
    #[track_caller]
    pub fn survives(mut self, size: usize, victims: &[&[usize]]) -> Ended {
        let (mut ids, mut next): (Vec<_>, _) = ((0..size).collect(), size);
        for together in victims {
            let pids = self.formed(&ids);
            for victim in *together {
                send(&pids[victim], Signal::KILL);
                ids.retain(|id| id != victim);
                ids.push(next);
                next += 1;
            }
        }
        self.formed(&ids);
        self.job.signal(Signal::TERM);
        let ended = self.job.finish();
        let ends: Vec<_> = ended.out.lines().filter_map(|line| Some(line.split_once(" ends at ")?.1)).collect();
        assert!(ends.len() == size && ends.iter().all(|end| *end == ends[0]), "{ended:#?}");
        assert!(ends[0].ends_with(&format!("with {size} ranks")) && ended.code == Some(0), "{ended:#?}");
        ended
    }
}

#[test]
fn the_elastic_example_survives_three_kills_and_ends_at_full_size() {
    for place in PLACES {
        let job = Elastic::start(&mut launcher(&format!("-n 4 --restart 3 --tag-output {place}")));
        let ended = job.survives(4, &[&[0], &[2], &[4]]);
        assert!(ended.err.contains("restart 3 of 3") && ended.err.contains("rank 6 has joined in place of rank 4"));
        assert!(ended.out.contains("[6] rank 6 ends at"), "{ended:#?}");
    }
}

#[test]
fn ranks_that_die_together_are_all_replaced() {
    Elastic::start(&mut launcher("-n 4 --restart 20")).survives(4, &[&[0, 1, 2]]);
}

#[test]
fn a_death_after_the_last_restart_ends_the_job_unless_it_is_to_keep_going() {
    for flag in ["", "--keep-going"] {
        let mut elastic = Elastic::start(&mut launcher(&format!("-n 3 --restart 1 {flag}")));
        send(&elastic.formed(&[0, 1, 2])[&1], Signal::KILL);
        send(&elastic.formed(&[0, 2, 3])[&2], Signal::KILL);
        if !flag.is_empty() {
            elastic.formed(&[0, 3]);
            elastic.job.signal(Signal::TERM);
        }
        let ended = elastic.job.finish();
        assert_eq!(ended.code, Some(137));
        assert!(!ended.out.contains("step 2000"));
        ended.failed_with(&["rank 2 failed first"]);
    }
}

#[test]
fn a_job_that_takes_no_newcomer_in_still_ends_and_tells_of_the_death() {
    let rank = as_rank(async |rank: Rank| {
        rank.world().barrier().await?;
        assert!(rank.id() != 1, "a bug");
        rank.world().clone().commit(async |group| group.barrier().await).await
    });
    let ended = run(job_of("-n 3 --restart 5", rank()).env("CONGA_START_TIMEOUT", "1h"));
    ended.failed_with(&["rank 1 failed first", "2 of 3 ranks exited with 0"]);
}

#[test]
fn a_rank_that_fails_before_the_job_has_formed_ends_it() {
    let ended = run(&mut script("-n 2 --restart 5", "[ $CONGA_RANK = 1 ] && exit 7; exec sleep 600"));
    ended.failed_with(&["it had not joined the job, so it is not replaced", "rank 1 failed first"]);
}
