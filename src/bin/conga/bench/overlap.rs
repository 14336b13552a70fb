//! `conga bench overlap`: how much of a call is left to wait for after its thread has done something else.

use std::time::{Duration, Instant};

use conga::prelude::*;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use super::caller::Caller;
use super::{given, sum_of_given};
use crate::case::Fallible;

const ROUNDS: usize = 7;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = crate::job::ranks(2))]
    pub ranks: usize,
    /// The thread that makes the calls.
    #[arg(long, value_enum, default_value_t = Caller::Rank)]
    pub caller: Caller,
    /// The size of each rank's buffer.
    #[arg(long, default_value = "32M", value_parser = super::size)]
    bytes: usize,
    /// Prints `test,bytes,microseconds`.
    #[arg(long)]
    csv: bool,
}

type InputAndOutput = (Vec<u32>, Vec<u32>);

#[derive(Clone, Copy)]
enum Test {
    AllReduce,
    /// Each rank sends to the next, and receives from the one before.
    Exchange,
}

impl Test {
    fn begin(
        self,
        world: &Group,
        (input, output): InputAndOutput,
    ) -> BoxFuture<'static, conga::Result<InputAndOutput>> {
        let (me, size) = (world.rank(), world.size());
        match self {
            Self::AllReduce => world.all_reduce_into(input, output, Sum).boxed(),
            Self::Exchange => {
                let exchange = world.send_recv(input, (me + 1) % size, output, (me + size - 1) % size, 0);
                exchange.map_ok(|(input, output, _)| (input, output)).boxed()
            }
        }
    }

    fn expected(self, world: &Group, index: usize) -> u32 {
        match self {
            Self::AllReduce => sum_of_given(world.size(), index),
            Self::Exchange => given((world.rank() + world.size() - 1) % world.size(), index),
        }
    }

    /// The median of the slowest rank's time in the call, in seconds, when its thread sleeps for `pause` after
    /// beginning it.
    async fn time(self, world: &Group, len: usize, pause: Duration) -> Fallible<f64> {
        let mut buffers = ((0..len).map(|index| given(world.rank(), index)).collect(), vec![0; len]);
        let mut times = [0.0; ROUNDS];
        for time in &mut times {
            buffers.1.fill(0);
            world.barrier().await?;
            let start = Instant::now();
            let call = self.begin(world, buffers);
            let to_begin = start.elapsed();
            std::thread::sleep(pause);
            let start = Instant::now();
            buffers = call.await?;
            let left = start.elapsed() + if pause.is_zero() { to_begin } else { Duration::ZERO };
            *time = world.all_reduce([left.as_secs_f64()], Max).await?[0];
        }
        if buffers.1.iter().enumerate().any(|(index, found)| *found != self.expected(world, index)) {
            return Err("a call gave wrong elements".into());
        }
        times.sort_by(f64::total_cmp);
        Ok(times[ROUNDS / 2])
    }
}

pub async fn run(rank: Rank, Options { bytes, csv, .. }: Options) -> Fallible<()> {
    let (world, len) = (rank.world(), bytes / size_of::<u32>());
    for (name, test) in [("allreduce", Test::AllReduce), ("exchange", Test::Exchange)] {
        let whole = test.time(world, len, Duration::ZERO).await?;
        let left = test.time(world, len, Duration::from_secs_f64(2.0 * whole)).await?;
        if rank.id() == 0 {
            super::print_row(csv, name, bytes, whole * 1e6);
            super::print_row(csv, &format!("{name}_left"), bytes, left * 1e6);
        }
    }
    Ok(())
}
