use std::collections::VecDeque;

use super::*;

const SILENCE: Duration = Duration::from_secs(5);

/// Rosters on hosts of their own, whose words arrive at once unless `is_cut`.
struct Job {
    rosters: Vec<Roster>,
    now: Instant,
    sent: Vec<usize>,
    is_done: bool,
}

fn member(host: usize) -> Member {
    Member { host: host as u32, ..Member::default() }
}

impl Job {
    fn new(size: usize) -> Self {
        let (members, now): (Vec<_>, _) = ((0..size).map(member).map(Arc::new).collect(), Instant::now());
        let roster = |id| Roster::new(NodeId(id as u32), (members.clone(), size), Vec::new(), Some(SILENCE));
        Self { rosters: (0..size).map(roster).collect(), now, sent: vec![0; size], is_done: false }
    }

    fn settle(&mut self, is_cut: &impl Fn(usize, usize) -> bool) {
        let mut busy: VecDeque<_> = (0..self.rosters.len()).collect();
        while let Some(from) = busy.pop_front() {
            for effect in std::mem::take(&mut self.rosters[from].effects) {
                self.is_done |= matches!(effect, Effect::Done);
                let Effect::Send(to, message) = effect else { continue };
                self.sent[from] += 1;
                if let Some(roster) = self.rosters.get_mut(to.index()).filter(|_| !is_cut(from, to.index())) {
                    roster.hear(NodeId(from as u32), message, self.now);
                    busy.push_back(to.index());
                }
            }
        }
    }

    fn run(&mut self, ticks: u32, is_cut: impl Fn(usize, usize) -> bool) {
        for _ in 0..ticks {
            self.now += SILENCE / TICKS;
            self.rosters.iter_mut().for_each(|roster| roster.tick(self.now));
            self.settle(&is_cut);
        }
    }

    fn lost(&self, rank: usize) -> Vec<usize> {
        self.rosters[rank].lost.keys().map(|id| id.index()).collect()
    }
}

#[test]
fn traffic_grows_with_the_logarithm_even_if_every_rank_deals_with_every_other() {
    for size in [7, 64, 300] {
        let mut job = Job::new(size);
        job.rosters.iter_mut().for_each(|roster| (0..size).for_each(|id| roster.meet(NodeId(id as u32))));
        job.run(TICKS, |_, _| false);
        job.sent.fill(0);
        job.run(3 * TICKS, |_, _| false);
        // Four words for each watched rank in three ticks: a ping and a check, and the answers to others'.
        let (mean, bound) = (job.sent.iter().sum::<usize>() / size, 4 * TICKS * (size.ilog2() + 1));
        assert!(mean <= bound as usize, "{size} ranks sent {mean} words each");
        assert!((0..size).all(|rank| job.lost(rank).is_empty()));
    }
}

#[test]
fn all_hear_of_a_silent_rank_in_time_and_pass_it_on_a_few_times() {
    let mut job = Job::new(1024);
    job.run(5, |_, _| false);
    job.run(TICKS - 5, |from, to| from == 0 || to == 0);
    assert!((1..1024).all(|rank| job.lost(rank).is_empty()));
    job.sent.fill(0);
    job.run(5, |from, to| from == 0 || to == 0);
    assert!((1..1024).all(|rank| job.lost(rank) == [0]));
    assert!(job.sent[1..].iter().all(|sent| *sent <= 60), "{:?}", job.sent.iter().max());
}

