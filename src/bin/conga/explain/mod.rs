//! `conga explain`: the protocol tables of rank 0 for each kind of peer, and the algorithms of the world.

mod algorithms;
mod measure;

use conga::prelude::*;
use conga_core::selection::{Capabilities, Costs, Operation, Table};

use crate::case::Fallible;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks.
    #[arg(short = 'n', long, default_value_t = 2, value_parser = crate::job::ranks(1))]
    pub ranks: usize,
    /// Also times every candidate at each power of two.
    #[arg(long)]
    measure: bool,
}

fn describe(lane: &Capabilities) -> String {
    let traits = [
        (lane.crosses_hosts, "crosses hosts"),
        (lane.carries_liveness, "carries liveness"),
        (lane.encrypts, "encrypts"),
        (lane.maps_memory, "maps shared and GPU memory"),
        (lane.reads_heap, "reads heaps"),
        (lane.has_rdma, "reads and writes registered memory"),
    ];
    let traits: Vec<_> = traits.into_iter().filter_map(|(has, name)| has.then_some(name)).collect();
    format!("{}: {}; inline up to {} B", lane.lane, traits.join(", "), lane.most_inline)
}

fn print(table: &Table, costs: &Costs) {
    for lane in &table.lanes {
        say!("lane {}", describe(lane));
    }
    say!(
        "\n{:<10}{:<8}{:>8}{:>10}  {:<12}{:<7}{:>22}  cost",
        "operation",
        "memory",
        "from B",
        "to B",
        "protocol",
        "lane",
        "predicted µs"
    );
    for (&operation, &memory) in
        Operation::ALL.iter().flat_map(|op| op.memories().iter().map(move |memory| (op, memory)))
    {
        let mut first = 0;
        for range in table.ranges(operation, memory) {
            let (route, cost) = (range.route, costs.of(operation, range.route));
            let time = |bytes| format!("{:.2}", cost.time(bytes) / 1e3);
            let (last, slowest) = if range.last == usize::MAX {
                ("∞".into(), "∞".into())
            } else {
                (range.last.to_string(), time(range.last))
            };
            let (overhead, latency, rate) = (cost.overhead / 1e3, cost.latency / 1e3, 1.0 / cost.per_byte);
            // CUDA is not started to measure it, so a GPU's routes borrow the host's figures.
            let source =
                if cost.measured && memory != conga::memory::MemoryKind::Device { "measured" } else { "assumed" };
            say!(
                "{operation:<10}{:<8}{first:>8}{last:>10}  {:<12}{:<7}{:>22}  {overhead:.2} + {latency:.2} µs, {rate:.2} GB/s ({source})",
                memory.to_string(),
                route.protocol,
                route.lane,
                format!("{} to {slowest}", time(first)),
            );
            first = range.last.saturating_add(1);
        }
    }
}

pub async fn run(rank: Rank, options: Options) -> Fallible<()> {
    let node = conga::__private::node(&rank);
    if options.measure && rank.size() != 2 {
        return Err("--measure takes a job of two ranks".into());
    }
    for other in conga_actors::counterparts(node) {
        let Some(partner) =
            [(0, other), (other, 0)].into_iter().find_map(|(one, two)| (one == rank.id()).then_some(two))
        else {
            continue;
        };
        // The link opens, and its further lanes get a moment to follow.
        rank.world().send_recv([0u8], partner, [0u8], partner, 0).await?;
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        let table = node.peer(partner)?.table().ok_or("the link did not open")?;
        if rank.id() == 0 {
            let kind = if table.lanes[0].crosses_hosts { "over the network" } else { "on this host" };
            say!("From rank 0 to rank {other}, {kind}\n");
            print(&table, &node.costs());
            say!("");
        }
        if options.measure {
            measure::run(&rank, &table).await?;
        }
    }
    if rank.id() == 0 {
        algorithms::print(node);
    }
    Ok(())
}
