//! Cartesian groups.

use std::array::from_fn;
use std::collections::BTreeMap;
use std::ops::Range;

use conga_core::digest;
use futures::TryFutureExt;

use super::neighbours::Border;
use super::{Group, Neighbours, Section};
use crate::{Element, Error, Result};

/// A group whose ranks lie on a grid of `N` axes, numbered with the last coordinate varying fastest.
///
/// The manual's page *Grids and parts of arrays* has an example. A method that takes an axis panics if it is not below
/// `N`.
#[derive(Clone, Debug)]
pub struct Grid<const N: usize> {
    group: Group,
    shape: [usize; N],
    periodic: [bool; N],
}

/// Which ghost cells a [halo](Grid::halo) fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stencil {
    /// Those beyond the faces, as a 5- or 7-point stencil reads.
    Star,
    /// Those beyond the edges and corners too, as a 9- or 27-point stencil reads.
    Box,
}

fn coordinates<const N: usize>(shape: [usize; N], number: usize) -> [usize; N] {
    from_fn(|axis| number / shape[axis + 1..].iter().product::<usize>() % shape[axis])
}

fn number<const N: usize>(shape: [usize; N], coordinates: [usize; N]) -> usize {
    shape.into_iter().zip(coordinates).fold(0, |number, (len, coordinate)| number * len + coordinate)
}

/// Splits `product` into `count` descending factors of at most `most`, as evenly as possible: the first is as small as
/// it can be, then the second, and so on.
fn factors(product: usize, count: usize, most: usize) -> Option<Vec<usize>> {
    if count == 0 {
        return (product == 1).then(Vec::new);
    }
    let mut firsts = (1..=most.min(product)).filter(|first| product.is_multiple_of(*first));
    firsts.find_map(|first| Some([vec![first], factors(product / first, count - 1, first)?].concat()))
}

/// Chooses the axes of `shape` that are 0.
fn fill_in<const N: usize>(shape: [usize; N], ranks: usize) -> Result<[usize; N]> {
    let fixed = shape.iter().fold(1, |product, len| len.max(&1).saturating_mul(product));
    let chosen = factors(ranks / fixed, shape.iter().filter(|len| **len == 0).count(), ranks);
    let Some(mut chosen) = chosen.filter(|_| ranks.is_multiple_of(fixed)) else {
        return Err(Error::invalid(format!("{ranks} ranks do not make a grid of shape {shape:?}")));
    };
    Ok(shape.map(|len| if len == 0 { chosen.remove(0) } else { len }))
}

/// Each rank's number on the grid, given its host. The grid is cut into equal boxes, as large and as near to cubes as
/// lets each lie on one host.
fn place<const N: usize>(shape: [usize; N], hosts: impl Iterator<Item = u64>) -> Vec<usize> {
    let mut by_host = BTreeMap::<_, Vec<_>>::new();
    for (rank, host) in hosts.enumerate() {
        by_host.entry(host).or_default().push(rank);
    }
    let mut by_host: Vec<_> = by_host.into_values().collect();
    by_host.sort();
    let divides_all = |len: &usize| by_host.iter().all(|ranks| ranks.len().is_multiple_of(*len));
    let volume = (1..=by_host[0].len()).rfind(divides_all).unwrap_or(1);
    let (mut block, mut left) = ([1; N], volume);
    // From the largest prime factor down, each goes to the shortest side that has room for it.
    let is_prime = |factor: &usize| (2..=factor.isqrt()).all(|below| !factor.is_multiple_of(below));
    while let Some(prime) = (2..=left).filter(|factor| left.is_multiple_of(*factor)).rfind(is_prime) {
        let fitting = (0..N).rev().filter(|axis| (shape[*axis] / block[*axis]).is_multiple_of(prime));
        block[fitting.min_by_key(|axis| block[*axis]).expect("the volume divides the grid's")] *= prime;
        left /= prime;
    }
    let (blocks, ranks) = (from_fn(|axis| shape[axis] / block[axis]), by_host.concat());
    let mut numbers = vec![0; ranks.len()];
    for (index, rank) in ranks.into_iter().enumerate() {
        let (outer, inner) = (coordinates::<N>(blocks, index / volume), coordinates(block, index % volume));
        numbers[rank] = number(shape, from_fn(|axis| outer[axis] * block[axis] + inner[axis]));
    }
    numbers
}

