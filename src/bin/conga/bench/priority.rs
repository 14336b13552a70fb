//! `conga bench priority`: how long an urgent ask takes while bulk messages fill the same direction.

use std::cell::Cell;
use std::time::Instant;

use conga::prelude::*;
use futures::{StreamExt, TryStreamExt, stream};

use super::messages::{self, Echo, Ping};
use crate::case::Fallible;

const BULK_BYTES: usize = 64 << 20;
const BULK_MESSAGES: usize = 16;
/// This many loads fit within the limit on messages that wait for one actor's credit.
const MOST_WAITING: usize = 8;
const IDLE_ASKS: usize = 10_000;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks. Rank 0 sends to rank 1.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = crate::job::ranks(2))]
    pub ranks: usize,
    /// Prints `test,bytes,microseconds`.
    #[arg(long)]
    csv: bool,
}

#[conga::message]
struct Load(Attachment);

/// Whether the last load was this.
#[conga::message(reply = bool)]
struct LastLoadIs(Attachment);

#[derive(Default)]
struct BulkReceiver(Attachment);

impl Actor for BulkReceiver {
    type Context = Context<Self>;
}

impl Handler<Incoming<Load>> for BulkReceiver {
    type Result = ();

    fn handle(&mut self, load: Incoming<Load>, _: &mut Context<Self>) {
        self.0 = load.decode_field(&load.0).unwrap_or_default();
    }
}

impl Handler<Incoming<LastLoadIs>> for BulkReceiver {
    type Result = bool;

    fn handle(&mut self, check: Incoming<LastLoadIs>, _: &mut Context<Self>) -> bool {
        *self.0 == *check.0
    }
}

conga::remote!(BulkReceiver: Load, LastLoadIs);

/// Microseconds per message, with the next always waiting behind the one that is on its way.
async fn flood(sink: &Remote<BulkReceiver>, load: &Load, count: usize) -> conga::Result<f64> {
    let start = Instant::now();
    stream::iter(0..count).map(|_| sink.tell(load)).buffered(MOST_WAITING).try_collect::<()>().await?;
    sink.flush().await?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
}

/// The 99th percentile of back-to-back asks, in microseconds.
async fn p99(echo: &Remote<Echo>, go_on: impl Fn(usize) -> bool) -> conga::Result<f64> {
    let (ping, mut times) = (Ping { payload: messages::payload(8).into() }, Vec::new());
    while times.is_empty() || go_on(times.len()) {
        let start = Instant::now();
        echo.ask(&ping).await?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[times.len() * 99 / 100].as_secs_f64() * 1e6)
}

pub async fn run(rank: Rank, Options { csv, .. }: Options) -> Fallible<()> {
    rank.spawn("sink", BulkReceiver::default())?;
    let Some(echo) = messages::connect(&rank, 0).await? else { return Ok(()) };
    let (echo, sink) = (echo.with_priority(Priority::Critical), rank.lookup::<BulkReceiver>(1, "sink").await?);
    let (sink, load) = (sink.with_priority(Priority::Bulk), Load(messages::payload(BULK_BYTES).into()));

    let idle = p99(&echo, |asks| asks < IDLE_ASKS).await?;
    flood(&sink, &load, 4).await?;
    // The bulk messages are timed alone, since the asks would slow them down and so flatter the comparison.
    let bulk = flood(&sink, &load, BULK_MESSAGES).await?;
    let flooding = Cell::new(true);
    let flooded = async { flood(&sink, &load, BULK_MESSAGES).await.inspect(|_| flooding.set(false)) };
    let (_, loaded) = futures::try_join!(flooded, p99(&echo, |_| flooding.get()))?;
    if !sink.ask(&LastLoadIs(load.0)).await? {
        return Err("a bulk message arrived changed".into());
    }
    for (test, bytes, time) in
        [("critical_idle_p99", 8, idle), ("critical_loaded_p99", 8, loaded), ("bulk", BULK_BYTES, bulk)]
    {
        super::print_row(csv, test, bytes, time);
    }
    Ok(())
}
