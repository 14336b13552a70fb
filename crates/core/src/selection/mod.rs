//! Protocol selection: which way bytes go to a peer, by operation, kind of memory and size.

mod cost;
mod envelope;
mod lane;
mod protocol;
mod table;

pub use cost::{Cost, Costs, Override, Verdict};
pub use lane::{Abilities, Lane};
pub use protocol::{Operation, Protocol, Route};
pub use table::{Candidate, RouteRange, Table};
