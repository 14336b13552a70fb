//! Which algorithm the world's collectives get at each size.

use conga::Collective;
use conga::choreography::{Choreography, Order};
use conga_actors::Node;
use conga_core::algorithms::{Arithmetic, Model};

/// The largest size is 2 to this power.
const LARGEST: usize = 32;

pub fn print(node: &Node) {
    let model = node.groups.world.model();
    let placed = model.placed;
    say!(
        "Algorithms for {} ranks in {} sets that share memory, {} to a CPU\n",
        placed.ranks,
        placed.hosts,
        placed.crowding.max(1)
    );
    print_table(node, &model, Collective::ALL.iter().copied());
    say!("\nWhere the order shows in the result, built-in estimates choose, so that every run gives the same bits.");
    say!("These are for sums, products and averages of floats:\n");
    let rounds = |collective: &Collective| !placed.has_one_result(*collective, Arithmetic::Rounded, Order::Any);
    print_table(node, &Model::estimated(placed), Collective::ALL.iter().copied().filter(rounds));
}

fn print_table(node: &Node, model: &Model, collectives: impl Iterator<Item = Collective>) {
    say!("{:<16}{:>12}  {:<20}predicted µs at that size", "collective", "from B", "algorithm");
    for collective in collectives {
        let (mut last, sizes) = ("", if collective == Collective::Barrier { 0 } else { LARGEST });
        for bytes in (0..=sizes).map(|power| 1 << power >> 1) {
            let Ok(chosen) = conga_actors::collective::choose(node, model, collective, bytes, Order::Any, false) else {
                continue;
            };
            if std::mem::replace(&mut last, chosen.name()) != chosen.name() {
                let mut all: Vec<_> =
                    model.predictions(collective, bytes, Order::Any).filter(|(_, time)| time.is_finite()).collect();
                all.sort_by(|a, b| a.1.total_cmp(&b.1));
                let all: Vec<_> = all.iter().map(|(each, time)| format!("{} {:.1}", each.name(), time / 1e3)).collect();
                say!("{:<16}{bytes:>12}  {last:<20}{}", collective.to_string(), all.join(", "));
            }
        }
    }
}
