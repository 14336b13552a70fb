//! What a rank does with a caller's first bytes, for the fuzz target.

use std::sync::Arc;
use std::time::{Duration, Instant};

use conga_core::NodeId;
use conga_core::agreement::Vote;
use conga_core::membership::Roster;
use conga_core::wire::Member;
use conga_transport::Settings;
use conga_transport::net::proof::authenticate;
use futures::FutureExt;

use crate::membership::{read_greeting, receive};
use conga_core::selection::Lane;

/// Panics if the bytes pass for a proof of the key, or if anything panics on them.
pub fn handshake(mut bytes: &[u8]) {
    let (settings, mut stream) = (Settings::default(), tokio::io::join(bytes, tokio::io::sink()));
    let proof = authenticate(&settings, Lane::Tcp, &mut stream, bytes.len().is_multiple_of(2)).now_or_never();
    assert!(matches!(proof, Some(Err(_))), "a stranger proved the key");

    let Some(Ok(from)) = read_greeting(&mut bytes).now_or_never() else { return };
    let (members, mut now) = (vec![Arc::<Member>::default(); 5], Instant::now());
    let mut roster = Roster::new(NodeId(1), (members, 5), Vec::new(), settings.silence);
    let (everyone, vote) = ((0..5).map(NodeId).collect(), Vote { flags: 0, group: 1 });
    roster.agree(|agreements| agreements.enter((0, 0), everyone, vote));
    while let Some(Ok(message)) = receive(&mut bytes).now_or_never() {
        now += Duration::from_millis(250);
        roster.hear(from, message, now);
        roster.tick(now);
    }
}
