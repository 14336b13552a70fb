//! One flaw of each kind.

use super::*;
use crate::algorithms::builtin;
use crate::choreography::{Custom, Part, input, scratch};

struct Sketch(Collective, usize, fn(&mut Script));

impl Choreography for Sketch {
    fn name(&self) -> &str {
        "sketch"
    }

    fn collective(&self) -> Collective {
        self.0
    }

    fn chunks(&self, _: &Shape) -> usize {
        self.1
    }

    fn describe(&self, script: &mut Script) {
        self.2(script);
    }

    fn custom(&self, _: &Shape) -> Option<Custom> {
        Some(Custom::new(2, 1).promise((0, 0), [(0, 1), (1, 0)]))
    }
}

fn of_two(collective: Collective, chunks: usize, describe: fn(&mut Script)) -> Result<Proof> {
    verify(&Sketch(collective, chunks, describe), &Shape::new(2))
}

#[test]
fn a_refusal_names_the_rank_the_step_and_the_chunk() {
    use Collective::{AllGather, AllReduce, Reduce};
    type Case = (Collective, usize, fn(&mut Script), &'static str);
    let cases: [Case; 14] = [
        (AllReduce, 1, |_| {}, "rank 0, after the last step: output(0, 0) lacks input(1, 0) in the end"),
        (AllGather, 1, |s| s.round(|to, r| to.copy(input(r, 0), output(r, r))), "output(0, 1) is never written"),
        (
            AllReduce,
            1,
            |s| (0..2).for_each(|_| s.round(|to, r| to.reduce([output(0, 0), output(1, 0)], output(r, 0)))),
            "rank 0, round 2, step 1: output(1, 0) brings input(0, 0) a second time",
        ),
        (
            AllGather,
            1,
            |s| s.round(|to, r| to.copy(input(1, 0), output(r, 0))),
            "output(0, 0) gets input(1, 0), which does not belong",
        ),
        (AllReduce, 2, |s| s.round(|to, r| to.reduce([output(0, 0), output(1, 1)], output(r, 0))), "of another place"),
        (
            AllReduce,
            1,
            |s| s.round(|to, r| to.copy(scratch(1, 4), output(r, 0))),
            "scratch(1, 4) is read before it is written",
        ),
        (
            AllReduce,
            1,
            |s| s.round(|to, r| to.copy(output(r + 1, 0), output(r, 0))),
            "rank 1, round 1, step 1: output(2, 0) does not exist",
        ),
        (
            AllReduce,
            1,
            |s| s.round(|to, r| (0..2).for_each(|from| to.copy(output(from, 0), scratch(r, 0)))),
            "step 2: scratch(0, 0) is written twice",
        ),
        (
            AllReduce,
            1,
            |s| s.round(|to, r| (0..2).for_each(|n| to.copy(output(r, 0), [output, scratch][n](r, 0)))),
            "overwrote it: a race",
        ),
        (AllGather, 1, |s| s.round(|to, r| to.copy(input(r, 0), input(r, 0))), "read only"),
        (AllReduce, 1, |s| s.round(|to, r| to.copy(output(r, 0), output(1 - r, 0))), "in another rank's turn"),
        (
            AllReduce,
            1,
            |s| s.sparse_round(|_| [0], |to, r| to.copy(output(1 - r, 0), scratch(r, 0))),
            "rank 1, round 1, step 1: scratch(1, 0) is made from",
        ),
        (
            Reduce,
            1,
            |s| s.round(|to, r| to.reduce([output(0, 0), output(1, 0)], output(r, 0))),
            "output(1, 0) gets input(0, 0)",
        ),
        (
            AllReduce,
            2,
            |s| {
                s.round(|to, r| {
                    [r, 1 - r].into_iter().for_each(|c| to.reduce([output(0, c), output(1, c)], output(r, c)))
                })
            },
            "rank 0, round 1, step 1: output(0, 0) cannot be overwritten until it is sent",
        ),
    ];
    for (collective, chunks, describe, expected) in cases {
        let error = of_two(collective, chunks, describe).unwrap_err().to_string();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
}

#[test]
fn it_tells_whether_the_bits_agree_and_in_what_order_they_are_made() {
    let of_three = |describe| {
        let Proof { same_bits, rounds_once, order, .. } =
            verify(&Sketch(Collective::AllReduce, 1, describe), &Shape::new(3)).unwrap();
        (same_bits, rounds_once, order)
    };
    assert_eq!(
        of_three(|s| s.round(|to, r| to.reduce((0..3).map(|from| input(from, 0)), output(r, 0)))),
        (true, true, Order::Serial)
    );
    assert_eq!(
        of_three(|s| s.round(|to, r| to.reduce((0..3).map(|n| input((r + n) % 3, 0)), output(r, 0)))),
        (false, true, Order::Any)
    );
    let in_the_output = |s: &mut Script| {
        s.round(|to, r| {
            if r == 1 {
                to.reduce([output(1, 0), output(2, 0)], output(1, 0))
            }
        });
        s.round(|to, r| to.reduce([output(0, 0), output(1, 0)], output(r, 0)));
    };
    assert_eq!(of_three(in_the_output), (true, false, Order::ByRank));
}

#[test]
fn parts_compose_in_sequence_side_by_side_and_over_subgroups() {
    fn part(collective: Collective, name: &str) -> Part<'static> {
        Part::new(builtin(collective, name).unwrap())
    }
    let scatter_then_gather = |s: &mut Script| {
        s.then(part(Collective::ReduceScatter, "ring").with_output(|rank, _| output(rank, rank)));
        s.then(part(Collective::AllGather, "bruck").with_input(|rank, _| scratch(rank, 0)));
    };
    let error = verify(&Sketch(Collective::AllReduce, 6, scatter_then_gather), &Shape::new(6)).unwrap_err();
    assert!(error.to_string().contains("scratch(0, 0) is read before"), "{error}");
    let rows_then_columns = |s: &mut Script| {
        s.side_by_side((0..2).map(|row| part(Collective::AllReduce, "chain").among(3 * row..3 * row + 3)));
        s.side_by_side((0..3).map(|column| part(Collective::AllReduce, "star").among([column, column + 3])));
    };
    let proof = verify(&Sketch(Collective::AllReduce, 1, rows_then_columns), &Shape::new(6)).unwrap();
    assert_eq!((proof.rounds, proof.same_bits, proof.rounds_once), (6, true, false));
}

#[test]
fn a_custom_collective_is_held_to_its_own_promise() {
    let sum = |s: &mut Script| {
        s.round(|to, r| {
            if r == 0 {
                to.reduce([input(0, 1), input(1, 0)], output(0, 0))
            }
        })
    };
    assert_eq!(of_two(Collective::Custom, 1, sum).unwrap().steps, 1);
    assert!(of_two(Collective::Custom, 1, |s| s.round(|to, r| to.copy(input(1, 0), output(r, 0)))).is_err());
}

#[test]
fn a_choreography_past_the_limit_is_refused() {
    assert!(matches!(of_two(Collective::AllReduce, usize::MAX, |_| {}), Err(Error::Limit { .. })));
    assert!(matches!(
        verify(builtin(Collective::AllReduce, "ring").unwrap(), &Shape::new(usize::MAX)),
        Err(Error::Limit { .. })
    ));
}

#[test]
fn reading_the_own_block_after_writing_the_output_rules_out_one_buffer() {
    let at_once = |s: &mut Script| s.round(|to, r| to.reduce([input(0, r), input(1, r)], output(r, 0)));
    let in_two = |s: &mut Script| {
        s.round(|to, r| to.copy(input(1 - r, r), output(r, 0)));
        s.round(|to, r| to.reduce([output(r, 0), input(r, r)], output(r, 0)));
    };
    assert!(of_two(Collective::ReduceScatter, 1, at_once).unwrap().runs_in_place);
    assert!(!of_two(Collective::ReduceScatter, 1, in_two).unwrap().runs_in_place);
}

#[test]
fn a_chunk_that_an_earlier_fold_reads_is_not_lent_for_writing() {
    use crate::choreography::{Placement, Plan};
    let sketch = Sketch(Collective::AllReduce, 1, |s| {
        s.round(|to, r| match r {
            0 => to.reduce([output(0, 0), output(2, 0)], scratch(0, 0)),
            2 => to.copy(output(1, 0), scratch(2, 0)),
            _ => {}
        });
        s.round(|to, r| {
            if r == 1 {
                to.reduce([output(0, 0), output(1, 0), output(2, 0)], output(1, 0))
            }
        });
        s.round(|to, r| match r {
            0 => to.copy(output(1, 0), output(0, 0)),
            2 => to.reduce([scratch(0, 0), scratch(2, 0)], output(2, 0)),
            _ => {}
        });
    });
    verify(&sketch, &Shape::new(3)).unwrap();
    let plan = Plan::project(&sketch, &Shape::new(3), 0, Placement::AsWritten, false).unwrap();
    assert_eq!(plan.sends.iter().map(|send| send.writable).collect::<Vec<_>>(), [false, false]);
}
