//! `conga bench sections`: two ranks swap a face of a cube, as a section and packed by hand into buffers that they keep.

use conga::Section;
use conga::prelude::*;

use crate::case::Fallible;
use crate::case::method::Timing;

#[derive(clap::Args)]
pub struct Options {
    /// The cells along each axis of each rank's cube.
    #[arg(long, default_value_t = 128, value_parser = clap::value_parser!(u16).range(2..=1024))]
    side: u16,
    /// Prints `test,bytes,microseconds`.
    #[arg(long)]
    csv: bool,
}

pub async fn run(rank: Rank, Options { side, csv }: Options) -> Fallible<()> {
    let (world, side) = (rank.world(), usize::from(side));
    if world.size() != 2 {
        return Err("this benchmark needs two ranks".into());
    }
    let (other, area) = (1 - rank.id(), side * side);
    let given = |rank: usize| Vec::from_iter((0..side * area).map(|index| (2 * index + rank) as f64));
    // The first face along an axis goes to the other rank's last.
    for (name, run, stride) in [("rows", side, area), ("points", 1, side)] {
        let [first, last] = [0, stride - run].map(|start| Section::strided(start, run, stride, area / run));
        for way in ["section", "hand"] {
            let (mut cube, mut buffers) = (given(rank.id()), (vec![0.0; area], vec![0.0; area]));
            let mut timing = Timing::new(world);
            while timing.again().await? {
                if way == "section" {
                    let (incoming, sent) = (last.recv(world, other, 0), first.send(world, &cube, other, 0));
                    futures::try_join!(incoming.finish(&mut cube), sent)?;
                    continue;
                }
                let incoming = world.recv(buffers.1, other, 0);
                let (packed, lines) = (buffers.0.chunks_exact_mut(run), cube.chunks_exact(stride));
                match run {
                    1 => packed.zip(lines).for_each(|(into, line)| into[0] = line[0]),
                    _ => packed.zip(lines).for_each(|(into, line)| into.copy_from_slice(&line[..run])),
                }
                let (sent, (arrived, _)) = futures::try_join!(world.send(buffers.0, other, 0), incoming)?;
                let (packed, lines) = (arrived.chunks_exact(run), cube.chunks_exact_mut(stride));
                match run {
                    1 => packed.zip(lines).for_each(|(from, line)| line[stride - 1] = from[0]),
                    _ => packed.zip(lines).for_each(|(from, line)| line[stride - run..].copy_from_slice(from)),
                }
                buffers = (sent, arrived);
            }
            if last.pack(&cube)? != first.pack(&given(other))? {
                return Err("a face arrived wrong".into());
            }
            if rank.id() == 0 {
                super::print_row(csv, &format!("{name}_by_{way}"), area * size_of::<f64>(), timing.microseconds());
            }
        }
    }
    Ok(())
}
