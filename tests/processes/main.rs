//! Jobs of real processes, on loopback.

mod by_hand;
mod commands;
mod examples;
mod faults;
mod flow;
mod hosts;
mod large;
mod launcher;
mod recovery;
mod supervision;
mod support;
mod windows;
