//! `conga bench suite`: the rows that are compared with MPI and Gloo.

use conga::prelude::*;
use conga::{Buffer, Collective, DataType, blocking};

use crate::case::method::Timing;

use super::caller::Caller;
use super::{messages, sends, windows};
use crate::case::{BufferKind, Case, Fallible, Storage};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const MESSAGE_SIZES: &[usize] = &[8, 4 * KIB, 64 * KIB, MIB];
const ALLREDUCE_SIZES: &[usize] = &[8, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB];
const COPY_SIZES: &[usize] = &[4 * KIB, MIB, 16 * MIB];

#[derive(Clone, Copy)]
enum Test {
    Pingpong,
    Stream,
    SendPingpong,
    SendStream,
    Barrier,
    Collective(Collective),
    /// With equal counts.
    VariedAllToAll,
    Put,
}

const TESTS: [(&str, Test, &[usize]); 12] = [
    ("pingpong", Test::Pingpong, MESSAGE_SIZES),
    ("stream", Test::Stream, MESSAGE_SIZES),
    ("sendrecv", Test::SendPingpong, MESSAGE_SIZES),
    ("sendstream", Test::SendStream, MESSAGE_SIZES),
    ("barrier", Test::Barrier, &[0]),
    ("allreduce", Test::Collective(Collective::AllReduce), ALLREDUCE_SIZES),
    ("broadcast", Test::Collective(Collective::Broadcast), COPY_SIZES),
    ("allgather", Test::Collective(Collective::AllGather), COPY_SIZES),
    ("reduce_scatter", Test::Collective(Collective::ReduceScatter), COPY_SIZES),
    ("alltoall", Test::Collective(Collective::AllToAll), COPY_SIZES),
    ("alltoallv", Test::VariedAllToAll, COPY_SIZES),
    ("put", Test::Put, MESSAGE_SIZES),
];

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = crate::job::ranks(2))]
    pub ranks: usize,
    /// Where the collectives' buffers come from.
    #[arg(long, value_enum, default_value_t = BufferKind::Heap)]
    buffers: BufferKind,
    /// The thread that makes the calls.
    #[arg(long, value_enum, default_value_t = Caller::Rank)]
    pub caller: Caller,
    /// Prints `test,bytes,microseconds`.
    #[arg(long)]
    csv: bool,
    /// Runs only the tests with these names.
    #[arg(value_parser = TESTS.map(|(name, ..)| name))]
    tests: Vec<String>,
}

pub async fn run(rank: Rank, options: Options) -> Fallible<()> {
    let (world, caller) = (rank.world(), options.caller);
    let is_wanted = |name: &str| options.tests.is_empty() || options.tests.iter().any(|wanted| wanted == name);
    let tests = TESTS.into_iter().filter(|(name, ..)| is_wanted(name));
    let rows: Vec<_> =
        tests.flat_map(|(name, test, sizes)| sizes.iter().map(move |bytes| (name, test, *bytes))).collect();
    let (progress, echo) = (super::progress(&rank, rows.len()), messages::connect(&rank, MIB).await?);
    for (name, test, bytes) in rows {
        let time = match test {
            Test::Pingpong => messages::pingpong(world, echo.as_ref(), caller, bytes).await?,
            Test::Stream => messages::stream(world, echo.as_ref(), caller, bytes).await?,
            Test::SendPingpong => sends::pingpong(world, caller, bytes).await?,
            Test::SendStream => sends::stream(world, caller, bytes).await?,
            Test::Barrier => barrier(world, caller).await?,
            Test::Collective(kind) => collective(&rank, &options, kind, false, bytes).await?,
            Test::VariedAllToAll => collective(&rank, &options, Collective::AllToAll, true, bytes).await?,
            Test::Put => windows::put(world, bytes).await?,
        };
        if rank.id() == 0 {
            progress.suspend(|| super::print_row(options.csv, name, bytes, time));
            progress.inc(1);
        }
    }
    Ok(())
}

