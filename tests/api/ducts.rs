//! Ducts. No rank's thread awaits anything while values flow.

use conga::window::{DuctKind, Ducts, Topology};
use conga::{Config, Rank};

use crate::memory::drains;
use crate::{assert_says, on_each, on_each_lane};

const PUTS: u64 = 3000;
/// Several cache lines, all of which hold the same number.
type Value = [u64; 37];

/// Puts 1, 2, … while it reads, and reads on until every put is accounted for. Gives what each outlet took.
fn exchange(ducts: &mut Ducts<Value>) -> Vec<Vec<u64>> {
    let mut taken = vec![Vec::new(); ducts.outlets.len()];
    for number in 1.. {
        for inlet in ducts.inlets.iter_mut().filter(|_| number <= PUTS) {
            inlet.put(&[number; 37]).unwrap();
        }
        for (outlet, taken) in ducts.outlets.iter_mut().zip(&mut taken).filter(|_| number % 3 == 0) {
            taken.extend(outlet.take().inspect(|value| assert_eq!(*value, [value[0]; 37])).map(|value| value[0]));
            std::thread::yield_now();
        }
        if number >= PUTS && ducts.outlets.iter().all(|outlet| outlet.received() + outlet.missed() == PUTS) {
            break;
        }
    }
    taken
}

#[test]
fn values_are_whole_and_in_order_and_every_put_is_accounted_for() {
    on_each_lane(3, async |rank| {
        for duct in [DuctKind::Latest, DuctKind::Bounded(5), DuctKind::Accumulating] {
            let mut ducts = rank.world().ducts("ring", duct, &Topology::ring()).await?;
            for (taken, outlet) in exchange(&mut ducts).into_iter().zip(&ducts.outlets) {
                if duct == DuctKind::Accumulating {
                    assert_eq!((taken.iter().sum(), outlet.missed()), ((1..=PUTS).sum::<u64>(), 0));
                    continue;
                }
                assert!(taken.is_sorted_by(|a, b| a < b) && taken.len() as u64 == outlet.received());
                assert!(if duct == DuctKind::Latest {
                    taken.last() == Some(&PUTS)
                } else {
                    taken[..5] == [1, 2, 3, 4, 5]
                });
            }
        }
        drains(&rank).await;
        Ok(())
    });
}

/// Each inlet carries its rank and its index. Gives what each outlet gets.
async fn labels(rank: &Rank, topology: Topology) -> conga::Result<Vec<[u32; 2]>> {
    // In reverse, so that ranks in the group are not those in the job.
    let group = rank.world().split(0, -(rank.id() as i64)).await?;
    let Ducts { mut inlets, mut outlets, .. } = group.ducts("labels", DuctKind::Latest, &topology).await?;
    for (index, inlet) in (0..).zip(&mut inlets) {
        inlet.put(&[group.rank() as u32, index])?;
        inlet.flush().await?;
    }
    group.barrier().await?;
    let labels: Vec<[u32; 2]> = outlets.iter_mut().filter_map(|outlet| outlet.take()).collect();
    assert!(outlets.iter().map(|outlet| outlet.writer() as u32).eq(labels.iter().map(|label| label[0])));
    Ok(labels)
}

#[test]
fn a_torus_and_a_graph_are_wired_as_they_say() {
    on_each(crate::lanes().take(2), 6, async |rank| {
        let (me, torus) = (5 - rank.id() as u32, labels(&rank, Topology::torus(&[2, 3])).await?);
        let (row, above) = (me / 3 * 3, (me + 3) % 6);
        assert_eq!(torus, [[above, 1], [above, 0], [row + (me + 2) % 3, 3], [row + (me + 1) % 3, 2]]);
        let graph = labels(&rank, Topology::graph([vec![1, 0, 1], vec![], vec![], vec![], vec![1], vec![]])).await?;
        assert_eq!(graph, [&[[0, 1]][..], &[[0, 0], [0, 2], [4, 0]], &[]][me.min(2) as usize]);
        Ok(())
    });
}

#[test]
fn ducts_that_make_no_sense_or_differ_between_ranks_are_refused() {
    on_each([Config::new()], 2, async |rank| {
        let refusal = async |duct, topology| rank.world().ducts::<f32>("d", duct, &topology).await.unwrap_err();
        assert_says(refusal(DuctKind::Latest, Topology::torus(&[3, 0])).await, &["[3, 0] does not have 2 ranks"]);
        assert_says(refusal(DuctKind::Latest, Topology::graph([[1]])).await, &["1 lists for 2 ranks"]);
        assert_says(refusal(DuctKind::Latest, Topology::graph([[1], [2]])).await, &["no rank 2"]);
        assert_says(refusal(DuctKind::Bounded(0), Topology::ring()).await, &["no ducts for 0 values"]);
        assert_says(refusal(DuctKind::Bounded(usize::MAX), Topology::ring()).await, &["cannot have"]);
        assert_says(
            refusal(DuctKind::Bounded(1 + rank.id()), Topology::ring()).await,
            &["for 1 values", "for 2 values"],
        );
        Ok(())
    });
}
