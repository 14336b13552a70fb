//! Averages gradients that live on a GPU. The ranks may share one GPU or have one each.
//!
//!     CONGA_LAUNCH=2 cargo run --release --example gpu_allreduce

use conga::ReduceOp::Average;
use conga::prelude::*;

#[conga::main]
async fn main(rank: Rank) -> Result<(), Box<dyn std::error::Error>> {
    let device = rank.device().await?;
    let stream = device.stream();
    let values: Vec<f32> = (0..1 << 20).map(|index| (index + rank.id()) as f32).collect();

    // Conga's own buffer: neighbours read it in place. The call waits for the copy that is queued here.
    let mut gradients = device.alloc::<f32>(values.len()).await?;
    stream.memcpy_htod(&values, &mut gradients.view_mut())?;
    let gradients = rank.world().all_reduce(gradients, Average).await?;

    // A cudarc slice that you already have works too, at the price of a copy within the GPU.
    let peaks = rank.world().all_reduce(stream.clone_htod(&values)?, Max).await?;

    let (gradients, peaks) = (stream.clone_dtoh(&gradients.view())?, stream.clone_dtoh(&peaks)?);
    stream.synchronize()?;
    println!("rank {} on GPU {}: average {:?}, max {:?}", rank.id(), device.ordinal(), &gradients[..3], &peaks[..3]);
    Ok(())
}
