//! Jobs of real processes, on loopback.

mod by_hand;
mod chaos;
mod clusters;
mod commands;
mod crowded;
mod examples;
mod fabric;
mod faults;
mod flow;
mod guests;
mod hosts;
mod identity;
mod joining;
mod large;
mod launcher;
mod links;
mod loans;
mod namespaces;
mod networks;
mod one_history;
mod recovery;
mod seeing;
mod services;
#[path = "../common/skipping.rs"]
mod skipping;
mod soak;
mod supervision;
mod support;
mod waits;
mod windows;
