//! What numerical programs use: elements, sections, grids, and collectives that overlap or learn their counts.

mod blocking;
#[path = "../common/mod.rs"]
mod common;
mod elements;
mod grids;
mod pipelining;
mod ragged;
mod sections;

use common::*;

fn config() -> conga::Config {
    conga::Config::new().measure(false)
}
