//! `conga bench buckets`: many allreduces that are outstanding together, as a step of training has.

use conga::prelude::*;
use futures::future::try_join_all;

use super::{given, sum_of_given};
use crate::case::Fallible;
use crate::case::method::Timing;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = crate::job::ranks(2))]
    pub ranks: usize,
    /// The size of all buckets together.
    #[arg(long, default_value = "32M", value_parser = super::size)]
    bytes: usize,
    /// The size of one bucket.
    #[arg(long, default_value = "1M", value_parser = super::size)]
    bucket: usize,
    /// Prints `test,bytes,microseconds`.
    #[arg(long)]
    csv: bool,
}

pub async fn run(rank: Rank, Options { bytes, bucket, csv, .. }: Options) -> Fallible<()> {
    let (world, [len, bucket]) = (rank.world(), [bytes, bucket].map(|bytes| bytes / size_of::<u32>()));
    if bucket == 0 || len / bucket > 1 << 20 {
        return Err("a bucket must hold at least 4 bytes, and a millionth of the whole".into());
    }
    let bucket_at =
        |start: usize| Vec::from_iter((start..len.min(start + bucket)).map(|index| given(rank.id(), index)));
    let mut buckets = Vec::from_iter((0..len).step_by(bucket).map(|start| (bucket_at(start), bucket_at(start))));
    let mut timing = Timing::new(world);
    while timing.again().await? {
        let calls = buckets.into_iter().map(|(input, output)| world.all_reduce_into(input, output, Sum));
        buckets = try_join_all(Vec::from_iter(calls)).await?;
    }
    let serial = |index| sum_of_given(world.size(), index);
    if !buckets.iter().flat_map(|(_, output)| output).copied().eq((0..len).map(serial)) {
        return Err("a call gave wrong elements".into());
    }
    if rank.id() == 0 {
        super::print_row(csv, "buckets", bytes, timing.microseconds());
    }
    Ok(())
}
