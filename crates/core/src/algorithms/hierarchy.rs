//! Hierarchy: reduces within each host, runs another algorithm between the hosts, and spreads the result within each.
//! 3 rounds more than that algorithm takes for one rank per host, and only its bytes cross the network.
//!
//! `hierarchy` has one leader per host. In `hierarchical-ring`, several each lead a share of the buffer. In a
//! reduce_scatter or an allgather, which take 2 rounds, each rank of a host deals with its counterparts on the others.

use super::{Builtin, Model, all_pairs, binomial, dissemination, recursive_doubling, ring, star};
use crate::Collective;
use crate::choreography::{Choreography, Order, Part, Script, Shape, input, output, scratch};

static DOUBLING: &Builtin = &recursive_doubling::ALL[0];
static RING: &Builtin = &ring::ALL[0];
static BARRIER: &Builtin = &dissemination::ALL[0];
static BROADCAST: &Builtin = &binomial::ALL[0];

pub(super) static ALL: [Builtin; 6] = [
    Builtin::new(
        "hierarchy",
        Collective::Barrier,
        |script| all_reduce(script, 1, BARRIER),
        |model, _| time(model, 0.0, star::all_reduce_time, BARRIER),
    ),
    Builtin::new(
        "hierarchy",
        Collective::AllReduce,
        |script| all_reduce(script, 1, DOUBLING),
        |model, bytes| time(model, bytes, star::all_reduce_time, DOUBLING),
    )
    .order(Order::Any),
    Builtin::new(
        "hierarchical-ring",
        Collective::AllReduce,
        |script| all_reduce(script, leaders(script.shape()), RING),
        |model, bytes| {
            time(
                model,
                bytes,
                if model.placed.per_host.0 > 1 { all_pairs::all_reduce_time } else { star::all_reduce_time },
                RING,
            )
        },
    )
    .order(Order::Any)
    .chunks(|shape| leaders(shape) * shape.hosts().len()),
    Builtin::new("hierarchy", Collective::Broadcast, broadcast, |model, bytes| {
        time(model, bytes, BROADCAST.time, BROADCAST)
    }),
    Builtin::new("hierarchy", Collective::ReduceScatter, reduce_scatter, |model, bytes| blocks_time(model, bytes, 1))
        .order(Order::Any),
    Builtin::new("hierarchy", Collective::AllGather, all_gather, |model, bytes| blocks_time(model, bytes, 2)),
];

/// `place` is the collective's index in `all_pairs::ALL`.
fn blocks_time(model: &Model, bytes: f64, place: usize) -> f64 {
    time(model, bytes, all_pairs::ALL[place].time, &all_pairs::ALL[place])
}

fn time(model: &Model, bytes: f64, within: fn(&Model, f64) -> f64, between: &Builtin) -> f64 {
    model.levels().map_or(f64::INFINITY, |(host, hosts)| within(&host, bytes) + (between.time)(&hosts, bytes))
}

/// How many leaders each host has. Every leader has a link to every rank of its host, so their number is capped.
fn leaders(shape: &Shape) -> usize {
    shape.hosts().iter().map(Vec::len).min().unwrap_or(1).min(8)
}

fn all_reduce(script: &mut Script, leaders: usize, between: &'static Builtin) {
    let hosts = script.shape().hosts();
    let each = Choreography::chunks(between, &Shape::new(hosts.len()));
    // Each rank's host, and the chunks that it leads.
    let mut roles = vec![(&hosts[0], 0..0); script.ranks()];
    for (host, (place, rank)) in hosts.iter().flat_map(|host| host.iter().enumerate().map(move |rank| (host, rank))) {
        roles[*rank] = (host, if place < leaders { place * each..(place + 1) * each } else { 0..0 });
    }
    let (host, led) = (|rank: usize| roles[rank].0, |rank: usize| roles[rank].1.clone());

    script.sparse_round(
        |rank| host(rank)[..leaders].to_vec(),
        |steps, rank| {
            led(rank)
                .for_each(|chunk| steps.reduce(host(rank).iter().map(|from| input(*from, chunk)), scratch(rank, chunk)))
        },
    );
    script.side_by_side((0..leaders).map(|place| {
        Part::new(between)
            .among(hosts.iter().map(|host| host[place]))
            .with_output(move |rank, chunk| scratch(rank, place * each + chunk))
    }));
    script.sparse_round(
        |_| None,
        |steps, rank| led(rank).for_each(|chunk| steps.reduce([scratch(rank, chunk)], output(rank, chunk))),
    );
    script.sparse_round(
        |rank| host(rank).iter().copied().take_while(move |_| !led(rank).is_empty()),
        |steps, rank| {
            for &leader in host(rank)[..leaders].iter().filter(|leader| **leader != rank) {
                led(leader).for_each(|chunk| steps.copy(output(leader, chunk), output(rank, chunk)));
            }
        },
    );
}

