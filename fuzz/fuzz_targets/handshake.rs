//! A caller's first bytes: the proof of the key, the version, and membership messages as the roster hears them.
#![no_main]

use conga_actors::simulation::fuzz::handshake;
use conga_core::wire::Protocol;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    handshake(bytes);
    // As one message from rank 0, with the right version and length, which mutation would seldom keep.
    handshake(&[&Protocol::current().0[..], &[0; 4], &(bytes.len() as u32).to_be_bytes(), bytes].concat());
});
