//! An MSCCL schedule is refused, or else can be verified and drawn.
#![no_main]

use conga_core::choreography::{Msccl, draw, verify};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(schedule) = Msccl::parse(bytes)
        && verify(&schedule, schedule.shape()).is_ok()
    {
        draw(&schedule, schedule.shape()).expect("it is verified");
    }
});
