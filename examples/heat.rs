//! Heat spreads over a square plate. Each rank has a band of rows, and puts its edges into its neighbours' halos.
//! Rank 0 checks the result against a serial run, and writes a picture.
//!
//!     CONGA_LAUNCH=4 cargo run --release --example heat -- --output heat.png

use std::error::Error;
use std::ops::Range;
use std::path::{Path, PathBuf};

use clap::Parser;
use conga::prelude::*;
use conga::window::GlobalPtr;

#[derive(Parser)]
struct Arguments {
    /// Cells along each side.
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(1..))]
    size: u16,
    #[arg(long, default_value_t = 2000)]
    steps: usize,
    /// Where to write the picture, as PNG.
    #[arg(long, default_value = "heat.png")]
    output: PathBuf,
}

/// What passes between this rank and one neighbour.
struct Border {
    /// Where the row that is sent begins in the band, and where the row that is received goes.
    edge: usize,
    halo: usize,
    outgoing: GlobalPtr<f64>,
    incoming: GlobalPtr<f64>,
}

/// A hot ring and a warm square, with a row of halo above and below.
fn initial(size: usize, rows: Range<usize>) -> Vec<f64> {
    let cell = |index: usize| {
        let (x, y) = ((index % size) as f64 / size as f64, (index / size) as f64 / size as f64);
        let in_ring = (0.12..0.25).contains(&(x - 0.38).hypot(y - 0.4));
        if in_ring { 1.0 } else { 0.8 * f64::from((0.65..0.88).contains(&x) && (0.62..0.85).contains(&y)) }
    };
    [vec![0.0; size], (rows.start * size..rows.end * size).map(cell).collect(), vec![0.0; size]].concat()
}

/// Everything beyond the plate stays at zero.
fn step(size: usize, old: &[f64], new: &mut [f64]) {
    for at in size..old.len() - size {
        let left = if at % size > 0 { old[at - 1] } else { 0.0 };
        let right = if at % size + 1 < size { old[at + 1] } else { 0.0 };
        new[at] = old[at] + 0.05 * (left + right + old[at - size] + old[at + size] - 4.0 * old[at]);
    }
}

fn draw(path: &Path, size: usize, cells: &[f64]) -> Result<(), Box<dyn Error>> {
    let hottest = cells.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    // Black through red and yellow to white.
    let glow = |cell: &f64| [0.0, 1.0, 2.0].map(|start| (255.0 * (3.0 * cell / hottest - start)) as u8);
    let file = std::fs::File::create(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let mut picture = png::Encoder::new(file, size as u32, size as u32);
    picture.set_color(png::ColorType::Rgb);
    let mut writer = picture.write_header()?;
    writer.write_image_data(&cells.iter().flat_map(glow).collect::<Vec<_>>())?;
    Ok(writer.finish()?)
}

#[conga::main]
async fn main(rank: Rank) -> Result<(), Box<dyn Error>> {
    let (Arguments { size, steps, output }, me, ranks) = (Arguments::parse(), rank.id(), rank.size());
    let size = usize::from(size);
    if size < ranks {
        return Err(format!("--size {size} leaves some of the {ranks} ranks without a row").into());
    }
    let band = |rank: usize| size * rank / ranks..size * (rank + 1) / ranks;
    let mut cells = initial(size, band(me));
    let (mut next, last) = (cells.clone(), cells.len() - size);

    // Each neighbour gets two rows, for even and odd steps, so that one fence per step is enough.
    let sides = [(me.checked_sub(1), size, 0), (Some(me + 1).filter(|below| *below < ranks), last - size, last)];
    let builder = rank.world().window::<f64>("halos", 0);
    for neighbour in sides.iter().filter_map(|(neighbour, ..)| *neighbour) {
        builder.acquire(neighbour, &vec![0.0; 2 * size])?;
    }
    let (halos, mut borders) = (builder.open()?, Vec::new());
    for (neighbour, edge, halo) in sides {
        if let Some(neighbour) = neighbour {
            let (outgoing, incoming) = (halos.regions_at(neighbour).await?[0], halos.regions_for(neighbour)[0]);
            borders.push(Border { edge, halo, outgoing, incoming });
        }
    }

    for turn in (0..steps).map(|step| step % 2 * size) {
        for &Border { edge, outgoing, .. } in &borders {
            halos.put(outgoing.slice(turn..)?, &cells[edge..edge + size]).issue().await?;
        }
        halos.fence().await?;
        for &Border { halo, incoming, .. } in &borders {
            cells[halo..halo + size].copy_from_slice(&halos.get(incoming.slice(turn..turn + size)?).await?);
        }
        step(size, &cells, &mut next);
        std::mem::swap(&mut cells, &mut next);
    }

    let counts: Vec<_> = (0..ranks).map(|rank| band(rank).len() * size).collect();
    let whole = vec![0.0; if me == 0 { size * size } else { 0 }];
    let (_, whole) = rank.world().gather_varied(cells[size..last].to_vec(), whole, &counts, 0).await?;
    if me == 0 {
        let (mut serial, mut next) = (initial(size, 0..size), initial(size, 0..size));
        for _ in 0..steps {
            step(size, &serial, &mut next);
            std::mem::swap(&mut serial, &mut next);
        }
        let differing = whole.iter().zip(&serial[size..]).filter(|(ours, its)| ours.to_bits() != its.to_bits()).count();
        if differing > 0 {
            return Err(format!("{differing} cells differ from the serial run's").into());
        }
        draw(&output, size, &whole)?;
        println!("{steps} steps match the serial run bit for bit; the picture is in {}", output.display());
    }
    Ok(())
}
