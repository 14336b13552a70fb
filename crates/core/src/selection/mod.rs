//! Protocol selection: which way bytes go to a peer, by operation, kind of memory and size.

mod cost;
mod envelope;
mod lane;
mod protocol;
mod table;

pub use cost::{Cost, CostSetting, Costs, Override};
pub use lane::{Capabilities, Lane};
pub use protocol::{Operation, Protocol, Route};
pub use table::{Candidate, RouteRange, Table};
