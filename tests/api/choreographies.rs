//! Users' own choreographies, running.

use conga::ReduceOp::Average;
use conga::choreography::*;
use conga::prelude::*;
use conga::{Algorithm, Collective, Error};

use crate::common::ring::Ring;
use crate::{assert_says, lanes, on_each, protocols};

fn values(rank: usize, len: usize) -> Vec<f64> {
    (0..len).map(|index| (index * 10 + rank * 5) as f64).collect()
}

#[test]
fn a_users_ring_sums_and_averages_in_place_and_apart() {
    on_each(lanes().chain(protocols()), 5, async |rank| {
        let ring = rank.world().with_algorithm(&Algorithm::new(Ring { slip: false }));
        for len in [0, 3, 200_003] {
            let mut shared = rank.alloc(len)?;
            shared.copy_from_slice(&values(rank.id(), len));
            assert!(
                ring.all_reduce(shared, Sum).await?.iter().copied().eq(values(2, len).iter().map(|mean| mean * 5.0))
            );
            assert!(
                ring.all_reduce_into(values(rank.id(), len), vec![0.0; len], Average).await?
                    == (values(rank.id(), len), values(2, len))
            );
        }
        Ok(())
    });
}

#[test]
fn a_wrong_choreography_never_runs() {
    on_each(lanes().take(1), 3, async |rank| {
        let error = rank
            .world()
            .with_algorithm(&Algorithm::new(Ring { slip: true }))
            .all_reduce([1u8; 3], Sum)
            .await
            .unwrap_err();
        assert!(matches!(error, Error::Unverified { .. } | Error::Collective { .. }));
        assert_says(error, &["\"my ring\" is wrong on 3 ranks: rank 0, ", "output(0, 2) lacks input("]);
        Ok(())
    });
}

/// Each rank gets the sum of its left neighbour's second block and its right neighbour's first.
struct Halo;

impl Halo {
    fn sources(rank: usize, n: usize) -> [(usize, usize); 2] {
        [((rank + n - 1) % n, 1), ((rank + 1) % n, 0)]
    }
}

impl Choreography for Halo {
    fn name(&self) -> &str {
        "halo"
    }

    fn collective(&self) -> Collective {
        Collective::Custom
    }

    fn custom(&self, shape: &Shape) -> Option<Custom> {
        Some(
            (0..shape.ranks())
                .fold(Custom::new(2, 1), |custom, rank| custom.promise((rank, 0), Self::sources(rank, shape.ranks()))),
        )
    }

    fn describe(&self, script: &mut Script) {
        let n = script.ranks();
        script.round(|steps, rank| {
            steps.reduce(Self::sources(rank, n).map(|(from, block)| input(from, block)), output(rank, 0))
        });
    }
}

#[test]
fn a_custom_collective_computes_what_it_promised() {
    on_each(lanes(), 5, async |rank| {
        let (len, halo) = (70_001, Algorithm::new(Halo));
        let (_, sums) = rank.world().custom(&halo, values(rank.id(), 2 * len), vec![0.0; len], Sum).await?;
        let [left, right] =
            Halo::sources(rank.id(), 5).map(|(from, block)| values(from, 2 * len).split_off(block * len));
        assert!(sums.into_iter().eq(left.iter().zip(right).take(len).map(|(a, b)| a + b)));
        Ok(())
    });
}

#[test]
fn exported_schedules_run_at_counts_that_do_not_divide_evenly() {
    on_each(lanes().take(1).chain(protocols().last()), 6, async |rank| {
        for each in builtins().filter(|each| each.collective() == Collective::AllReduce) {
            let xml = to_msccl(each, &Shape::on_hosts([0, 0, 1, 1, 2, 2]))?;
            let imported = rank.world().with_algorithm(&Algorithm::new(Msccl::parse(xml.as_bytes())?));
            for len in [5, 100_003] {
                let mut shared = rank.alloc(len)?;
                shared.copy_from_slice(&values(2 * rank.id(), len));
                assert!(*imported.all_reduce(shared, Average).await? == values(5, len), "{}", each.name());
            }
        }
        Ok(())
    });
}
