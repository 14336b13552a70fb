//! Jobs of real processes, on loopback.

mod by_hand;
mod examples;
mod faults;
mod hosts;
mod launcher;
mod support;
