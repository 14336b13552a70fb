//! Times every candidate of a table through the public API, by making each the first choice in turn.

use conga::memory::MemoryKind;
use conga::prelude::*;
use conga_core::limits::SLICE_BYTES;
use conga_core::selection::{Candidate, CostSetting, Operation, Override, Protocol, Route, Table};

use crate::bench::messages::{self, Echo, Ping};
use crate::case::method::round;
use crate::case::{BufferKind, Fallible, Storage};

const LARGEST: usize = 16 << 20;
const ROUNDS: usize = 9;
const ROUND_SECONDS: f64 = 0.001;
/// What a ping adds to its payload.
const PING_BYTES: usize = 8;

/// One operation at one size, between two ranks.
struct Trial<'a> {
    rank: &'a Rank,
    echo: Option<&'a Remote<Echo>>,
    operation: Operation,
    ping: Ping,
    source: Storage<u8>,
    buffers: Option<(Storage<u8>, Storage<u8>)>,
}

impl Trial<'_> {
    /// Two transfers, one after the other.
    async fn call(&mut self) -> Fallible<()> {
        let (world, other) = (self.rank.world(), 1 - self.rank.id());
        let (mut one, mut two) = self.buffers.take().ok_or("the buffers were lost")?;
        match (self.operation, self.echo) {
            (Operation::Message, Some(echo)) => self.ping.payload = echo.ask(&self.ping).await?,
            (Operation::Message, None) => {}
            (Operation::Send, Some(_)) => one = world.recv(world.send(one, other, 0).await?, other, 0).await?.0,
            (Operation::Send, None) => one = world.send(world.recv(one, other, 0).await?.0, other, 0).await?,
            (Operation::Copy, _) => one = world.broadcast(world.broadcast(one, 0).await?, 1).await?,
            (Operation::Reduce, _) => {
                for _ in 0..2 {
                    // As in use, the input is fresh in its own rank's cache.
                    two.rewrite(&self.source)?;
                    (two, one) = world.reduce_scatter_into(two, one, Max).await?;
                }
            }
        }
        self.buffers = Some((one, two));
        Ok(())
    }

    /// Each route's median time for one transfer, in microseconds. They take turns, since the host's speed drifts.
    async fn times(&mut self, routes: &[Route]) -> Fallible<Vec<f64>> {
        let (world, node) = (self.rank.world(), conga::__private::node(self.rank));
        let (costs, mut times) = (node.costs(), vec![Vec::new(); routes.len()]);
        let calls = ((ROUND_SECONDS / round(world, 2, &mut async || self.call().await).await?) as usize).max(2);
        for (index, route) in routes.iter().enumerate().cycle().take(ROUNDS * routes.len()) {
            let first =
                Override { lane: Some(route.lane), protocol: Some(route.protocol), setting: CostSetting::First };
            node.set_costs(costs.clone().overridden(&[first]));
            round(world, 1, &mut async || self.call().await).await?;
            times[index].push(round(world, calls, &mut async || self.call().await).await? * 1e6 / 2.0);
        }
        node.set_costs(costs);
        times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
        Ok(times.iter().map(|times| times[ROUNDS / 2]).collect())
    }
}

pub async fn run(rank: &Rank, table: &Table) -> Fallible<()> {
    let (echo, costs) = (messages::connect(rank, 0).await?, conga::__private::node(rank).costs());
    let report = |line: String| {
        if rank.id() == 0 {
            say!("{line}");
        }
    };
    report(format!("{:<10}{:<8}{:>9}{:>13}  observed µs; * is chosen", "operation", "memory", "bytes", "chosen/best"));
    let mut worst = 1f64;
    for (&operation, &memory) in
        Operation::ALL.iter().flat_map(|op| op.memories().iter().map(move |memory| (op, memory)))
    {
        let candidates = Candidate::all(operation, memory, &table.lanes, &costs);
        let buffers = if memory == MemoryKind::Shared { BufferKind::Shared } else { BufferKind::Heap };
        let largest = if matches!(operation, Operation::Message | Operation::Send) { LARGEST } else { SLICE_BYTES };
        for bytes in (3..).map(|power| 1 << power).take_while(|bytes| *bytes <= largest && memory != MemoryKind::Device)
        {
            let mut routes: Vec<_> =
                candidates.iter().filter(|each| each.sizes.contains(&bytes)).map(|each| each.route).collect();
            // Both ranks must try the same ones.
            let encoded = routes.iter().fold(0u64, |bits, route| bits | bit(route));
            let [common] = rank.world().all_reduce([encoded], conga::ReduceOp::BitAnd).await?;
            routes.retain(|route| common & bit(route) != 0);
            routes.sort_by_key(bit);

            let filled = async |len| Storage::filled(rank, buffers, &messages::payload(len)).await;
            let ping = Ping { payload: messages::payload(bytes - PING_BYTES).into() };
            let both = 2 * bytes.min(SLICE_BYTES);
            let (source, buffers) = (filled(both).await?, Some((filled(bytes).await?, filled(both).await?)));
            let times = Trial { rank, echo: echo.as_ref(), operation, ping, source, buffers }.times(&routes).await?;

            let (chosen, best) =
                (table.route(operation, memory, bytes), times.iter().copied().fold(f64::MAX, f64::min));
            let ratio = routes.iter().position(|route| *route == chosen).map_or(1.0, |index| times[index] / best);
            let observed = routes.iter().zip(times).map(|(route, time)| {
                format!("{}/{} {time:.2}{}", route.lane, route.protocol, if *route == chosen { "*" } else { "" })
            });
            report(format!(
                "{operation:<10}{:<8}{bytes:>9}{ratio:>13.2}  {}",
                memory.to_string(),
                observed.collect::<Vec<_>>().join(", ")
            ));
            worst = worst.max(ratio);
        }
    }
    report(format!("\nAt worst the chosen one took {worst:.2} times as long as the best.\n"));
    Ok(())
}

fn bit(route: &Route) -> u64 {
    1 << (route.lane as usize * Protocol::ALL.len() + route.protocol as usize)
}
