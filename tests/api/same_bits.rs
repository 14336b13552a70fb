//! A job gives the same bits in every run, whatever its links were measured to cost.

use conga::choreography::Order;
use conga::prelude::*;
use conga::protocols::Gossip;
use conga::{Collective, Config, UserOp};

/// From links on which only latency counts to links on which only bandwidth does.
const COSTS: [&str; 3] = ["shm=5000us+900GB/s", "shm=1us+5GB/s", "shm=1ns+0.001GB/s"];

/// Of so many magnitudes that another order gives another sum.
fn floats(rank: usize, len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..len).map(|_| (random.f32() - 0.5) * 2f32.powi(random.i32(-8..8))).collect()
}

fn bits(floats: Vec<f32>) -> Vec<u32> {
    floats.into_iter().map(f32::to_bits).collect()
}

#[test]
fn costs_do_not_change_a_reduction() {
    for ranks in [2, 5] {
        let run = |costs| {
            let results = Config::new().measure(false).costs(costs).local(ranks, async |rank| {
                let (world, mut results) = (rank.world(), Vec::new());
                let add = UserOp::new("add", |total: &mut f32, next: &f32| *total += next).commutative();
                for len in [3, 2048, 70_001] {
                    let mine = || floats(rank.id(), len);
                    results.push(bits(world.all_reduce(mine(), Sum).await?));
                    results.push(bits(world.all_reduce(mine(), Max).await?));
                    results.push(bits(world.all_reduce(mine(), add.clone()).await?));
                    results.push(bits(world.reproducible().all_reduce(mine(), Sum).await?));
                    results.push(bits(world.scan(mine(), Sum).await?));
                    results.push(bits(world.reduce_scatter(floats(rank.id(), len * rank.size()), Sum).await?));
                    let reduced = world.reduce(mine(), Sum, 1).await?;
                    results.extend((rank.id() == 1).then(|| bits(reduced)));
                }
                Ok(results)
            });
            results.unwrap()
        };
        let first = run(COSTS[0]);
        COSTS[1..].iter().for_each(|costs| assert!(run(costs) == first, "{ranks} ranks with {costs}"));
    }
}

/// Without this, the test above would show nothing.
#[test]
fn those_costs_do_change_the_algorithm_where_it_is_free() {
    let chosen = |costs| {
        let names = Config::new().measure(false).costs(costs).local(5, async |rank| {
            let node = conga::__private::node(&rank);
            let chosen = node.groups.world.model().choose(Collective::AllReduce, 4 * 70_001, Order::Any, false);
            Ok(format!("{:?}", chosen?))
        });
        names.unwrap().remove(0)
    };
    assert_ne!(chosen(COSTS[0]), chosen(COSTS[2]));
}

#[test]
fn gossip_ends_with_the_same_bits_however_it_went() {
    let run = |steps: usize| {
        let means = conga::local(3, async move |rank| {
            // The sum keeps the small value only if that is added last.
            let gossip = Gossip::start(rank.world(), vec![[1e20, -1e20, 3.0][rank.id()]; 5]).await?;
            for _ in 0..steps * (rank.id() + 1) {
                gossip.step().await?;
            }
            gossip.finish().await.map(bits)
        });
        means.unwrap()
    };
    assert_eq!(run(0), run(7));
}
