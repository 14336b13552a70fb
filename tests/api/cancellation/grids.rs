//! A dropped call on sections, grids or neighbours loses no element, and leaves no rank waiting.

use conga::prelude::*;
use conga::{Grid, Neighbours, Result, Section, Stencil};
use futures::TryFutureExt;
use futures::future::{join_all, try_join, try_join_all};

use super::sweep::{BOTH, Boxed, DROPPER, OTHERS, SMALL, Trial, boxed, sweep, sweep_each};

#[test]
fn a_sections_send_arrives_whole_or_is_taken_back() {
    sweep("Section::send", SMALL, async |trial| {
        let (groups, section) = (trial.groups().await?, Section::from(1..3));
        let received = boxed(groups[0].recv(vec![0u64; 2], DROPPER, 0));
        let (_, received) = trial.cut(|| boxed(section.send(&groups[DROPPER], &trial.data(1), 0, 0)), received).await;
        assert_eq!(received.await?.0, trial.data(1)[1..3]);
        Ok(())
    });
}

#[test]
fn a_sections_receive_leaves_its_send() {
    sweep("Unpacking::finish", BOTH, async |trial| {
        let (groups, section, mut array) = (trial.groups().await?, Section::from(0..trial.len), vec![0; trial.len]);
        let receive = || section.recv(&groups[DROPPER], 0, 0);
        let sent = boxed(async { groups[0].send(trial.data(1), DROPPER, 0).await });
        let (own, sent) = trial.cut(|| boxed(receive().finish(&mut array)), sent).await;
        match own {
            Some(own) => own.and(sent.await).map(drop)?,
            None => {
                assert!(array.iter().all(|element| *element == 0));
                try_join(receive().finish(&mut array), sent).await?;
            }
        }
        assert!(array == trial.data(1));
        Ok(())
    });
}

/// Each rank's first `len` elements go to the last of the next rank's.
fn ring(group: &Group, len: usize) -> Boxed<'static, Neighbours<u64>> {
    let [next, previous] = [1, 2].map(|step| (group.rank() + step) % 3);
    boxed(Neighbours::new(group, [(next, (0..len).into())], [(previous, (len..2 * len).into())]))
}

#[test]
fn making_a_grid_or_neighbours_fails_the_others_first_use() {
    /// Gives the first use of what it has made.
    type Make = fn(&Grid<1>) -> Boxed<'static, Boxed<'static, ()>>;
    fn meet(grid: Grid<1>) -> Boxed<'static, ()> {
        boxed(async move { grid.group().barrier().await })
    }
    fn exchange(mut neighbours: Neighbours<u64>) -> Boxed<'static, ()> {
        // By the second, each rank has heard of all.
        boxed(async move { neighbours.update(&mut [0; 3]).await.and(neighbours.update(&mut [0; 3]).await) })
    }
    let calls: [(_, Make); 4] = [
        ("Grid::new", |grid| boxed(Grid::new(grid.group(), [0], [true]).map_ok(meet))),
        ("Grid::sub_grid", |grid| boxed(grid.sub_grid([0]).map_ok(meet))),
        ("Grid::halo", |grid| boxed(grid.halo([1], 1, Stencil::Star).map_ok(exchange))),
        ("Neighbours::new", |grid| boxed(ring(grid.group(), 1).map_ok(exchange))),
    ];
    sweep_each(&calls, SMALL, async |trial, make| {
        let grids = try_join_all(trial.job.ranks.iter().map(|rank| Grid::new(rank.world(), [3], [true]))).await?;
        let others = async { Ok(join_all(OTHERS.map(async |other| make(&grids[other]).await?.await)).await) };
        let (own, others) = trial.cut(|| make(&grids[DROPPER]), boxed(others)).await;
        match own {
            Some(own) => try_join(own?, others).await?.1.into_iter().collect(),
            None => {
                let others = others.await?;
                assert!(others.iter().all(Result::is_err), "{others:?}");
                Ok(())
            }
        }
    });
}

async fn exchange(trial: &Trial, is_update: bool) -> Result<()> {
    let mut rings = try_join_all(trial.job.ranks.iter().map(|rank| ring(rank.world(), trial.len))).await?;
    let mut arrays = [0, 1, 2].map(|rank| [trial.data(rank), vec![0; trial.len]].concat());
    {
        let ([first, ring, last], [low, array, high]) = (&mut rings[..], &mut arrays) else { unreachable!() };
        let others = boxed(try_join(first.update(low), last.update(high)));
        if !is_update {
            ring.begin(array)?;
        }
        let call = if is_update { boxed(ring.update(array)) } else { boxed(ring.finish(array)) };
        let (own, others) = trial.cut(|| call, others).await;
        let own = async {
            match own {
                Some(own) => own,
                None if is_update && trial.polls() == 0 => ring.update(array).await,
                None => ring.finish(array).await,
            }
        };
        try_join(own, others).await?;
    }
    assert!((0..3).all(|rank| arrays[rank][trial.len..] == trial.data((rank + 2) % 3)));
    Ok(())
}

#[test]
fn an_exchange_can_be_finished_later() {
    sweep_each(&[("Neighbours::finish", false), ("Neighbours::update", true)], BOTH, exchange);
}
