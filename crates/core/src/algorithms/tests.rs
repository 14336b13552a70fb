use super::*;
use crate::choreography::{Placement, Plan, verify};
use crate::selection::Costs;

fn check(builtin: &Builtin, shape: &Shape) {
    let what = format!("{} {} on {shape:?}", builtin.collective, builtin.name);
    let proof = verify(builtin, shape).unwrap_or_else(|error| panic!("{error}; {what}"));
    assert!(proof.same_bits && proof.rounds_once && proof.order >= builtin.order, "{proof:?} for {what}");
}

#[test]
fn every_built_in_verifies_with_the_same_bits_on_all_ranks() {
    for (builtin, n) in builtins().flat_map(|each| (1..=33).chain([64]).map(move |n| (each, n))) {
        // One host, ranks dealt out in turn, and hosts of unequal sizes.
        let layouts: [fn(u32) -> u32; 3] = [|_| 0, |rank| rank % 3, |rank| (rank + 1).isqrt()];
        for (layout, root) in layouts.into_iter().zip([0, n / 2, n - 1]) {
            check(builtin, &Shape::on_hosts((0..n).map(layout)).with_root(root as usize));
        }
    }
}

fn model(ranks: usize, per_host: usize, crowding: u32) -> Model {
    let placed =
        Placed { ranks, hosts: ranks / per_host, per_host: (per_host, per_host), crowding, lanes: 7, one_gpu: false };
    Model::new(placed, &Costs::default())
}

#[test]
fn whatever_is_chosen_at_1024_ranks_verifies_there_and_plans_in_proportion_to_one_ranks_part() {
    let mut checked = Vec::new();
    for (per_host, &collective) in
        [1, 8].into_iter().flat_map(|each| Collective::ALL.iter().map(move |collective| (each, collective)))
    {
        let shape = Shape::on_hosts((0..1024).map(|rank| rank / per_host as u32)).with_root(77);
        let cases =
            (0..36).flat_map(|power| [Order::Any, Order::ByRank, Order::Serial].map(|order| (1 << power, order)));
        for chosen in
            cases.filter_map(|(bytes, order)| model(1024, per_host, 1).choose(collective, bytes, order, false).ok())
        {
            if !checked.contains(&(collective, chosen.name)) {
                checked.push((collective, chosen.name));
                check(chosen, &shape);
                let plan = Plan::project(chosen, &shape, 500, Placement::AsWritten, false).unwrap();
                assert!(
                    plan.considered <= 16 * 1024,
                    "{collective} {} looks at {} steps",
                    chosen.name,
                    plan.considered
                );
            }
        }
    }
    assert!(checked.len() > Collective::ALL.len(), "{checked:?}");
}

#[test]
fn the_model_follows_size_and_placement() {
    let chosen = |model: Model, bytes, order| model.choose(Collective::AllReduce, bytes, order, false).unwrap().name;
    let cases = [
        (model(2, 2, 1), ["recursive-doubling", "all-pairs"]),
        (model(8, 8, 4), ["star", "ring"]),
        (model(32, 1, 1), ["recursive-doubling", "rabenseifner"]),
        (model(33, 1, 1), ["recursive-doubling", "all-pairs"]),
        (model(100, 1, 1), ["recursive-doubling", "ring"]),
        (model(64, 8, 1), ["hierarchy", "hierarchical-ring"]),
    ];
    for (model, expected) in cases {
        assert_eq!([8, 1 << 28].map(|bytes| chosen(model, bytes, Order::Any)), expected, "{:?}", model.placed);
    }
    for collective in [Collective::AllReduce, Collective::ReduceScatter, Collective::AllGather] {
        assert!(model(64, 8, 1).choose(collective, 1 << 28, Order::Any, true).unwrap().name.starts_with("hierarch"));
    }
    assert_eq!(chosen(model(1024, 8, 1), 1 << 28, Order::Serial), "chain");
}
