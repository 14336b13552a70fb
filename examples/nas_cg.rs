//! The conjugate-gradient kernel of the NAS Parallel Benchmarks, with the matrix's rows divided among the ranks.
//!
//!     CONGA_LAUNCH=4 cargo run --release --example nas_cg -- --class A

use std::collections::BTreeMap;
use std::ops::Range;

use clap::{Parser, ValueEnum};
use conga::prelude::*;

const POWER_ITERATIONS: usize = 15;
const CG_STEPS: usize = 25;

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "upper")]
enum Class {
    S,
    W,
    A,
}

/// Estimates the smallest eigenvalue of a random sparse matrix.
#[derive(Parser)]
struct Arguments {
    #[arg(long, value_enum, ignore_case = true, default_value_t = Class::S)]
    class: Class,
}

/// x ← 5¹³·x mod 2⁴⁶.
struct Generator(u64);

impl Generator {
    fn draw(&mut self) -> f64 {
        self.0 = self.0.wrapping_mul(5u64.pow(13)) % (1 << 46);
        self.0 as f64 / (1u64 << 46) as f64
    }

    fn sparse_vector(&mut self, n: usize, entries: usize) -> BTreeMap<usize, f64> {
        let mut vector = BTreeMap::new();
        while vector.len() < entries {
            let (value, position) = (self.draw(), (n.next_power_of_two() as f64 * self.draw()) as usize);
            if position < n {
                vector.entry(position).or_insert(value);
            }
        }
        vector
    }
}

/// This rank's rows, each as (column, value).
struct Matrix {
    rows: Vec<Vec<(usize, f64)>>,
    world: Group,
}

impl Matrix {
    /// Rows from `n` on are empty padding, so that every rank has the same number of rows.
    fn generate(world: Group, mine: Range<usize>, n: usize, entries: usize, shift: f64) -> Self {
        let mut rows = vec![BTreeMap::<usize, f64>::new(); mine.len()];
        let mut generator = Generator(314_159_265);
        generator.draw();
        for i in 0..n {
            let mut vector = generator.sparse_vector(n, entries);
            vector.insert(i, 0.5);
            let weight = 0.1f64.powf(i as f64 / n as f64);
            for (row, a) in vector.range(mine.clone()) {
                for (column, b) in &vector {
                    *rows[row - mine.start].entry(*column).or_default() += weight * a * b;
                }
            }
            if mine.contains(&i) {
                *rows[i - mine.start].entry(i).or_default() += 0.1 - shift;
            }
        }
        Self { rows: rows.into_iter().map(Vec::from_iter).collect(), world }
    }

    async fn times(&self, part: &[f64]) -> conga::Result<Vec<f64>> {
        let whole = self.world.all_gather(part.to_vec()).await?;
        Ok(self.rows.iter().map(|row| row.iter().map(|(column, value)| value * whole[*column]).sum()).collect())
    }

    async fn dot(&self, a: &[f64], b: &[f64]) -> conga::Result<f64> {
        Ok(self.world.all_reduce([a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>()], Sum).await?[0])
    }

    /// Approximates z in A·z = x.
    async fn solve(&self, x: &[f64]) -> conga::Result<Vec<f64>> {
        let (mut z, mut residual, mut direction) = (vec![0.0; x.len()], x.to_vec(), x.to_vec());
        let mut rho = self.dot(&residual, &residual).await?;
        for _ in 0..CG_STEPS {
            let image = self.times(&direction).await?;
            let alpha = rho / self.dot(&direction, &image).await?;
            z.iter_mut().zip(&direction).for_each(|(z, direction)| *z += alpha * direction);
            residual.iter_mut().zip(&image).for_each(|(residual, image)| *residual -= alpha * image);
            let former = std::mem::replace(&mut rho, self.dot(&residual, &residual).await?);
            direction.iter_mut().zip(&residual).for_each(|(p, residual)| *p = residual + rho / former * *p);
        }
        Ok(z)
    }
}

#[conga::main]
async fn main(rank: Rank) -> conga::Result<()> {
    let (n, entries, shift) = match Arguments::parse().class {
        Class::S => (1400usize, 7, 10.0),
        Class::W => (7000, 8, 12.0),
        Class::A => (14_000, 11, 20.0),
    };
    let each = n.div_ceil(rank.size());
    let mine = rank.id() * each..(rank.id() + 1) * each;
    let matrix = Matrix::generate(rank.world().clone(), mine.clone(), n, entries, shift);

    let mut x: Vec<f64> = mine.map(|row| if row < n { 1.0 } else { 0.0 }).collect();
    let mut zeta = 0.0;
    for _ in 0..POWER_ITERATIONS {
        let z = matrix.solve(&x).await?;
        zeta = shift + 1.0 / matrix.dot(&x, &z).await?;
        let norm = matrix.dot(&z, &z).await?.sqrt();
        x = z.iter().map(|z| z / norm).collect();
    }
    if rank.id() == 0 {
        println!("zeta = {zeta:.13}");
    }
    Ok(())
}
