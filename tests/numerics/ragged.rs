//! Collectives that learn their counts.

use conga::Ragged;

use crate::{assert_says, config, lanes, on_each};

fn block(from: usize, to: usize) -> Vec<[u32; 3]> {
    (0..[0, 1, 7, 30_001][(from + 2 * to) % 4]).map(|index| [from as u32, to as u32, index]).collect()
}

#[test]
fn each_rank_gets_the_blocks_that_were_meant_for_it() {
    on_each(lanes(), 5, async |rank| {
        let (world, me) = (rank.world(), rank.id());
        let outgoing = [0, 1, 2, 3, 4].map(|to| block(me, to));
        let routed = Ragged::all_to_all(world, outgoing.concat(), &outgoing.each_ref().map(Vec::len));
        let (all, gathered) = (Ragged::all_gather(world, block(me, 0)), Ragged::gather(world, block(me, 1), 3));
        assert!(gathered.await?.blocks().eq((0..if me == 3 { 5 } else { 0 }).map(|from| block(from, 1))));
        assert!(all.await?.blocks().eq((0..5).map(|from| block(from, 0))));
        assert!(routed.await?.blocks().eq((0..5).map(|from| block(from, me))));
        Ok(())
    });
}

#[test]
fn one_ranks_wrong_counts_or_type_fail_the_call_on_all() {
    on_each([config()], 3, async |rank| {
        let (group, is_odd) = (rank.world().split(0, 0).await?, rank.id() == 1);
        let routed = Ragged::all_to_all(&group, vec![0u8; 3], &[1, 1, 1 + usize::from(is_odd)]).await;
        assert_says(routed.unwrap_err(), &["the counts add up to 4"]);
        let group = rank.world().split(0, 0).await?;
        let gathered = match is_odd {
            true => Ragged::all_gather(&group, 1f32).await.map(drop),
            false => Ragged::all_gather(&group, 1u32).await.map(drop),
        };
        assert_says(gathered.unwrap_err(), &["f32", "u32"]);
        Ok(())
    });
}
