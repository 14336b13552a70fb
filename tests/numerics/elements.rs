//! Numbers and structs, against serial answers.

use bytemuck::{Pod, Zeroable};
use conga::ReduceOp::{Average, BitAnd, BitOr, BitXor};
use conga::num_complex::{Complex32, Complex64};
use conga::prelude::*;
use conga::{Algorithm, Bool, Element, Error, Located, ReduceOp, Result, UserOp, e4m3, e5m2};

use crate::{assert_says, config, lanes, on_each, protocols};

fn noise(rank: usize, index: usize) -> u64 {
    ((rank * 7919 + index + 1) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32
}

/// `serial` is given each rank's element.
async fn check<T: Element>(world: &Group, op: ReduceOp, make: fn(u64) -> T, serial: fn([T; 3]) -> T) -> Result<()> {
    // A small call is replayed the second time. The longest has several slices.
    for (algorithm, len) in
        [("all-pairs", 5), ("all-pairs", 5), ("recursive-doubling", 1001), ("ring", 500_001 / size_of::<T>())]
    {
        let own: Vec<_> = (0..len).map(|index| make(noise(world.rank(), index))).collect();
        let totals = world.with_algorithm(&Algorithm::named(algorithm)).all_reduce(own, op).await?;
        let wrong = (0..len).find(|index| totals[*index] != serial([0, 1, 2].map(|rank| make(noise(rank, *index)))));
        assert_eq!(wrong, None, "{op} of {len} × {} by {algorithm}", T::DATA_TYPE);
    }
    Ok(())
}

#[test]
fn each_kind_of_number_reduces_as_a_serial_loop_does() {
    on_each(protocols().chain(lanes().last()), 3, async |rank| {
        let world = rank.world();
        check(world, Average, |x| x as i16, |[a, b, c]| a.wrapping_add(b).wrapping_add(c) / 3).await?;
        check(world, Max, |x| x as u16, |[a, b, c]| a.max(b).max(c)).await?;
        check(world, Min, |x| x as isize - (1 << 31), |[a, b, c]| a.min(b).min(c)).await?;
        check(world, Sum, |x| x as usize, |[a, b, c]| a + b + c).await?;
        // Any byte but 0 is true.
        let truth = |x| bytemuck::cast::<_, Bool>((x % 3) as u8);
        check(world, BitAnd, truth, |all| all.iter().all(|each| each.get()).into()).await?;
        check(world, BitOr, truth, |all| all.iter().any(|each| each.get()).into()).await?;
        check(world, BitXor, truth, |[a, b, c]| (a.get() ^ b.get() ^ c.get()).into()).await?;
        let complex = |x| Complex64::new((x % 19) as f64 - 9.0, (x % 23) as f64 - 11.0);
        check(world, Product, complex, |[a, b, c]| a * b * c).await?;
        check(world, Average, |x| Complex32::new((x % 19) as f32, (x % 23) as f32), |[a, b, c]| (a + b + c) / 3.0)
            .await?;
        // Their sums are exact in `f32`, and rounded once.
        let (short, long) = (|x| e4m3::from_f32((x % 281) as f32 - 140.0), |x| e5m2::from_f32((x % 2001) as f32));
        check(world, Sum, short, |all| e4m3::from_f32(all.map(e4m3::to_f32).iter().sum())).await?;
        check(world, Sum, long, |all| e5m2::from_f32(all.map(e5m2::to_f32).iter().sum())).await
    });
}

#[test]
fn one_number_is_a_buffer_and_an_operation_must_suit_it() {
    on_each([config()], 3, async |rank| {
        let world = rank.world();
        assert_eq!(world.all_reduce(rank.id() as f64, Sum).await?, 3.0);
        assert_eq!(world.all_reduce(Located::new(-(rank.id() as i16), 7), Min).await?.value(), -2);
        let refused = world.split(0, 0).await?.all_reduce(Complex32::ONE, Max).await;
        assert_says(refused.unwrap_err(), &["max is not defined on complex32"]);
        let refused = world.split(0, 0).await?.all_reduce(Bool::from(true), Sum).await;
        assert_says(refused.unwrap_err(), &["sum is not defined on bool"]);
        Ok(())
    });
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Element)]
#[repr(C)]
struct Body {
    place: [f32; 2],
    mass: u64,
}

/// The same bytes with another meaning.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Element)]
#[repr(C)]
struct Swapped {
    mass: u64,
    place: [f32; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable, Element)]
