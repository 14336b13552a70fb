//! Users' operations, locations and reproducible mode.

use conga::choreography::{Choreography, builtins};
use conga::prelude::*;
use conga::{Algorithm, Collective, Located, UserOp, bf16};

use crate::{assert_says, lanes, on_each, on_each_lane};

/// Composes the maps x ↦ a·x + b, which is associative but does not commute.
fn compose([a, b]: &mut [u64; 2], &[c, d]: &[u64; 2]) {
    (*a, *b) = (a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d));
}

fn map(rank: usize, index: usize) -> [u64; 2] {
    [(2 * (rank * 31 + index) + 3) as u64, (rank * rank + index) as u64]
}

#[test]
fn an_operation_that_does_not_commute_is_applied_in_rank_order_or_refused() {
    for (config, ranks) in lanes().zip([7, 2, 3, 6, 5]) {
        on_each([config], ranks, async move |rank| {
            let reducing =
                builtins().filter(|each| each.collective().reduces() && each.collective() != Collective::Barrier);
            let choices = reducing.flat_map(|each| [(each.collective(), Some(each.name())), (each.collective(), None)]);
            for ((collective, name), len) in choices.flat_map(|choice| [(choice, 1), (choice, 20_001)]) {
                // A refusal revokes its group.
                let (group, op, me) = (rank.world().split(0, 0).await?, UserOp::new("compose", compose), rank.id());
                let group = name.map_or(group.clone(), |name| group.with_algorithm(&Algorithm::named(name)));
                let mine = |len: usize| (0..len).map(|index| map(me, index)).collect::<Vec<_>>();
                let (result, folded, first) = match collective {
                    Collective::AllReduce => (group.all_reduce(mine(len), op).await, 0..ranks, 0),
                    Collective::Reduce => {
                        (group.reduce(mine(len), op, 1).await, if me == 1 { 0..ranks } else { me..me + 1 }, 0)
                    }
                    Collective::ReduceScatter => {
                        (group.reduce_scatter(mine(len * ranks), op).await, 0..ranks, me * len)
                    }
                    Collective::Scan => (group.scan(mine(len), op).await, 0..me + 1, 0),
                    _ => (group.exclusive_scan(mine(len), op).await, 0..me.max(1), 0),
                };
                if name.is_some_and(|name| name.contains("ring") || name.contains("tree") || name == "hierarchy") {
                    assert_says(result.unwrap_err(), &["needs rank order"]);
                    continue;
                }
                let serial = |index| {
                    folded
                        .clone()
                        .map(|rank| map(rank, index))
                        .reduce(|mut total, next| (compose(&mut total, &next), total).1)
                };
                assert!(
                    result?.into_iter().map(Some).eq((first..first + len).map(serial)),
                    "{collective} by {name:?} on {ranks}"
                );
            }
            Ok(())
        });
    }
}

#[test]
fn ranks_that_finish_a_scan_and_drop_its_group_fail_no_later_rank() {
    on_each(lanes().take(1), 5, async |rank| {
        for algorithm in builtins().filter(|each| each.collective() == Collective::Scan) {
            let group = rank.world().split(0, 0).await?.with_algorithm(&Algorithm::named(algorithm.name()));
            // Rank 2 hears of rank 0's drop before it sends to rank 4, which then waits long enough to probe it.
            tokio::time::sleep(std::time::Duration::from_millis([0, 0, 100, 700, 200][rank.id()])).await;
            assert_eq!(group.scan([1], Sum).await?, [rank.id() as u32 + 1]);
        }
        Ok(())
    });
}

#[test]
fn a_panic_in_an_operation_or_another_operation_fails_every_rank() {
    on_each(lanes().take(1), 3, async |rank| {
        let (first, second) = futures::try_join!(rank.world().split(0, 0), rank.world().split(0, 0))?;
        let explosive = UserOp::new("explosive", |_: &mut u8, _| panic!("too much"));
        assert_says(first.all_reduce([1u8], explosive).await.unwrap_err(), &["the operation panicked: too much"]);
        let named = UserOp::new(["one", "other"][rank.id() / 2], |total: &mut u8, next| *total |= next).commutative();
        assert_says(
            second.all_reduce([1u8], named).await.unwrap_err(),
            &["rank 2 passed an operation or element of its own"],
        );
        Ok(())
    });
}

#[test]
fn min_and_max_keep_the_lowest_location_of_the_winner() {
    on_each_lane(4, async |rank| {
        let rows = [[5.0, -1.0, 7.0, -1.0], [0.0, -0.0, 0.0, -0.0], [1.0, f32::NAN, f32::NAN, 9.0], [2.0; 4]];
        let mine: Vec<_> =
            (0..20_000).map(|index| Located::new(rows[index % 4][rank.id()], 100 - rank.id() as u64)).collect();
        for (op, winners) in [(Min, [3, 3, 2, 3]), (Max, [2, 2, 2, 3])] {
            for (index, found) in rank.world().all_reduce(mine.clone(), op).await?.into_iter().enumerate() {
                let winner = winners[index % 4];
                assert_eq!(
                    (found.value().to_bits(), found.location()),
                    (rows[index % 4][winner].to_bits(), 100 - winner as u64)
                );
            }
        }
        let signed = rank.world().scan([Located::new(1 - rank.id() as i8 % 3, rank.id() as u64)], Min).await?;
        assert_eq!(signed, [[Located::new(1, 0)], [Located::new(0, 1)], [Located::new(-1, 2)]][rank.id().min(2)]);
        assert_says(
            rank.world().all_reduce(signed, Sum).await.unwrap_err(),
            &["sum is not defined on located numbers"],
        );
        Ok(())
    });
}

#[test]
fn reproducible_mode_gives_the_bits_of_a_serial_loop_at_any_size() {
    let inexact = |rank: usize, len: usize| {
        let mut random = fastrand::Rng::with_seed(rank as u64);
        (0..len).map(|_| (random.f32() - 0.5) * 10f32.powi(random.i32(-6..6))).collect::<Vec<_>>()
    };
    on_each_lane(6, async move |rank| {
        let (world, all) = (rank.world().reproducible(), (0..6).map(|rank| inexact(rank, 1000)).collect::<Vec<_>>());
        let serial = |ranks: usize, narrow: fn(f32) -> f32| {
            let sum =
                |index: usize| all[..ranks].iter().map(|values| narrow(values[index])).reduce(|a, b| a + b).unwrap();
            (0..1000).map(|index| narrow(sum(index)).to_bits()).collect::<Vec<_>>()
        };
        let bits = |values: &[f32]| values[..1000].iter().map(|value| value.to_bits()).collect::<Vec<_>>();
        for len in [1000, 1_000_002] {
            let mine = inexact(rank.id(), len);
            assert!(bits(&world.all_reduce(mine.clone(), Sum).await?) == serial(6, |x| x));
            assert!(bits(&world.scan(mine.clone(), Sum).await?) == serial(rank.id() + 1, |x| x));
            let halves = world.reduce(mine.iter().copied().map(bf16::from_f32).collect::<Vec<_>>(), Sum, 4).await?;
            let halves: Vec<_> = halves[..1000].iter().map(|half| half.to_f32()).collect();
            assert!(rank.id() != 4 || bits(&halves) == serial(6, |x| bf16::from_f32(x).to_f32()));
        }
        Ok(())
    });
}
