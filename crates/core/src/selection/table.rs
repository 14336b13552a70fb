//! The routes to one kind of peer.

use std::ops::RangeInclusive;

use super::envelope::{CostLine, lower_envelope};
use super::{Capabilities, Cost, Costs, Operation, Protocol, Route};
use crate::memory::MemoryKind;

/// The longest send whose two buffers a last-level cache is taken to hold.
const CACHED_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct Candidate {
    pub route: Route,
    pub sizes: RangeInclusive<usize>,
    pub cost: Cost,
}

impl Candidate {
    /// Every route that the lanes allow.
    pub fn all(operation: Operation, memory: MemoryKind, lanes: &[Capabilities], costs: &Costs) -> Vec<Self> {
        let routes = lanes.iter().flat_map(|lane| Protocol::ALL.iter().map(move |protocol| (*protocol, lane)));
        let candidates = routes.filter_map(|(protocol, lane)| {
            let route = Route { protocol, lane: lane.lane };
            Some(Self { route, sizes: protocol.sizes(operation, memory, lane)?, cost: costs.of(operation, route) })
        });
        let mut candidates: Vec<_> = candidates.collect();
        // Beyond the caches, a copy is bound by memory. A rendezvous then wins, since it copies on two cores, and
        // reading in place uses only one.
        let lent_send = operation == Operation::Send && memory == MemoryKind::Shared;
        let in_place = candidates.iter_mut().find(|each| lent_send && each.route.protocol == Protocol::InPlace);
        let uncached = in_place.map(|cached| {
            let pulled = costs.get(Route { protocol: Protocol::Rendezvous, ..cached.route });
            cached.sizes = *cached.sizes.start()..=CACHED_BYTES;
            let cost = Cost { per_byte: cached.cost.per_byte.max(1.25 * pulled.per_byte), ..cached.cost };
            Self { route: cached.route, sizes: CACHED_BYTES + 1..=usize::MAX, cost }
        });
        candidates.extend(uncached);
        candidates
    }
}

#[derive(Clone, Copy, Debug)]
pub struct RouteRange {
    /// The range's largest size. It begins after the range before it.
    pub last: usize,
    pub route: Route,
}

#[derive(Debug)]
pub struct Table {
    pub lanes: Vec<Capabilities>,
    ranges: [[Box<[RouteRange]>; 3]; Operation::ALL.len()],
}

#[inline]
fn column(memory: MemoryKind) -> usize {
    match memory {
        MemoryKind::Shared => 1,
        MemoryKind::Device => 2,
        _ => 0,
    }
}

impl Table {
    /// `lanes` must not be empty.
    pub fn new(lanes: Vec<Capabilities>, costs: &Costs) -> Self {
        let mut ranges: [[Box<[RouteRange]>; 3]; Operation::ALL.len()] = Default::default();
        for (&operation, &memory) in Operation::ALL.iter().flat_map(|op| op.memories().iter().map(move |m| (op, m))) {
            let candidates = Candidate::all(operation, memory, &lanes, costs);
            let lines = candidates.iter().map(|Candidate { route, sizes, cost }| {
                let handicap = costs.handicap(*route);
                CostLine { sizes: sizes.clone(), fixed: cost.fixed() * handicap, per_byte: cost.per_byte * handicap }
            });
            let envelope = lower_envelope(&lines.collect::<Vec<_>>()).into_iter().map(|(last, winner)| RouteRange {
                last,
                route: candidates[winner.expect("any one lane carries every size")].route,
            });
            ranges[operation as usize][column(memory)] = envelope.collect();
        }
        Self { lanes, ranges }
    }

    #[inline]
    pub fn ranges(&self, operation: Operation, memory: MemoryKind) -> &[RouteRange] {
        &self.ranges[operation as usize][column(memory)]
    }

    #[inline]
    pub fn route(&self, operation: Operation, memory: MemoryKind, bytes: usize) -> Route {
        self.ranges(operation, memory)
            .iter()
            .find(|range| bytes <= range.last)
            .expect("the last range has no end")
            .route
    }
}

#[cfg(test)]
mod tests {
    use super::super::{CostSetting, Lane, Override};
    use super::*;

    #[test]
    fn a_protocol_drops_out_without_what_it_needs() {
        let first = |protocol| Override { lane: None, protocol: Some(protocol), setting: CostSetting::First };
        let costs = Costs::default().overridden(&[first(Protocol::SingleCopy), first(Protocol::InPlace)]);
        let chosen = |lane, memory| Table::new(vec![lane], &costs).route(Operation::Copy, memory, 1 << 20).protocol;
        let (shm, tls) = (Lane::Shm.capabilities(), Lane::Tls.capabilities());
        assert_eq!(chosen(shm, MemoryKind::Host), Protocol::SingleCopy);
        assert_eq!(chosen(shm, MemoryKind::Shared), Protocol::InPlace);
        assert_eq!(chosen(Capabilities { reads_heap: false, ..shm }, MemoryKind::Host), Protocol::Eager);
        assert_eq!(chosen(tls, MemoryKind::Shared), Protocol::Eager);
        assert_eq!(chosen(tls, MemoryKind::Device), Protocol::Streamed);
    }

    #[test]
    fn lanes_split_the_sizes_where_their_costs_cross() {
        let set = |lane, nanoseconds, bytes_per_second| Override {
            lane: Some(lane),
            protocol: None,
            setting: CostSetting::Set { nanoseconds, bytes_per_second },
        };
        let costs = Costs::default().overridden(&[set(Lane::Quic, 1000.0, 0.5e9), set(Lane::Tls, 11_000.5, 1e9)]);
        let table = Table::new(vec![Lane::Quic.capabilities(), Lane::Tls.capabilities()], &costs);
        let lanes =
            [0, 10_000, 10_001, 1 << 40].map(|size| table.route(Operation::Message, MemoryKind::Host, size).lane);
        assert_eq!(lanes, [Lane::Quic, Lane::Quic, Lane::Tls, Lane::Tls]);
    }

    #[test]
    fn what_is_off_remains_the_last_resort() {
        let costs = Costs::default().overridden(&[Override {
            lane: None,
            protocol: Some(Protocol::Eager),
            setting: CostSetting::Off,
        }]);
        let table = Table::new(vec![Lane::Shm.capabilities()], &costs);
        let chosen = [16 << 10, 17 << 10].map(|size| table.route(Operation::Message, MemoryKind::Host, size).protocol);
        assert_eq!(chosen, [Protocol::Inline, Protocol::Eager]);
    }
}
