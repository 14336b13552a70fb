//! The public API, with several ranks in this process.

mod actors;
mod cancellation;
mod choreographies;
mod collective_actors;
mod collective_failures;
mod collectives;
#[path = "../common/mod.rs"]
mod common;
mod deadlines;
mod deadlocks;
mod ducts;
mod embedding;
mod ending;
mod floods;
mod flow;
mod grid;
mod groups;
mod loans;
mod locks;
mod memory;
mod message_failures;
mod message_growth;
mod messages;
mod operations;
mod priorities;
mod progress;
mod recovery;
mod repeats;
mod same_bits;
mod sends;
mod supervision;
mod surface;
mod windows;

use common::*;
