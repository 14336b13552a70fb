//! A team's exchange by rounds.

use conga::prelude::*;
use conga::{Interruption, Team};

use crate::{assert_says, on_each_lane};

#[conga::message]
struct Nothing;

struct Idle;

#[conga::actor]
impl Idle {
    fn nothing(&mut self, _: Nothing) {}

    fn interrupted(&mut self, _: Interruption) {}
}

async fn team(rank: &Rank) -> conga::Result<Team<Idle>> {
    Ok(rank.world().spawn(|_, _| Idle).await?.1)
}

/// Up to three values, to any of five members.
fn sent(round: u64, from: usize) -> Vec<(usize, String)> {
    let mut random = fastrand::Rng::with_seed(round * 10 + from as u64);
    let text = |place, len| format!("{round}.{from}.{place}").repeat(len);
    (0..random.usize(..4)).map(|place| (random.usize(..5), text(place, 1 << random.usize(..16)))).collect()
}

#[test]
fn each_round_gives_what_was_sent_in_it_however_far_ahead_a_member_is() {
    on_each_lane(5, async |rank| {
        let (team, me) = (team(&rank).await?, rank.id());
        let begin = |round| team.exchange(sent(round, me));
        let mut early: Vec<_> = (0..if me == 3 { 12 } else { 0 }).rev().map(|_| None).collect();
        early.iter_mut().zip(0..).for_each(|(slot, round)| *slot = Some(begin(round)));
        for round in 0..12 {
            let arrived = early.get_mut(round as usize).and_then(Option::take).unwrap_or_else(|| begin(round)).await?;
            let to_me =
                |from| sent(round, from).into_iter().filter(|(to, _)| *to == me).map(move |(_, text)| (from, text));
            assert!(arrived == (0..5).flat_map(to_me).collect::<Vec<_>>());
        }
        Ok(())
    });
}

#[test]
fn a_round_with_a_wrong_member_or_type_fails_on_all() {
    conga::local(3, async |rank| {
        let to = if rank.id() == 1 { 3 } else { 0 };
        let (first, second) = (team(&rank).await?, team(&rank).await?);
        assert_says(first.exchange([(to, 1u8)]).await.unwrap_err(), &["no rank 3 among 3"]);
        let mixed = match rank.id() {
            2 => second.exchange([(0, 1i32)]).await.map(drop),
            _ => second.exchange([(0, 1u32)]).await.map(drop),
        };
        assert_says(mixed.unwrap_err(), &["another type"]);
        Ok(())
    })
    .unwrap();
}
