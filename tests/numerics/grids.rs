//! Grids, halos and other neighbours.

use std::array::from_fn;

use conga::prelude::*;
use conga::{Error, Grid, Neighbours, Result, Section, Stencil};

use crate::{assert_says, config, lanes, on_each};

#[test]
fn a_grid_has_coordinates_shifts_and_sub_grids() {
    on_each([config()], 6, async |rank| {
        let (grid, me) = (Grid::new(rank.world(), [0, 0], [true, false]).await?, rank.id());
        assert_eq!((grid.shape(), grid.coordinates(), grid.group().rank()), ([3, 2], [me / 2, me % 2], me));
        assert_eq!([grid.shift(0, -1), grid.shift(0, isize::MAX)], [Some((me + 4) % 6), Some((me + 2) % 6)]);
        assert_eq!([grid.shift(1, 1), grid.shift(1, isize::MAX)], [(me % 2 == 0).then_some(me + 1), None]);
        assert_eq!([grid.rank_at([-1, 1]), grid.rank_at([0, 2])], [Some(5), None]);
        assert_eq!([grid.coordinates_of(3), grid.coordinates_of(6)], [Some([1, 1]), None]);
        assert_eq!(grid.share([10, 4])[0], [0..3, 3..6, 6..10][me / 2]);
        let (column, transposed) = (grid.sub_grid([0]).await?, grid.sub_grid([1, 0]).await?);
        assert_eq!(column.group().all_gather(me).await?, [0, 2, 4].map(|first| first + me % 2));
        assert!(column.shift(0, 3).is_some() && transposed.coordinates() == [me % 2, me / 2]);

        let other = Grid::new(&rank.world().split(0, 0).await?, [6], [me == 4]).await;
        assert_says(other.unwrap_err(), &["ranks 0 and 4 asked for different"]);
        let unfit = Grid::new(&rank.world().split(0, 0).await?, [4, 0], [true; 2]).await;
        assert_says(unfit.unwrap_err(), &["6 ranks", "[4, 0]"]);
        Ok(())
    });
}

async fn check_halo(
    world: &Group,
    whole: [usize; 3],
    periodic: [bool; 3],
    width: usize,
    stencil: Stencil,
) -> Result<()> {
    let grid = Grid::new(world, [0; 3], periodic).await?;
    let share = grid.share(whole);
    let interior = share.clone().map(|range| range.len());
    let (shape, mut halo) = (interior.map(|len| len + 2 * width), grid.halo(interior, width, stencil).await?);
    // Each cell's value if it lies beyond at most so many faces, and inside the open edges.
    let cells = |step: usize, faces: usize| {
        let value = |index: usize| {
            let cell = [index / shape[2] / shape[1], index / shape[2] % shape[1], index % shape[2]];
            let at: [_; 3] = from_fn(|axis| (share[axis].start + cell[axis]).wrapping_sub(width));
            let is_known = (0..3).filter(|axis| !share[*axis].contains(&at[*axis])).count() <= faces
                && (0..3).all(|axis| periodic[axis] || at[axis] < whole[axis]);
            let number = |number, axis: usize| number * 1000 + at[axis].wrapping_add(whole[axis]) % whole[axis];
            if is_known { (0..3).fold(step + 1, number) } else { 0 }
        };
        Vec::from_iter((0..shape.iter().product()).map(value))
    };
    for step in 0..3 {
        let mut field = cells(step, 0);
        halo.begin(&field)?;
        halo.finish(&mut field).await?;
        assert!(field == cells(step, if stencil == Stencil::Box { 3 } else { 1 }), "{whole:?} on {:?}", grid.shape());
    }
    Ok(())
}

#[test]
fn ghosts_get_the_cells_of_the_whole_grid() {
    for (config, ranks) in lanes().zip([8, 1, 2, 3, 4, 6].into_iter().cycle()) {
        on_each([config], ranks, async |rank| {
            check_halo(rank.world(), [7, 5, 6], [true; 3], 2, Stencil::Box).await?;
            check_halo(rank.world(), [7, 5, 3], [false, true, false], 1, Stencil::Box).await?;
            check_halo(rank.world(), [4, 141, 139], [true, false, true], 1, Stencil::Star).await
        });
    }
}

