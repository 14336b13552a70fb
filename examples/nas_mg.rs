//! The multigrid kernel of the NAS Parallel Benchmarks, on a periodic grid of ranks.
//!
//!     CONGA_LAUNCH=8 cargo run --release --example nas_mg -- --class A

use clap::{Parser, ValueEnum};
use conga::prelude::*;
use conga::{Grid, Neighbours, Stencil};

const ITERATIONS: usize = 4;
/// A 27-point operator's weights for the centre, the faces, the edges and the corners.
type Weights = [f64; 4];
const LAPLACIAN: Weights = [-8.0 / 3.0, 0.0, 1.0 / 6.0, 1.0 / 12.0];
const SMOOTHER: Weights = [-3.0 / 8.0, 1.0 / 32.0, -1.0 / 64.0, 0.0];
const RESTRICTION: Weights = [0.5, 0.25, 0.125, 0.0625];
const INTERPOLATION: Weights = [1.0, 0.5, 0.25, 0.125];

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "upper")]
enum Class {
    S,
    W,
    A,
}

/// Solves a Poisson problem by V-cycles, on 1, 2, 4 or 8 ranks.
#[derive(Parser)]
struct Arguments {
    #[arg(long, value_enum, ignore_case = true, default_value_t = Class::S)]
    class: Class,
}

/// This rank's cells at one resolution. Its fields have a layer of ghosts all round, so cells count from 1.
struct Level {
    cells: [usize; 3],
    halo: Neighbours<f64>,
}

impl Level {
    fn zeros(&self) -> Vec<f64> {
        vec![0.0; self.cells.iter().map(|len| len + 2).product()]
    }

    fn index(&self, [z, y, x]: [usize; 3]) -> usize {
        (z * (self.cells[1] + 2) + y) * (self.cells[2] + 2) + x
    }

    fn interior(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [depth, height, width] = self.cells;
        (1..=depth).flat_map(move |z| (1..=height).flat_map(move |y| (1..=width).map(move |x| [z, y, x])))
    }

    fn weigh(&self, weights: Weights, field: &[f64], [z, y, x]: [usize; 3]) -> f64 {
        let mut sums = [0.0; 4];
        for (dz, dy) in (0..9).map(|row| (row / 3, row % 3)) {
            let row = &field[self.index([z + dz - 1, y + dy - 1, x - 1])..][..3];
            let distance = usize::from(dz != 1) + usize::from(dy != 1);
            sums[distance] += row[1];
            sums[distance + 1] += row[0] + row[2];
        }
        sums.into_iter().zip(weights).map(|(sum, weight)| sum * weight).sum()
    }

    /// Adds `sign` times the operator of `from` to `into`.
    async fn apply(&mut self, sign: f64, weights: Weights, from: &[f64], into: &mut [f64]) -> conga::Result<()> {
        self.interior().for_each(|cell| into[self.index(cell)] += sign * self.weigh(weights, from, cell));
        self.halo.update(into).await
    }

    async fn residual(&mut self, solution: &[f64], source: &[f64]) -> conga::Result<Vec<f64>> {
        let mut residual = source.to_vec();
        self.apply(-1.0, LAPLACIAN, solution, &mut residual).await.map(|()| residual)
    }
}

/// The correction that one V-cycle finds for `residual`. The levels go from fine to coarse.
async fn cycle(levels: &mut [Level], residual: &[f64]) -> conga::Result<Vec<f64>> {
    let (fine, coarser) = levels.split_first_mut().expect("there is a level");
    let mut correction = fine.zeros();
    if let [coarse, ..] = coarser {
        let mut restricted = coarse.zeros();
        for cell in coarse.interior() {
            restricted[coarse.index(cell)] = fine.weigh(RESTRICTION, residual, cell.map(|at| 2 * at));
        }
        coarse.halo.update(&mut restricted).await?;
        let (found, mut spread) = (Box::pin(cycle(coarser, &restricted)).await?, fine.zeros());
        for cell in coarser[0].interior() {
            spread[fine.index(cell.map(|at| 2 * at))] = found[coarser[0].index(cell)];
        }
        fine.halo.update(&mut spread).await?;
        fine.apply(1.0, INTERPOLATION, &spread, &mut correction).await?;
    }
    let left = fine.residual(&correction, residual).await?;
    fine.apply(1.0, SMOOTHER, &left, &mut correction).await.map(|()| correction)
}

/// +1 at the ten cells with the largest random numbers, and −1 at the ten with the smallest.
async fn charges(grid: &Grid<3>, level: &Level, n: usize) -> conga::Result<Vec<f64>> {
    let [z0, y0, x0] = grid.share([n; 3]).map(|range| range.start);
    let random = |[z, y, x]: [usize; 3]| {
        let draws = ((z0 + z - 1) * n + y0 + y - 1) * n + x0 + x;
        5u64.pow(13).wrapping_pow(draws as u32).wrapping_mul(314_159_265) % (1 << 46)
    };
    let extremes = |mut numbers: Vec<u64>| {
        numbers.sort_unstable();
        [&numbers[..10], &numbers[numbers.len() - 10..]].concat()
    };
    let all = extremes(grid.group().all_gather(extremes(level.interior().map(random).collect())).await?);
    let mut source = level.zeros();
    for cell in level.interior() {
        source[level.index(cell)] = f64::from(random(cell) >= all[10]) - f64::from(random(cell) <= all[9]);
    }
    Ok(source)
}

#[conga::main]
async fn main(rank: Rank) -> Result<(), Box<dyn std::error::Error>> {
    let n: usize = [32, 128, 256][Arguments::parse().class as usize];
    if 8 % rank.size() != 0 {
        return Err("it takes 1, 2, 4 or 8 ranks".into());
    }
    let (grid, mut levels) = (Grid::new(rank.world(), [0; 3], [true; 3]).await?, Vec::new());
    for coarsened in 0..n.ilog2() {
        let cells = grid.share([n >> coarsened; 3]).map(|range| range.len());
        levels.push(Level { cells, halo: grid.halo(cells, 1, Stencil::Box).await? });
    }
    let (source, mut solution) = (charges(&grid, &levels[0], n).await?, levels[0].zeros());
    let mut residual = levels[0].residual(&solution, &source).await?;
    for _ in 0..ITERATIONS {
        solution.iter_mut().zip(cycle(&mut levels, &residual).await?).for_each(|(value, change)| *value += change);
        residual = levels[0].residual(&solution, &source).await?;
    }
    let squares: f64 = levels[0].interior().map(|cell| residual[levels[0].index(cell)].powi(2)).sum();
    let norm = (grid.group().all_reduce(squares, Sum).await? / n.pow(3) as f64).sqrt();
    if rank.id() == 0 {
        println!("norm = {norm:.12e}");
    }
    Ok(())
}
