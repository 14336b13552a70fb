//! Every algorithm, in every form, against serial answers.

use conga::choreography::{Builtin, Choreography, builtins};
use conga::prelude::*;
use conga::{Algorithm, Collective, Element, ReduceOp, bf16, f16};

use crate::{lanes, on_each, on_each_lane, protocols};

/// Small whole numbers that differ by rank and place, whose sums and products every type holds exactly.
fn number(op: ReduceOp, rank: usize, index: usize) -> i64 {
    let noise = ((rank * 7919 + index + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    (if op == Product { 1 + noise % 3 / 2 * u64::from(rank < 6) } else { noise % 15 }) as i64
}

/// The serial answer for one rank's output, as a total and what it is divided by. `None` where it is not written.
fn serial(
    collective: Collective,
    op: ReduceOp,
    [me, ranks, root, len]: [usize; 4],
    index: usize,
) -> Option<(i64, i64)> {
    let (from, index) = match collective {
        Collective::Reduce | Collective::Gather if me != root => return None,
        Collective::AllReduce | Collective::Reduce => (0..ranks, index),
        Collective::ReduceScatter => (0..ranks, me * len + index),
        Collective::Scan => (0..me + 1, index),
        Collective::ExclusiveScan => (0..me.max(1), index),
        Collective::Broadcast => (root..root + 1, index),
        Collective::Scatter => (root..root + 1, me * len + index),
        Collective::AllToAll => (index / len..index / len + 1, me * len + index % len),
        _ => (index / len..index / len + 1, index % len),
    };
    let divisor = if op == ReduceOp::Average { from.len() as i64 } else { 1 };
    let total = from.map(|rank| number(op, rank, index)).reduce(|a, b| match op {
        Product => a * b,
        Min => a.min(b),
        Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
        _ => a + b,
    });
    Some((total?, divisor))
}

async fn apart<T: Element>(
    group: &Group,
    collective: Collective,
    op: ReduceOp,
    root: usize,
    input: Vec<T>,
    output: Vec<T>,
) -> conga::Result<(Vec<T>, Vec<T>)> {
    match collective {
        Collective::AllReduce => group.all_reduce_into(input, output, op).await,
        Collective::Reduce => group.reduce_into(input, output, op, root).await,
        Collective::ReduceScatter => group.reduce_scatter_into(input, output, op).await,
        Collective::Scan => group.scan_into(input, output, op).await,
        Collective::ExclusiveScan => group.exclusive_scan_into(input, output, op).await,
        Collective::Broadcast => group.broadcast_into(input, output, root).await,
        Collective::Gather => group.gather_into(input, output, root).await,
        Collective::AllGather => group.all_gather_into(input, output).await,
        Collective::Scatter => group.scatter_into(input, output, root).await,
        Collective::AllToAll => group.all_to_all_into(input, output).await,
        _ => group.barrier().await.map(|()| (input, Vec::new())),
    }
}

/// `make` gives the quotient of two whole numbers in the type.
async fn check<T: Element>(
    group: &Group,
    builtin: &Builtin,
    random: &mut fastrand::Rng,
    make: fn(i64, i64) -> T,
) -> conga::Result<()> {
    let (collective, me, ranks) = (builtin.collective(), group.rank(), group.size());
    let ops: Vec<_> = ReduceOp::ALL.iter().copied().filter(|op| op.supports(T::DATA_TYPE)).collect();
    let (op, root) = (ops[random.usize(..ops.len())], random.usize(..ranks));
    let most =
        [2, ranks + 2, 3000, 3000, 1_500_000 / size_of::<T>() / collective.blocks(ranks).into_iter().max().unwrap()];
    let most = most[random.usize(..most.len())];
    let len = random.usize(..most);
    let [inputs, outputs] = collective.blocks(ranks).map(|blocks| blocks * len);
    let input: Vec<_> = (0..inputs).map(|index| make(number(op, me, index), 1)).collect();
    let (kept, output) = apart(group, collective, op, root, input.clone(), vec![make(99, 1); outputs]).await?;
    let expected = |index| {
        serial(collective, op, [me, ranks, root, len], index)
            .map_or(make(99, 1), |(total, divisor)| make(total, divisor))
    };
    let wrong = output.iter().enumerate().position(|(index, found)| *found != expected(index));
    assert!(
        kept == input && wrong.is_none(),
        "{collective} {} of {len} × {} by {op} on {ranks}: {wrong:?}",
        builtin.name(),
        T::DATA_TYPE
    );
    Ok(())
}

#[test]
fn a_seeded_grid_of_algorithms_types_ops_ranks_lengths_and_lanes_is_exact() {
    let configs = lanes().chain(protocols()).chain(lanes());
    for (seed, (config, ranks)) in configs.zip([1, 2, 3, 4, 5, 6, 7, 8, 7, 3, 2, 5]).enumerate() {
        on_each([config], ranks, async move |rank| {
            let mut random = fastrand::Rng::with_seed(seed as u64);
            for builtin in builtins().flat_map(|each| [each; 3]) {
                let group = rank.world().with_algorithm(&Algorithm::named(builtin.name()));
                macro_rules! one_of {
                    ($($index:pat => $make:expr),*) => {
                        match random.usize(..10) { $($index => Box::pin(check(&group, builtin, &mut random, $make)).await?,)* }
                    };
                }
                one_of!(
                    0 => |a, b| a as f32 / b as f32, 1 => |a, b| a as f64 / b as f64,
                    2 => |a, b| f16::from_f32(a as f32 / b as f32), 3 => |a, b| bf16::from_f32(a as f32 / b as f32),
                    4 => |a, b| (a / b) as i8, 5 => |a, b| (a / b) as i32, 6 => |a, b| a / b,
                    7 => |a, b| (a / b) as u8, 8 => |a, b| (a / b) as u32, _ => |a, b| (a / b) as u64
                );
            }
            Ok(())
        });
    }
}

fn value(rank: usize, block: usize, index: usize) -> u64 {
    (((rank << 48) + (block << 32) + index) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn block(rank: usize, block: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| value(rank, block, index)).collect()
}

fn total(ranks: usize, block: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| (0..ranks).fold(0u64, |sum, rank| sum.wrapping_add(value(rank, block, index)))).collect()
}

#[test]
fn every_algorithm_works_in_place_on_shared_memory() {
    on_each(lanes().take(1).chain(lanes().last()).chain(protocols()), 5, async |rank| {
        let (me, root) = (rank.id(), 3);
        for (builtin, len) in builtins().flat_map(|each| [(each, 3), (each, 40_001)]) {
            let (group, collective) =
                (rank.world().with_algorithm(&Algorithm::named(builtin.name())), builtin.collective());
            let blocks = if collective.is_in_place() { 1 } else { 5 };
            let mut buffer = rank.alloc(blocks * len)?;
            buffer.copy_from_slice(&(0..blocks).flat_map(|each| block(me, each, len)).collect::<Vec<_>>());
            let buffer = match collective {
                Collective::AllReduce => group.all_reduce(buffer, Sum).await,
                Collective::Reduce => group.reduce(buffer, Sum, root).await,
                Collective::ReduceScatter => group.reduce_scatter_in_place(buffer, Sum).await,
                Collective::Scan => group.scan(buffer, Sum).await,
                Collective::ExclusiveScan => group.exclusive_scan(buffer, Sum).await,
                Collective::Broadcast => group.broadcast(buffer, root).await,
                Collective::Gather => group.gather_in_place(buffer, root).await,
                Collective::AllGather => group.all_gather_in_place(buffer).await,
                Collective::Scatter => group.scatter_in_place(buffer, root).await,
                Collective::AllToAll => group.all_to_all_in_place(buffer).await,
                _ => continue,
            }?;
            let expected = |each| match collective {
                Collective::AllReduce => total(5, 0, len),
                Collective::Reduce if me == root => total(5, 0, len),
                Collective::ReduceScatter if each == me => total(5, me, len),
                Collective::Scan => total(me + 1, 0, len),
                Collective::ExclusiveScan if me > 0 => total(me, 0, len),
                Collective::Broadcast => block(root, 0, len),
                Collective::Gather if me == root => block(each, each, len),
                Collective::AllGather => block(each, each, len),
                Collective::Scatter if each == me => block(root, me, len),
                Collective::AllToAll => block(each, me, len),
                _ => block(me, each, len),
            };
            assert!(
                buffer.iter().copied().eq((0..blocks).flat_map(expected)),
                "{collective} {} of {len}",
                builtin.name()
            );
        }
        Ok(())
    });
}

#[test]
fn every_algorithm_takes_counts_that_vary() {
    for (config, ranks) in lanes().zip([5, 1, 2, 3, 6]) {
        on_each([config], ranks, async move |rank| {
            let (me, root, mut random) = (rank.id(), ranks / 2, fastrand::Rng::with_seed(ranks as u64));
            for (builtin, most) in
                builtins().filter(|each| !each.collective().is_in_place()).flat_map(|each| [(each, 4), (each, 150_000)])
            {
                let group = rank.world().with_algorithm(&Algorithm::named(builtin.name()));
                let matrix: Vec<Vec<_>> = (0..ranks)
                    .map(|_| (0..ranks).map(|_| random.usize(..most) * random.usize(..3) / 2).collect())
                    .collect();
                let (counts, room) = (&matrix[0], |counts: &[usize]| vec![0; counts.iter().sum()]);
                let all = |rank: &dyn Fn(usize) -> [usize; 2], counts: &[usize]| {
                    (0..ranks).flat_map(|each| block(rank(each)[0], rank(each)[1], counts[each])).collect::<Vec<_>>()
                };
                let (own, mine) = (block(me, 0, counts[me]), all(&|each| [me, each], counts));
                let ((_, found), expected) = match builtin.collective() {
                    Collective::Gather if me != root => (group.gather_varied(own, vec![], counts, root).await?, vec![]),
                    Collective::Gather => {
                        (group.gather_varied(own, room(counts), counts, root).await?, all(&|each| [each, 0], counts))
                    }
                    Collective::AllGather => {
                        (group.all_gather_varied(own, room(counts), counts).await?, all(&|each| [each, 0], counts))
                    }
                    Collective::Scatter => {
                        (group.scatter_varied(mine, own, counts, root).await?, block(root, me, counts[me]))
                    }
                    Collective::ReduceScatter => {
                        (group.reduce_scatter_varied(mine, own, counts, Sum).await?, total(ranks, me, counts[me]))
                    }
                    _ => {
                        let (sent, taken) = (&matrix[me], matrix.iter().map(|row| row[me]).collect::<Vec<_>>());
                        (
                            group.all_to_all_varied(all(&|each| [me, each], sent), room(&taken), sent, &taken).await?,
                            all(&|each| [each, me], &taken),
                        )
                    }
                };
                assert!(found == expected, "{} {} with {matrix:?}", builtin.collective(), builtin.name());
            }
            Ok(())
        });
    }
}

#[test]
fn forms_that_make_their_own_output_and_lists_of_buffers() {
    on_each(lanes(), 3, async |rank| {
        let (world, me) = (rank.world(), rank.id() as u8);
        assert_eq!(world.gather([me, 9], 1).await?, if me == 1 { vec![0, 9, 1, 9, 2, 9] } else { vec![] });
        assert_eq!(world.scatter(if me == 2 { vec![5, 6, 7] } else { vec![] }, 1, 2).await?, [5 + me]);
        assert_eq!(world.all_to_all([me, 10 + me, 20 + me]).await?, [0, 1, 2].map(|from| 10 * me + from));
        let lens = [0, 1, 70_001, 5, 0];
        let buffers = lens.iter().enumerate().map(|(each, len)| block(rank.id(), each, *len)).collect();
        assert!(
            world
                .all_reduce_many(buffers, Sum)
                .await?
                .into_iter()
                .eq(lens.iter().enumerate().map(|(each, len)| total(3, each, *len)))
        );
        assert!(world.all_reduce_many(Vec::<Vec<f32>>::new(), Sum).await?.is_empty());
        Ok(())
    });
}

#[conga::message]
#[derive(Clone, Debug, PartialEq)]
struct Report {
    words: Vec<String>,
    tensor: Attachment,
}

#[test]
fn typed_values_are_broadcast_and_gathered() {
    on_each(lanes(), 3, async |rank| {
        let report = |rank: usize| Report {
            words: vec![format!("rank {rank}"); rank * 1000],
            tensor: vec![rank as u8; rank * 200_001].into(),
        };
        let (world, mine, all) = (rank.world(), report(rank.id()), (0..3).map(report).collect::<Vec<_>>());
        // They keep their places in the order of calls, although each has two halves.
        let (spread, between, gathered, everywhere) = futures::try_join!(
            world.broadcast_message((rank.id() == 2).then_some(&mine), 2),
            world.all_reduce([1u8], Sum),
            world.gather_messages(&mine, 1),
            world.all_gather_messages(&mine),
        )?;
        assert!(spread == all[2] && between == [3] && everywhere == all);
        assert!(gathered == all[..if rank.id() == 1 { 3 } else { 0 }]);
        let mixed = if rank.id() == 0 {
            world.all_gather_messages(&1u64).await.map(drop)
        } else {
            world.all_gather_messages(&1f64).await.map(drop)
        };
        crate::assert_says(mixed.unwrap_err(), &["passed another type"]);
        Ok(())
    });
}

#[test]
fn counts_and_lengths_that_do_not_agree_are_named_on_every_rank() {
    type Call = fn(Group) -> futures::future::BoxFuture<'static, conga::Result<()>>;
    use futures::{FutureExt, TryFutureExt};
    let cases: [(Call, &str); 3] = [
        (
            |world| world.all_to_all(vec![0u8; 6 + world.rank() / 2]).map_ok(drop).boxed(),
            "the input holds 7 elements, but 3 blocks of 2 make 6",
        ),
        (
            |world| world.all_gather_varied([0u8], [0; 3], &[1, 1]).map_ok(drop).boxed(),
            "there are 2 counts for 3 ranks",
        ),
        (
            |world| {
                let counts = if world.rank() == 1 { [0, 1, 2] } else { [1; 3] };
                world.all_gather_varied([0u8], [0; 3], &counts).map_ok(drop).boxed()
            },
            "passed counts of u8",
        ),
    ];
    for (call, cause) in cases {
        on_each(lanes().take(1), 3, async move |rank| {
            crate::assert_says(call(rank.world().clone()).await.unwrap_err(), &[cause]);
            Ok(())
        });
    }
}

#[test]
fn a_rank_that_is_sent_another_count_than_it_expects_fails_and_so_do_the_others_by_their_next_call() {
    for algorithm in [None, Some(Algorithm::named("bruck"))] {
        on_each_lane(3, async move |rank| {
            let world = algorithm.as_ref().map_or(rank.world().clone(), |each| rank.world().with_algorithm(each));
            let expected = if rank.id() == 1 { [2, 1, 0] } else { [1; 3] };
            let mut outcome = world.all_to_all_varied([0u8; 3], [0; 3], &[1; 3], &expected).await.map(drop);
            if rank.id() != 1 && outcome.is_ok() {
                outcome = rank.world().barrier().await;
            }
            crate::assert_says(outcome.unwrap_err(), &["rank 0 sends 1 elements to rank 1, which expects 2"]);
            Ok(())
        });
    }
}

#[test]
fn pairs_exchange_very_different_counts_exactly() {
    on_each_lane(3, async |rank| {
        // From nothing to more slices than there are channels.
        let count = |from: usize, to: usize| [[3, 0, 1_100_003], [70_001, 5, 1], [0, 33_000, 200_000]][from][to];
        let block = |from: usize, to: usize| (0..count(from, to)).map(move |index| (index * 9 + from * 3 + to) as u64);
        let (me, all) = (rank.id(), [0, 1, 2]);
        let (sent, expected) = (all.map(|to| count(me, to)), all.map(|from| count(from, me)));
        for _ in 0..2 {
            let (input, output) =
                ((0..3).flat_map(|to| block(me, to)).collect::<Vec<_>>(), vec![0; expected.iter().sum()]);
            let (_, output) = rank.world().all_to_all_varied(input, output, &sent, &expected).await?;
            assert!(output.into_iter().eq((0..3).flat_map(|from| block(from, me))));
        }
        Ok(())
    });
}

#[test]
fn calls_with_more_slices_than_channels_are_exact() {
    const LEN: usize = 3_300_001;
    on_each_lane(3, async |rank| {
        let given = |rank: usize| (0..LEN as u64).map(move |index| index * 5 + rank as u64);
        let sums = rank.world().all_reduce(given(rank.id()).collect::<Vec<_>>(), Sum).await?;
        assert!(sums.into_iter().eq((0..LEN as u64).map(|index| index * 15 + 3)));
        assert!(rank.world().broadcast(given(rank.id()).collect::<Vec<_>>(), 1).await?.into_iter().eq(given(1)));
        Ok(())
    });
}
