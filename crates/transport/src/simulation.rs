//! Hooks by which a simulation replaces randomness and timing, on its own thread.

use std::cell::Cell;

use conga_core::NodeId;

/// What a rank is about to do with a neighbour's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    Read,
    Write,
}

#[derive(Clone, Copy)]
pub struct Hooks {
    pub random: fn() -> u128,
    /// Called with the lender's number before its memory is read or written.
    pub before_touching: fn(NodeId, Touch),
}

thread_local! {
    pub static HOOKS: Cell<Option<Hooks>> = const { Cell::new(None) };
}

pub(crate) fn before_touching(lender: NodeId, touch: Touch) {
    if let Some(hooks) = HOOKS.get() {
        (hooks.before_touching)(lender, touch);
    }
}
