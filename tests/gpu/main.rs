//! Conga's real GPU code on a stand-in for the driver, which needs only a C++ compiler.

/// Runs the test's body as a job of real processes, once for each setting of the stand-in.
macro_rules! job {
    ($ranks:expr, $settings:expr, $body:expr) => {{
        let rank = crate::support::as_rank($body);
        for setting in $settings {
            let Some(mut job) = crate::stand_in::job($ranks, setting, rank()) else { return };
            crate::support::run(&mut job).succeeded();
        }
    }};
}

mod buffers;
mod collectives;
mod faults;
mod guests;
mod memory;
#[allow(dead_code)]
#[path = "../processes/namespaces.rs"]
mod namespaces;
mod stand_in;
mod streams;
#[allow(dead_code)]
#[path = "../processes/support.rs"]
mod support;
mod transfers;

#[path = "../common/mod.rs"]
mod common;