impl<const N: usize> Grid<N> {
    /// Lays out the ranks of `group`, all of which call it with the same arguments. Each 0 in `shape` is chosen, as
    /// evenly as possible. A `periodic` axis wraps around.
    ///
    /// Ranks are renumbered so that neighbours share a host where they can. On one host they keep their numbers.
    ///
    /// # Cancel safety
    /// As for [`Group::split`].
    pub fn new(
        group: &Group,
        shape: [usize; N],
        periodic: [bool; N],
    ) -> impl Future<Output = Result<Self>> + Send + use<N> {
        let shape = fill_in(shape, group.size());
        let choice = shape.clone().map(|shape| {
            let numbers = place(shape, group.ids().map(|id| group.node().peers[id].host.into()));
            let agreed = shape.into_iter().chain(periodic.map(usize::from)).map(|word| (word as u64).to_le_bytes());
            (Some((0, numbers[group.rank()] as i64)), digest(agreed))
        });
        let group = group.divide(choice);
        async move { Ok(Self { group: group.await?.expect("a rank is in its own colour"), shape: shape?, periodic }) }
    }

    /// Its ranks, for collectives and sends.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// How many ranks lie along each axis.
    pub fn shape(&self) -> [usize; N] {
        self.shape
    }

    /// Where this rank lies.
    pub fn coordinates(&self) -> [usize; N] {
        coordinates(self.shape, self.group.rank())
    }

    /// Where `rank` lies, if there is one.
    pub fn coordinates_of(&self, rank: usize) -> Option<[usize; N]> {
        (rank < self.group.size()).then(|| coordinates(self.shape, rank))
    }

    /// The rank at `coordinates`, unless they lie beyond an open edge.
    pub fn rank_at(&self, coordinates: [isize; N]) -> Option<usize> {
        let wrapped: [_; N] = from_fn(|axis| coordinates[axis].rem_euclid(self.shape[axis] as isize));
        let is_inside = (0..N).all(|axis| self.periodic[axis] || wrapped[axis] == coordinates[axis]);
        is_inside.then(|| number(self.shape, wrapped.map(isize::unsigned_abs)))
    }

    fn beside(&self, offset: [isize; N]) -> Option<usize> {
        let own = self.coordinates();
        self.rank_at(from_fn(|axis| offset[axis].saturating_add_unsigned(own[axis])))
    }

    /// The rank that lies `steps` from this one along `axis`, unless that is beyond an open edge.
    pub fn shift(&self, axis: usize, steps: isize) -> Option<usize> {
        let mut offset = [0; N];
        offset[axis] = if self.periodic[axis] { steps % self.shape[axis] as isize } else { steps };
        self.beside(offset)
    }

    /// This rank's share of an array of `shape` that is spread over the grid. Shares differ by at most one along an
    /// axis.
    pub fn share(&self, shape: [usize; N]) -> [Range<usize>; N] {
        let own = self.coordinates();
        from_fn(|axis| {
            let start = |at: usize| (shape[axis] as u128 * at as u128 / self.shape[axis] as u128) as usize;
            start(own[axis])..start(own[axis] + 1)
        })
    }

    /// Makes a grid of the ranks that differ from this one only along `axes`, such as its row. It is a collective call.
    ///
    /// # Cancel safety
    /// As for [`Group::split`].
    pub fn sub_grid<const M: usize>(
        &self,
        axes: [usize; M],
    ) -> impl Future<Output = Result<Grid<M>>> + Send + use<N, M> {
        let (own, shape, periodic) =
            (self.coordinates(), axes.map(|axis| self.shape[axis]), axes.map(|axis| self.periodic[axis]));
        let choice = match (0..M).all(|index| !axes[..index].contains(&axes[index])) {
            false => Err(Error::invalid(format!("the axes {axes:?} of a sub-grid repeat"))),
            true => {
                let colour = number(self.shape, from_fn(|axis| if axes.contains(&axis) { 0 } else { own[axis] }));
                let key = number(shape, axes.map(|axis| own[axis]));
                Ok((Some((colour as u64, key as i64)), digest(axes.map(|axis| (axis as u64).to_le_bytes()))))
            }
        };
        let group = self.group.divide(choice);
        group.map_ok(move |group| Grid { group: group.expect("a rank is in its own colour"), shape, periodic })
    }