/// Each rank sends its first element to the next one's second, along a line.
async fn line(world: &Group) -> Result<Neighbours<u64>> {
    let next = Some(world.rank() + 1).filter(|next| *next < world.size());
    let previous = world.rank().checked_sub(1);
    Neighbours::new(world, next.zip(Some((0..1).into())), previous.zip(Some((1..2).into()))).await
}

#[test]
fn a_graph_that_does_not_match_fails_on_every_rank() {
    on_each([config()], 3, async |rank| {
        let lists = |lister: usize, other: usize, len| (rank.id() == lister).then(|| (other, Section::from(0..len)));
        let error = Neighbours::<u8>::new(rank.world(), lists(0, 1, 2), lists(1, 0, 3)).await.unwrap_err();
        assert_says(
            error,
            &[if rank.id() == 2 { "rank 0 could not" } else { "2 elements to rank 1, which expects 3" }],
        );
        let mut line = line(rank.world()).await?;
        assert_says(line.finish(&mut [0; 2]).await.unwrap_err(), &["no exchange has begun"]);
        assert_says(line.update(&mut []).await.unwrap_err(), &["holds 0"]);
        assert_says(Neighbours::<u8>::new(rank.world(), lists(2, 3, 1), None).await.unwrap_err(), &["no rank 3"]);
        Ok(())
    });
}

#[test]
fn a_rank_that_stops_exchanging_fails_its_neighbours_and_theirs() {
    for is_killed in [false, true] {
        on_each([config()], 4, async move |rank| {
            let (mut line, mut cells) = (line(rank.world()).await?, [rank.id() as u64, 9]);
            line.update(&mut cells).await?;
            assert_eq!(cells[1], cells[0].checked_sub(1).unwrap_or(9));
            rank.world().agree(true).await?;
            let rest = rank.world().subgroup(&[1, 2, 3]).await?;
            let Some(rest) = rest else {
                if is_killed {
                    rank.world().recv(0u8, 1, 0).await?;
                    conga::testing::kill(&rank, 0).await?;
                }
                drop(line);
                // It stays in its main.
                return rank.world().barrier().await;
            };
            rest.barrier().await?;
            if is_killed && rank.id() == 1 {
                rank.world().send(0u8, 0, 0).await?;
            }
            let error = loop {
                if let Err(error) = line.update(&mut cells).await {
                    break error;
                }
            };
            assert!(matches!(error, Error::Revoked { .. } | Error::RankLost { rank: 0, .. }), "{error}");
            assert_says(&error, &["rank 0"]);
            assert_eq!(line.begin(&cells), Err(error));
            rest.barrier().await?;
            if is_killed { Ok(()) } else { rank.world().barrier().await }
        });
    }
}

#[test]
fn a_halo_refuses_borders_and_arrays_of_another_shape() {
    on_each([config()], 2, async |rank| {
        let grid = Grid::new(rank.world(), [2, 1, 1], [false; 3]).await?;
        let crossed = grid.halo::<u8>([[1, 2, 3], [1, 3, 2]][rank.id()], 1, Stencil::Star).await;
        assert_says(crossed.unwrap_err(), &["differ in shape"]);
        // The rank with the right array fails too, and is not left waiting.
        let mut halo = grid.halo([2; 3], 1, Stencil::Star).await?;
        assert_says(
            halo.update(&mut vec![0u8; [64, 216][rank.id()]]).await.unwrap_err(),
            &["64 elements", "holds 216"],
        );
        rank.world().barrier().await
    });
}

#[test]
fn revoking_a_grids_group_ends_its_halos_exchange() {
    on_each([config()], 3, async |rank| {
        let grid = Grid::new(rank.world(), [3], [true]).await?;
        let mut halo = grid.halo([1], 1, Stencil::Star).await?;
        rank.world().barrier().await?;
        match rank.id() {
            1 => grid.group().revoke(),
            _ => assert_says(halo.update(&mut [0u8; 3]).await.unwrap_err(), &["rank 1", "revoked group"]),
        }
        rank.world().barrier().await
    });
}

#[test]
fn a_rank_that_only_sends_learns_that_its_neighbour_has_stopped() {
    on_each([config()], 2, async |rank| {
        let line = Some(line(rank.world()).await?).filter(|_| rank.id() == 0);
        rank.world().barrier().await?;
        if let Some(mut line) = line {
            assert_says(line.update(&mut [0; 2]).await.unwrap_err(), &["rank 1"]);
        }
        rank.world().barrier().await
    });
}
