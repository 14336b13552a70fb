//! `conga bench halo`. benches/mpi_halo.c does the same work.

use conga::prelude::*;
use conga::{Grid, Stencil};

use crate::case::Fallible;
use crate::case::method::Timing;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = crate::job::ranks(2))]
    pub ranks: usize,
    /// The cells along each axis of the whole periodic grid.
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(1..=1024))]
    side: u16,
    /// Prints `test,bytes,microseconds`.
    #[arg(long)]
    csv: bool,
}

/// Averages the six neighbours of each cell that needs no ghost. `shape` counts the ghosts.
fn sweep([depth, height, width]: [usize; 3], field: &[f64], next: &mut [f64]) {
    let len = width.saturating_sub(4);
    for start in (2..depth - 2).flat_map(|z| (2..height - 2).map(move |y| (z * height + y) * width + 2)) {
        let row = |at: usize| &field[at..][..len];
        let (a, b) = (row(start - height * width), row(start + height * width));
        let (c, d, e, f) = (row(start - width), row(start + width), row(start - 1), row(start + 1));
        for (x, next) in next[start..][..len].iter_mut().enumerate() {
            *next = (a[x] + b[x] + c[x] + d[x] + e[x] + f[x]) * (1.0 / 6.0);
        }
    }
}

pub async fn run(rank: Rank, Options { side, csv, .. }: Options) -> Fallible<()> {
    let (grid, side) = (Grid::new(rank.world(), [0; 3], [true; 3]).await?, usize::from(side));
    let share = grid.share([side; 3]);
    let interior = share.clone().map(|range| range.len());
    let (shape, mut halo) = (interior.map(|len| len + 2), grid.halo(interior, 1, Stencil::Star).await?);
    // A cell's number in the whole grid, or -1 if it is a ghost along more than `faces` axes.
    let value = |index: usize, faces: usize| {
        let cell = [index / shape[2] / shape[1], index / shape[2] % shape[1], index % shape[2]];
        let is_known = (0..3).filter(|axis| !(1..=interior[*axis]).contains(&cell[*axis])).count() <= faces;
        let number = (0..3).fold(0, |number, axis| number * side + (share[axis].start + cell[axis] + side - 1) % side);
        if is_known { number as f64 } else { -1.0 }
    };
    for (name, sweeps_during, sweeps_after) in
        [("halo", false, false), ("serial", false, true), ("overlapped", true, false)]
    {
        let mut field: Vec<_> = (0..shape.iter().product()).map(|index| value(index, 0)).collect();
        let (mut next, mut timing) = (field.clone(), Timing::new(rank.world()));
        while timing.again().await? {
            halo.begin(&field)?;
            if sweeps_during {
                sweep(shape, &field, std::hint::black_box(&mut next));
            }
            halo.finish(&mut field).await?;
            if sweeps_after {
                sweep(shape, &field, std::hint::black_box(&mut next));
            }
        }
        if field.iter().enumerate().any(|(index, found)| *found != value(index, 1)) {
            return Err("the exchange gave wrong ghosts".into());
        }
        if rank.id() == 0 {
            super::print_row(csv, name, side.pow(3) * size_of::<f64>(), timing.microseconds());
        }
    }
    Ok(())
}