#[test]
fn each_side_of_a_partition_loses_exactly_the_other() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let sides: Vec<_> = (0..random.usize(2..40)).map(|_| random.usize(..3) == 0).collect();
        let mut job = Job::new(sides.len());
        job.run(40 * TICKS, |from, to| sides[from] != sides[to]);
        for (rank, side) in sides.iter().enumerate() {
            assert_eq!(job.lost(rank), (0..sides.len()).filter(|other| sides[*other] != *side).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_rank_that_gave_up_on_its_watcher_is_lost_only_by_those_that_cannot_reach_it() {
    for (apart, lost) in [(&[1, 6][..], &[0, 2, 3, 4, 5][..]), (&[], &[])] {
        let mut job = Job::new(7);
        // Rank 1 never comes to watch rank 0, since rank 6 stands between them.
        job.rosters[6].lose(Loss::unproven(NodeId(0), Departure::dismissal("was silent")), job.now);
        let ticks = if apart.is_empty() { TICKS / 2 } else { 10 * TICKS };
        job.run(ticks, |from, to| apart.contains(&from) != apart.contains(&to));
        assert_eq!(job.lost(1), lost);
    }
}

#[test]
fn a_cut_between_two_ranks_that_deal_with_each_other_is_found() {
    let mut job = Job::new(16);
    job.rosters[0].meet(NodeId(5));
    job.run(TICKS, |_, _| false);
    job.run(2 * TICKS, |from, to| [(0, 5), (5, 0)].contains(&(from, to)));
    assert_eq!((job.lost(0), job.lost(9)), (vec![5], vec![5]));
}

#[test]
fn the_job_does_not_end_before_its_coordinator_has_heard_of_a_newcomer() {
    let mut job = Job::new(2);
    let now = job.now;
    job.rosters[1].admit(NodeId(2), vec![member(2)], now);
    job.rosters[1].effects.clear();
    job.rosters.iter_mut().for_each(|roster| roster.drained(LAST_WAVE, true, now));
    job.settle(&|_, _| false);
    assert!(!job.is_done);
    job.rosters[0].hear(NodeId(1), Wire::Newcomers(NodeId(2), vec![member(2)]), now);
    job.rosters[0].hear(NodeId(2), Wire::Drained { wave: LAST_WAVE, quiet: true, members: 3 }, now);
    job.settle(&|_, _| false);
    assert!(job.is_done);
}

#[test]
fn a_rank_that_all_deal_with_is_not_pinged_by_all() {
    let mut job = Job::new(300);
    job.rosters.iter_mut().for_each(|roster| roster.meet(NodeId(7)));
    job.run(2 * TICKS, |_, _| false);
    job.sent.fill(0);
    job.run(15 * TICKS, |_, _| false);
    assert!(job.sent[7] <= 3 * job.sent[100], "{} words against {}", job.sent[7], job.sent[100]);
}

#[test]
fn the_watchers_of_a_lost_rack_spread_over_the_living() {
    let (Job { mut rosters, now, .. }, rack) = (Job::new(256), 32);
    let mut watchers = vec![0; rosters.len()];
    for roster in &mut rosters[rack as usize..] {
        (0..rack).for_each(|id| roster.lose(Loss::unproven(NodeId(id), Departure::Silent(SILENCE)), now));
        roster.detector.watched.iter().for_each(|id| watchers[id.index()] += 1);
    }
    // Each had eight before.
    assert!(watchers[rack as usize..].iter().all(|count| (1..=16).contains(count)), "{watchers:?}");
}

/// What rank 1 of 3 makes of an agreement that it enters after these losses.
fn alone_after(losses: impl IntoIterator<Item = Loss>) -> Outcome {
    let Job { mut rosters, now, .. } = Job::new(3);
    let roster = &mut rosters[1];
    losses.into_iter().for_each(|loss| roster.lose(loss, now));
    let vote = crate::agreement::Vote { flags: 0, group: 1 };
    roster.agree(|agreements| agreements.enter((0, 1), (0..3).map(NodeId).collect(), vote));
    let outcome = |effect| if let Effect::Agreed(_, outcome) = effect { Some(outcome) } else { None };
    roster.effects.drain(..).find_map(outcome).expect("nobody is left to wait for")
}

#[test]
fn a_rank_loses_its_vote_only_by_a_proof_and_never_in_the_eyes_of_one_that_it_outvoted() {
    let loss = |id, proof: Option<&[u32]>| Loss {
        id: NodeId(id),
        how: Departure::Died,
        proof: proof.map(|outvoted| outvoted.iter().copied().map(NodeId).collect()),
    };
    assert_eq!(alone_after([loss(0, None), loss(2, None)]), Outcome::NoQuorum { reached: 1, of: 3 });
    assert_eq!(alone_after([loss(0, Some(&[1])), loss(2, Some(&[]))]), Outcome::NoQuorum { reached: 1, of: 2 });
    let proven_late = [loss(0, None), loss(2, None), loss(0, Some(&[2]))];
    assert!(matches!(alone_after(proven_late), Outcome::Decided(_)));
}