fn broadcast(script: &mut Script) {
    let (root, mut hosts) = (script.root(), script.shape().hosts());
    hosts.iter_mut().for_each(|host| host.sort_by_key(|rank| *rank != root));
    hosts.sort_by_key(|host| host[0] != root);
    script.then(Part::new(BROADCAST).among(hosts.iter().map(|host| host[0])));
    script.side_by_side(hosts.into_iter().map(|host| Part::new(BROADCAST).among(host)));
}

/// The ranks of each host, and where each rank is among them.
struct HostLayout {
    hosts: Vec<Vec<usize>>,
    places: Vec<HostPlace>,
}

#[derive(Clone, Copy, Default)]
struct HostPlace {
    host: usize,
    index: usize,
}

impl HostLayout {
    fn of(shape: &Shape) -> Self {
        let (hosts, mut places) = (shape.hosts(), vec![HostPlace::default(); shape.ranks()]);
        for (host, ranks) in hosts.iter().enumerate() {
            for (index, rank) in ranks.iter().enumerate() {
                places[*rank] = HostPlace { host, index };
            }
        }
        Self { hosts, places }
    }

    fn neighbours(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.hosts[self.places[rank].host].iter().copied()
    }

    /// The rank of `host` that sends or receives `owner`'s block on behalf of that host.
    fn proxy(&self, host: usize, owner: usize) -> usize {
        self.hosts[host][self.places[owner].index % self.hosts[host].len()]
    }

    fn proxies(&self, owner: usize) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).map(move |host| self.proxy(host, owner))
    }

    /// The ranks for whose blocks `rank` is its host's proxy.
    fn owners(&self, rank: usize) -> impl Iterator<Item = usize> {
        let HostPlace { host, index } = self.places[rank];
        self.hosts.iter().flat_map(move |other| other.iter().copied().skip(index).step_by(self.hosts[host].len()))
    }
}

fn reduce_scatter(script: &mut Script) {
    let layout = HostLayout::of(script.shape());
    // Where a proxy keeps its host's part of a block.
    let part = |proxy: usize, owner: usize| {
        let HostPlace { host, index } = layout.places[owner];
        let proxies = layout.hosts[layout.places[proxy].host].len();
        scratch(proxy, index / proxies * layout.hosts.len() + host)
    };
    script.sparse_round(
        |rank| layout.neighbours(rank),
        |steps, rank| {
            for owner in layout.owners(rank) {
                steps.reduce(layout.neighbours(rank).map(|from| input(from, owner)), part(rank, owner));
            }
        },
    );
    script.sparse_round(
        |rank| layout.owners(rank),
        |steps, rank| steps.reduce(layout.proxies(rank).map(|proxy| part(proxy, rank)), output(rank, 0)),
    );
}

fn all_gather(script: &mut Script) {
    let layout = HostLayout::of(script.shape());
    script.sparse_round(
        |rank| layout.proxies(rank),
        |steps, rank| layout.owners(rank).for_each(|owner| steps.copy(input(owner, 0), output(rank, owner))),
    );
    script.sparse_round(
        |rank| layout.neighbours(rank),
        |steps, rank| {
            for proxy in layout.neighbours(rank).filter(|proxy| *proxy != rank) {
                layout.owners(proxy).for_each(|owner| steps.copy(output(proxy, owner), output(rank, owner)));
            }
        },
    );
}
