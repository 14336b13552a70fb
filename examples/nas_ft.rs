//! The Fourier-transform kernel of the NAS Parallel Benchmarks. Each rank has a slab of z in space, and of y in the
//! spectrum.
//!
//!     CONGA_LAUNCH=4 cargo run --release --example nas_ft -- --class A

use std::f64::consts::PI;

use clap::{Parser, ValueEnum};
use conga::Section;
use conga::num_complex::Complex64;
use conga::prelude::*;
use rustfft::FftDirection::{self, Forward, Inverse};
use rustfft::FftPlanner;

const ITERATIONS: usize = 6;
const DIFFUSIVITY: f64 = 1e-6;

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "upper")]
enum Class {
    S,
    W,
    A,
}

/// Solves a diffusion equation by 3-D transforms, on a number of ranks that divides its grid.
#[derive(Parser)]
struct Arguments {
    #[arg(long, value_enum, ignore_case = true, default_value_t = Class::S)]
    class: Class,
}

/// Transforms every line of `len` points that lie `stride` apart.
fn transform(field: &mut [Complex64], len: usize, stride: usize, direction: FftDirection) -> conga::Result<()> {
    let fft = FftPlanner::new().plan_fft(len, direction);
    let lines: Section = (0..stride).map(|start| Section::strided(start, 1, stride, len)).collect();
    field.chunks_mut(len * stride).try_for_each(|block| {
        let mut packed = lines.pack(block)?;
        fft.process(&mut packed);
        lines.unpack(&packed, block)
    })
}

#[conga::main]
async fn main(rank: Rank) -> Result<(), Box<dyn std::error::Error>> {
    let [nz, ny, nx] = [[64, 64, 64], [32, 128, 128], [128, 256, 256]][Arguments::parse().class as usize];
    let (world, me, ranks) = (rank.world(), rank.id(), rank.size());
    if nz % ranks != 0 {
        return Err(format!("the number of ranks must divide {nz}").into());
    }
    let (depth, height) = (nz / ranks, ny / ranks);
    let slab_of = |other| Section::subarray([depth, ny, nx], [0..depth, other * height..(other + 1) * height, 0..nx]);
    let slabs: Section = (0..ranks).map(slab_of).collect::<conga::Result<_>>()?;

    let mut seed = 5u64.pow(13).wrapping_pow(2 * (me * slabs.len()) as u32).wrapping_mul(314_159_265);
    let mut draw = || {
        seed = seed.wrapping_mul(5u64.pow(13)) % (1 << 46);
        seed as f64 / (1u64 << 46) as f64
    };
    let mut field: Vec<_> = (0..slabs.len()).map(|_| Complex64::new(draw(), draw())).collect();
    transform(&mut field, nx, 1, Forward)?;
    transform(&mut field, ny, nx, Forward)?;
    let mut spectrum = world.all_to_all(slabs.pack(&field)?).await?;
    transform(&mut spectrum, nz, height * nx, Forward)?;

    let decay = |index: usize| {
        let modes = [(index / nx / height, nz), (me * height + index / nx % height, ny), (index % nx, nx)];
        let squares: usize = modes.into_iter().map(|(mode, len)| mode.min(len - mode).pow(2)).sum();
        (-4.0 * DIFFUSIVITY * PI * PI * squares as f64).exp()
    };
    for _ in 0..ITERATIONS {
        spectrum.iter_mut().enumerate().for_each(|(index, mode)| *mode *= decay(index));
        let mut evolved = spectrum.clone();
        transform(&mut evolved, nz, height * nx, Inverse)?;
        slabs.unpack(&world.all_to_all(evolved).await?, &mut field)?;
        transform(&mut field, ny, nx, Inverse)?;
        transform(&mut field, nx, 1, Inverse)?;

        let samples = (1..=1024).map(|j| [5 * j % nz, 3 * j % ny, j % nx]).filter(|[z, ..]| z / depth == me);
        let own: Complex64 = samples.map(|[z, y, x]| field[(z % depth * ny + y) * nx + x]).sum();
        let checksum = world.all_reduce(own, Sum).await? / (nx * ny * nz) as f64;
        if me == 0 {
            println!("checksum = {:.10} {:.10}", checksum.re, checksum.im);
        }
    }
    Ok(())
}
