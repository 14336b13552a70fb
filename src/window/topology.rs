//! Which ranks have ducts to which.

use conga_core::digest;

use crate::{Error, Result};

/// Which of a group's ranks write to which, by their numbers in that group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology(Shape);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Shape {
    Ring,
    Torus(Vec<usize>),
    Graph(Vec<Vec<usize>>),
}

/// One rank's edges.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Wiring {
    /// Each rank that this one writes to, with the index of that rank's outlet.
    pub readers: Vec<(usize, usize)>,
    /// Each rank that writes to this one, in the order of its outlets.
    pub writers: Vec<usize>,
    /// Describes the whole topology. Ranks compare it, to find out whether they passed the same one.
    pub name: String,
}

impl Topology {
    /// Inlet and outlet 0 face the previous rank, and 1 the next.
    pub fn ring() -> Self {
        Self(Shape::Ring)
    }

    /// Ranks fill a grid with these sides, the last coordinate fastest. Inlet and outlet `2 * d` face the lower
    /// neighbour along side `d`, and `2 * d + 1` the higher.
    pub fn torus(sides: &[usize]) -> Self {
        Self(Shape::Torus(sides.into()))
    }

    /// For each rank, those that it writes to, in the order of its inlets. Outlets are in the order of their writers.
    pub fn graph(readers: impl IntoIterator<Item: IntoIterator<Item = usize>>) -> Self {
        Self(Shape::Graph(readers.into_iter().map(Vec::from_iter).collect()))
    }

    pub(super) fn wiring(&self, rank: usize, ranks: usize) -> Result<Wiring> {
        match &self.0 {
            Shape::Ring => torus(&[ranks], rank, ranks),
            Shape::Torus(sides) => torus(sides, rank, ranks),
            Shape::Graph(lists) => graph(lists, rank, ranks),
        }
    }
}

fn torus(sides: &[usize], rank: usize, ranks: usize) -> Result<Wiring> {
    if sides.iter().try_fold(1, |product: usize, side| product.checked_mul(*side)) != Some(ranks) {
        return Err(Error::invalid(format!("a torus with sides {sides:?} does not have {ranks} ranks")));
    }
    let (mut writers, mut stride) = (Vec::new(), ranks);
    for side in sides {
        stride /= side;
        let at = rank / stride % side;
        writers.extend([side - 1, 1].map(|step| rank - at * stride + (at + step) % side * stride));
    }
    let readers = writers.iter().enumerate().map(|(face, neighbour)| (*neighbour, face ^ 1)).collect();
    Ok(Wiring { readers, writers, name: format!("a torus with sides {sides:?}") })
}

fn graph(lists: &[Vec<usize>], rank: usize, ranks: usize) -> Result<Wiring> {
    if lists.len() != ranks {
        return Err(Error::invalid(format!("the graph has {} lists for {ranks} ranks", lists.len())));
    }
    let edges = lists.iter().enumerate().flat_map(|(writer, list)| list.iter().map(move |reader| (writer, *reader)));
    let (mut readers, mut writers, mut outlets) = (Vec::new(), Vec::new(), vec![0; ranks]);
    for (writer, reader) in edges.clone() {
        let outlet = outlets.get_mut(reader).ok_or(Error::NoSuchRank { rank: reader, size: ranks })?;
        readers.extend((writer == rank).then_some((reader, *outlet)));
        writers.extend((reader == rank).then_some(writer));
        *outlet += 1;
    }
    let digest = digest(edges.map(|(writer, reader)| ((writer as u64) << 32 | reader as u64).to_le_bytes()));
    Ok(Wiring { readers, writers, name: format!("a graph with digest {digest:x}") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_inlet_meets_one_outlet_that_names_its_writer() {
        let graph = Topology::graph([vec![1, 1, 5], vec![], vec![2, 1], vec![0], vec![1], vec![0, 1]]);
        for topology in [Topology::ring(), Topology::torus(&[2, 1, 3]), graph] {
            let wirings: Vec<_> = (0..6).map(|rank| topology.wiring(rank, 6).unwrap()).collect();
            let mut outlets: Vec<Vec<_>> =
                wirings.iter().map(|each| each.writers.iter().copied().map(Some).collect()).collect();
            for (writer, wiring) in wirings.iter().enumerate() {
                for (reader, outlet) in &wiring.readers {
                    assert_eq!(outlets[*reader][*outlet].take(), Some(writer));
                }
            }
            assert!(outlets.iter().flatten().all(Option::is_none));
        }
        assert_eq!(Topology::torus(&[3, 4]).wiring(3, 12).unwrap().writers, [11, 7, 2, 0]);
    }
}