#[repr(transparent)]
struct Wrapped<T>(T);

fn bodies(rank: usize, len: usize) -> Vec<Body> {
    (0..len).map(|index| Body { place: [rank as f32, index as f32], mass: noise(rank, index) }).collect()
}

#[test]
fn a_struct_goes_through_sends_collectives_and_windows() {
    on_each(lanes(), 3, async |rank| {
        let (world, me, next, previous) = (rank.world(), rank.id(), (rank.id() + 1) % 3, (rank.id() + 2) % 3);
        let heavier = UserOp::new("heavier", |a: &mut Body, b| *a = if b.mass > a.mass { *b } else { *a });
        for len in [1, 1, 20_001] {
            let (_, got, status) = world.send_recv(bodies(me, len), next, bodies(9, len), previous, 0).await?;
            assert!(got == bodies(previous, len) && status.count::<Body>() == len);
            let (all, heaviest) =
                ([0, 1, 2].map(|rank| bodies(rank, len)), world.all_reduce(bodies(me, len), heavier.clone()));
            let serial = (0..len).map(|index| all.iter().map(|each| each[index]).max_by_key(|body| body.mass).unwrap());
            assert!(heaviest.await?.into_iter().eq(serial));
        }
        let window = world.window::<Body>("bodies", 3).open()?;
        let part = window.part(next).await?;
        window.put(part, &bodies(me, 3)).await?;
        assert_eq!(window.get(part).await?, bodies(me, 3));
        assert_says(window.fetch_op(part, Body::zeroed(), Sum).await.unwrap_err(), &["structs"]);
        window.fence().await
    });
}

#[test]
fn ranks_that_disagree_on_a_struct_get_a_mismatch() {
    on_each([config()], 2, async |rank| {
        let (world, group) = (rank.world(), rank.world().split(0, 0).await?);
        // The second call would be replayed if the types were alike.
        group.all_gather(Body::zeroed()).await?;
        let collective = if rank.id() == 0 {
            world.send(Body::zeroed(), 1, 0).await?;
            let window = world.window::<Body>("w", 1).open()?;
            assert_says(window.part(1).await.unwrap_err(), &["structs with layout"]);
            world.barrier().await?;
            group.all_gather(Body::zeroed()).await.map(drop)
        } else {
            assert_says(world.recv(Swapped::zeroed(), 0, 0).await.unwrap_err(), &["a struct with other fields"]);
            assert!(matches!(world.recv(Wrapped([0u8; 16]), 0, 0).await, Err(Error::Misfit { .. })));
            assert!(matches!(world.recv([0u8; 16], 0, 0).await, Err(Error::Misfit { .. })));
            world.recv(Body::zeroed(), 0, 0).await?;
            let _window = world.window::<Swapped>("w", 1).open()?;
            world.barrier().await?;
            group.all_gather(Swapped::zeroed()).await.map(drop)
        };
        assert_says(collective.unwrap_err(), &["a struct whose fields"]);
        Ok(())
    });
}

#[test]
fn windows_add_complex_numbers_and_combine_truths() {
    on_each(lanes(), 3, async |rank| {
        let world = rank.world();
        let (sums, truths) = (world.window::<Complex64>("sums", 1).open()?, world.window::<Bool>("truths", 1).open()?);
        let (sum, truth) = (sums.part(0).await?, truths.part(0).await?);
        sums.fetch_op(sum, Complex64::new(1.0, rank.id() as f64), Sum).await?;
        truths.fetch_op(truth, bytemuck::cast(1u8 << rank.id()), BitXor).await?;
        assert_says(sums.fetch_op(sum, Complex64::I, Product).await.unwrap_err(), &["complex64 by product"]);
        world.barrier().await?;
        assert_eq!(sums.get(sum).await?, [Complex64::new(3.0, 3.0)]);
        assert_eq!(bytemuck::cast_slice::<_, u8>(&truths.get(truth).await?), [1]);
        world.barrier().await
    });
}

#[test]
fn an_ndarray_goes_in_the_order_of_its_indices() {
    on_each([config()], 2, async |rank| {
        let (rows, columns) = (ndarray::array![[1, 2, 3], [4, 5, 6]], ndarray::array![[1, 4], [2, 5], [3, 6]]);
        let own = if rank.id() == 0 { rows.clone() } else { columns.reversed_axes() };
        assert_eq!(rank.world().all_reduce(own, Sum).await?, rows * 2u32);
        Ok(())
    });
}