async fn barrier(world: &Group, caller: Caller) -> Fallible<f64> {
    let (mut timing, blocking) = (Timing::new(world), caller.blocking::<_, blocking::Group>(world));
    while timing.again().await? {
        match &blocking {
            Some(world) => world.barrier()?,
            None => world.barrier().await?,
        }
    }
    Ok(timing.microseconds())
}

/// What the timed loop needs of a buffer.
trait Timed: Buffer<Element = f32> {
    fn rewrite(&mut self, from: &Self) -> Fallible<()>;
    fn on_host(&mut self) -> Fallible<&mut [f32]>;
    fn into_storage(self) -> Storage<f32>;
}

impl Timed for Vec<f32> {
    fn rewrite(&mut self, from: &Self) -> Fallible<()> {
        self.copy_from_slice(from);
        Ok(())
    }

    fn on_host(&mut self) -> Fallible<&mut [f32]> {
        Ok(self)
    }

    fn into_storage(self) -> Storage<f32> {
        Storage::Heap(self)
    }
}

impl Timed for Storage<f32> {
    fn rewrite(&mut self, from: &Self) -> Fallible<()> {
        self.rewrite(from)
    }

    fn on_host(&mut self) -> Fallible<&mut [f32]> {
        self.on_host()
    }

    fn into_storage(self) -> Self {
        self
    }
}

async fn collective(rank: &Rank, options: &Options, kind: Collective, is_varied: bool, bytes: usize) -> Fallible<f64> {
    let case = Case::sized(kind, DataType::F32, Sum, bytes, rank.size());
    match case.buffers::<f32>(rank, options.buffers).await? {
        // Programs pass plain `Vec`s. Moving the enum around them would add a tenth to a small call.
        [Storage::Heap(source), Storage::Heap(input), Storage::Heap(output)] => {
            time(rank, options.caller, case, is_varied, [source, input, output]).await
        }
        others => time(rank, options.caller, case, is_varied, others).await,
    }
}

async fn time<B: Timed>(rank: &Rank, caller: Caller, case: Case, is_varied: bool, buffers: [B; 3]) -> Fallible<f64> {
    let (world, kind) = (rank.world(), case.collective);
    let counts = vec![case.count; rank.size()];
    let blocking = caller.blocking::<_, blocking::Group>(world);
    let [source, mut input, mut output] = buffers;
    let (mut timing, has_input, root) = (Timing::new(world), case.has_input(rank), case.root);
    while timing.again().await? {
        if has_input {
            input.rewrite(&source)?;
        }
        if let Some(world) = &blocking {
            let (from, into) = (input.on_host()?, output.on_host()?);
            match kind {
                _ if is_varied => world.all_to_all_varied(from, into, &counts, &counts)?,
                Collective::AllReduce => world.all_reduce(from, Sum)?,
                Collective::Broadcast => world.broadcast(from, root)?,
                Collective::AllGather => world.all_gather_into(from, into)?,
                Collective::ReduceScatter => world.reduce_scatter_into(from, into, Sum)?,
                _ => world.all_to_all_into(from, into)?,
            }
            continue;
        }
        match kind {
            _ if is_varied => (input, output) = world.all_to_all_varied(input, output, &counts, &counts).await?,
            Collective::AllReduce => input = world.all_reduce(input, Sum).await?,
            Collective::Broadcast => input = world.broadcast(input, root).await?,
            Collective::AllGather => (input, output) = world.all_gather_into(input, output).await?,
            Collective::ReduceScatter => (input, output) = world.reduce_scatter_into(input, output, Sum).await?,
            _ => (input, output) = world.all_to_all_into(input, output).await?,
        }
    }
    match case.count_wrong(rank, input.into_storage(), output.into_storage()).await? {
        0 => Ok(timing.microseconds()),
        wrong => Err(format!("{case} gave {wrong} wrong elements").into()),
    }
}