    /// Makes the exchange that fills ghost cells. This rank's array has `interior` cells along each axis, and `width`
    /// ghosts on both sides of those. Ghosts beyond an open edge are left alone. It is a collective call, which fails
    /// if any rank's interior is thinner than `width`.
    ///
    /// # Cancel safety
    /// As for [`Group::split`].
    pub fn halo<T: Element>(
        &self,
        interior: [usize; N],
        width: usize,
        stencil: Stencil,
    ) -> impl Future<Output = Result<Neighbours<T>>> + Send + use<N, T> {
        let len = interior
            .iter()
            .fold(1, |len: usize, axis| len.saturating_mul(axis.saturating_add(width.saturating_mul(2))));
        Neighbours::of(&self.group, self.borders(interior, width, stencil)).map_ok(move |mut halo| {
            halo.array_len = Some(len);
            halo
        })
    }

    /// The sections to send and to receive. Each direction's send is listed with the receive from the opposite one, so
    /// that they pair up even if the same rank lies on both sides.
    fn borders(&self, interior: [usize; N], width: usize, stencil: Stencil) -> Result<[Vec<Border>; 2]> {
        if interior.iter().any(|len| !(width..=isize::MAX as usize / 3).contains(len)) {
            return Err(Error::invalid(format!("an interior of {interior:?} cannot fill a halo of width {width}")));
        }
        let section = |direction: [isize; N], is_ghost: bool| {
            let ranges = from_fn(|axis| match (direction[axis], is_ghost) {
                (0, _) => width..width + interior[axis],
                (-1, true) => 0..width,
                (-1, false) => width..2 * width,
                (_, false) => interior[axis]..interior[axis] + width,
                (_, true) => interior[axis] + width..interior[axis] + 2 * width,
            });
            Section::subarray(interior.map(|len| len + 2 * width), ranges)
        };
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for direction in (0..3usize.pow(N as u32)).map(|each| coordinates([3; N], each).map(|at| at as isize - 1)) {
            let (axes, opposite) = (direction.iter().filter(|step| **step != 0).count(), direction.map(|step| -step));
            if axes == 1 || (axes > 1 && stencil == Stencil::Box) {
                let lens = (0..N).map(|axis| if direction[axis] == 0 { interior[axis] } else { width });
                let shape = digest(lens.map(|len| (len as u64).to_le_bytes()));
                let (border, ghosts) = (section(direction, false)?, section(opposite, true)?);
                sends.extend(self.beside(direction).map(|rank| (rank, border, shape)));
                receives.extend(self.beside(opposite).map(|rank| (rank, ghosts, shape)));
            }
        }
        Ok([sends, receives])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_axes_are_as_even_as_possible() {
        assert_eq!(fill_in([0, 0], 72), Ok([9, 8]));
        assert_eq!(fill_in([0, 0, 0], 12), Ok([3, 2, 2]));
        assert_eq!(fill_in([0, 3, 0], 21), Ok([7, 3, 1]));
        for shape in [[2, 2], [0, 4], [usize::MAX, 7], [12, 0]] {
            assert!(fill_in(shape, 6).is_err(), "{shape:?}");
        }
    }

    #[test]
    fn a_hosts_ranks_make_a_cube_however_they_were_dealt() {
        for host_of in [|rank: u64| rank / 8, |rank: u64| rank % 8] {
            let numbers = place([4; 3], (0..64).map(host_of));
            let mut cubes = BTreeMap::new();
            for (rank, number) in (0..).zip(&numbers) {
                let cube = coordinates([4; 3], *number).map(|at| at / 2);
                assert_eq!(*cubes.entry(host_of(rank)).or_insert(cube), cube);
            }
            assert!((0..64).all(|number| numbers.contains(&number)));
        }
        assert_eq!(place([3, 4], [7; 12].into_iter()), Vec::from_iter(0..12));
        assert_eq!(place([5], [1, 0, 1, 0, 1].into_iter()), [0, 3, 1, 4, 2]);
    }
}
