//! Parts of arrays, against lists of their places.

use conga::{ArrayExt, Section};
use ndarray::{Array3, s};

use crate::{assert_says, config, lanes, on_each};

#[test]
fn a_section_has_the_places_that_a_serial_loop_finds() {
    let mut random = fastrand::Rng::with_seed(22);
    for _ in 0..2000 {
        let shape = [(); 4].map(|()| random.usize(1..5));
        let ranges =
            shape.map(|len| if random.bool() { 0..len } else { random.usize(..=len / 2)..random.usize(len / 2..=len) });
        let is_inside = |place: &usize| {
            (0..4)
                .all(|axis| ranges[axis].contains(&(place / shape[axis + 1..].iter().product::<usize>() % shape[axis])))
        };
        let [start, len, stride, count] = [(); 4].map(|()| random.usize(..6));
        // The second may lie between the first's runs, or on them.
        let starts = [start, random.usize(..6)];
        let runs =
            starts.into_iter().flat_map(|start| (0..count).flat_map(move |run| (start + run * stride..).take(len)));
        let places: Vec<_> = (0..shape.iter().product()).filter(is_inside).chain(runs).chain(7..9).collect();
        let [first, second] = starts.map(|start| Section::strided(start, len, stride, count));
        let parts = [Section::subarray(shape, ranges).unwrap(), first, second, (7..9).into()];
        let (section, mut array) = (Section::from_iter(parts), Vec::from_iter(0..256usize));
        assert_eq!((section.len(), section.pack(&array).unwrap()), (places.len(), places.clone()));

        let (packed, mut serial) = (Vec::from_iter(1000..1000 + random.usize(..=places.len())), array.clone());
        places.iter().zip(&packed).for_each(|(place, value)| serial[*place] = *value);
        section.unpack(&packed, &mut array).unwrap();
        assert_eq!(array, serial);
    }
}

#[test]
fn a_section_that_does_not_fit_is_refused_and_changes_nothing() {
    let mut array = [1u8; 6];
    assert_says(Section::subarray([2, 3], [0..2, 1..4]).unwrap_err(), &["[2, 3]", "1..4"]);
    assert_says(Section::strided(0, 1, 3, 3).unpack(&[0; 3], &mut array).unwrap_err(), &["7 elements", "holds 6"]);
    assert_says(Section::from(0..2).unpack(&[0; 3], &mut array).unwrap_err(), &["3 elements", "of 2"]);
    assert!(Section::strided(2, 1, usize::MAX, 2).pack(&array).is_err());
    assert!(Section::strided(0, 2, 0, usize::MAX).pack(&array).is_err());
    assert!(Section::subarray([usize::MAX; 3], [1..2, 1..2, 1..2]).unwrap().pack(&array).is_err());
    assert_eq!(array, [1; 6]);
}

#[test]
fn a_column_travels_while_its_array_changes() {
    on_each(lanes(), 3, async |rank| {
        let (world, next, previous, rows) = (rank.world(), (rank.id() + 1) % 3, (rank.id() + 2) % 3, 20_001);
        let mut matrix = Vec::from_iter((0..3 * rows).map(|place| place * 3 + rank.id()));
        let incoming = Section::strided(0, 1, 3, rows).recv(world, previous, 4);
        let sent = Section::strided(2, 1, 3, rows - 1).send(world, &matrix, next, 4);
        matrix.fill(1);
        assert_eq!(futures::try_join!(incoming.finish(&mut matrix), sent)?.0.len, rows - 1);
        let serial = |place| if place % 3 == 0 && place / 3 < rows - 1 { (place + 2) * 3 + previous } else { 1 };
        assert!(matrix.into_iter().eq((0..3 * rows).map(serial)));
        Ok(())
    });
}

#[test]
fn a_send_that_ends_inside_an_element_leaves_the_rest_of_it() {
    on_each([config()], 1, async |rank| {
        let mut pairs = [[9u8; 2]; 3];
        rank.world().send([1u8, 2, 3], 0, 0).await?;
        Section::from(0..3).recv(rank.world(), 0, 0).finish(&mut pairs).await?;
        assert_eq!(pairs, [[1, 2], [3, 9], [9, 9]]);
        Ok(())
    });
}

#[test]
fn views_of_any_layout_travel_in_the_order_of_their_indices() {
    on_each([config()], 3, async |rank| {
        let (world, next, previous) = (rank.world(), (rank.id() + 1) % 3, (rank.id() + 2) % 3);
        let given = |rank: usize| Array3::from_shape_fn([5, 7, 3], |(z, y, x)| 1000 * rank + 100 * z + 10 * y + x);
        let mut cube = given(rank.id());
        let [whole, short] = [0, 1].map(|x| cube.slice(s![.., .., x]).recv(world, previous, x as u64));
        let sent =
            [cube.slice(s![..;-1, .., 2]).t().send(world, next, 0), cube.slice(s![0, ..2, 0]).send(world, next, 1)];
        cube.fill(1);
        cube.slice_mut(s![.., .., 0]).reversed_axes().finish(whole).await?;
        assert_eq!(cube.slice_mut(s![.., .., 1]).finish(short).await?.len, 2);
        futures::future::try_join_all(sent).await?;
        let serial = Array3::from_shape_fn([5, 7, 3], |place| match place {
            (z, y, 0) => given(previous)[[4 - z, y, 2]],
            (0, y @ ..2, 1) => given(previous)[[0, y, 0]],
            _ => 1,
        });
        assert_eq!(cube, serial);
        let misfit = cube.slice(s![0, 0, ..]).recv(world, previous, 2);
        assert_says(cube.finish(misfit).await.unwrap_err(), &["3 elements", "view of 105"]);
        Ok(())
    });
}
