//! Makes sure that ranks which seem to share a host do.
//!
//! Clones of a running virtual machine can look alike in everything. Their ranks would find each other's exit watches
//! missing, and take that for proof of death. So a rank counts as another's neighbour only once it has reached a
//! exit watch of that host.

use std::collections::HashMap;
use std::time::Duration;

use conga_core::wire::{Admission, Directory, Membership, Profile};
use conga_core::{Error, Result};
use conga_transport::net::unix;
use conga_transport::random;
use futures::future::join_all;

use super::channel::Channel;

/// A rank that says nothing for this long has probably died. It is given a host of its own, which is always safe.
const ANSWER_TIME: Duration = Duration::from_secs(10);

/// The root runs this to give different `machine` numbers to hosts that look alike.
///
/// In each round, every rank probes the exit watch of the first rank that has its number. Those that cannot reach it
/// share a new number, and go on to the next round.
pub(super) async fn tell_apart(root: &Profile, profiles: &mut [Profile], channels: &mut [Channel]) {
    let mut firsts = HashMap::from([(root.member.machine, root.member.exit_watch)]);
    // A rank that reached the root over loopback is certainly on the root's host.
    let mut doubtful: Vec<_> = profiles.iter_mut().map(|profile| &mut profile.member).zip(channels).collect();
    doubtful.retain(|(_, channel)| !channel.address().is_loopback());
    while !doubtful.is_empty() {
        let probes = doubtful.into_iter().map(|(member, channel)| {
            let first = *firsts.entry(member.machine).or_insert(member.exit_watch);
            async move {
                if first == member.exit_watch {
                    return None;
                }
                match tokio::time::timeout(ANSWER_TIME, channel.request(&Membership::Probe(first))).await {
                    Ok(Ok(Membership::Reached(true))) => return None,
                    Ok(Ok(Membership::Reached(false))) => {
                        member.machine = member.machine.wrapping_add(1);
                        return Some((member, channel));
                    }
                    _ => member.machine = random() as u64,
                }
                None
            }
        });
        doubtful = join_all(probes).await.into_iter().flatten().collect();
    }
}

/// Fails if this newcomer was assigned to a host whose ranks it cannot reach. A newcomer gets its host before it can be
/// probed, so it has to check for itself.
pub(super) async fn check_newcomer(Directory { members, .. }: &Directory, admission: &Admission) -> Result<()> {
    let (me, mut unreached) = (admission.id.index(), None);
    let is_living = |rank: &usize| admission.losses.iter().all(|loss| loss.id.index() != *rank);
    for rank in (0..me).filter(|rank| members[*rank].machine == members[me].machine).filter(is_living) {
        if unix::is_listening(members[rank].exit_watch) {
            return Ok(());
        }
        unreached = Some(rank);
    }
    unreached.map_or(Ok(()), |rank| {
        let resemblance = "has this host's boot id and addresses, but is not here";
        Err(Error::startup(format!("rank {rank} {resemblance}: it has just ended, or its host is a clone of this one")))
    })
}
