//! The root's side of forming a job: every rank says how to reach it, and gets everyone's answer back.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use conga_core::wire::{Directory, Member, Membership, Profile, encode};
use conga_core::{Departure, Error, NodeId, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quinn::Endpoint;
use tokio::time::Instant;

use super::beacon;
use super::channel::{Channel, conga_error, send_encoded};
use crate::Settings;
use crate::lanes::quic::endpoint;

pub(super) async fn gather(
    settings: &Settings,
    endpoint: &Endpoint,
    own: Profile,
) -> Result<(Directory, Vec<Channel>)> {
    let deadline = Instant::now() + settings.start_timeout;
    let (mut joined, mut greetings) = (BTreeMap::new(), FuturesUnordered::new());
    let mut beacon = std::pin::pin!(beacon::shine(settings));
    while joined.len() + 1 < settings.size {
        let greeting = tokio::select! {
            Some(incoming) = endpoint.accept() => {
                greetings.push(Channel::answer(incoming, NodeId(0)));
                continue;
            }
            Some(greeting) = greetings.next() => greeting,
            never = &mut beacon => match never {},
            () = tokio::time::sleep_until(deadline) => return Err(refuse(endpoint, missing(settings, &joined)).await),
        };
        match greeting {
            Ok((Membership::Join(mut profile), channel)) => {
                let (id, from) = (channel.peer, channel.address());
                // A rank that gave up waiting may be started again.
                if joined.contains_key(&id) || joined.len() + 2 == settings.size {
                    joined.retain(|_, (_, earlier): &mut (_, Channel)| earlier.connection.close_reason().is_none());
                }
                let problem = objection(&own, id, &profile)
                    .or_else(|| joined.contains_key(&id).then(|| format!("two processes claim to be rank {}", id.0)));
                if let Some(problem) = problem {
                    return Err(refuse(endpoint, Error::startup(format!("{problem} (from {from})"))).await);
                }
                profile.member.seen_at(from);
                joined.insert(id, (profile, channel));
            }
            // A newcomer asks again, once the job has formed.
            Ok(_) => tracing::debug!("a caller is not one of the job's first ranks"),
            Err(error) => match conga_error(&error) {
                Some(error) => return Err(refuse(endpoint, error).await),
                None => tracing::warn!(%error, "turned a caller away"),
            },
        }
    }

    let (profiles, mut channels): (Vec<_>, Vec<_>) = joined.into_values().unzip();
    let directory = directory(settings, [own].into_iter().chain(profiles).collect());
    let hidden = directory.members.iter().position(Member::is_on_loopback);
    if let Some(rank) = hidden.filter(|_| directory.members.iter().any(|member| member.host != 0)) {
        let problem = format!("other hosts cannot reach rank {rank}, since its CONGA_ROOT is on loopback");
        return Err(refuse(endpoint, Error::startup(problem)).await);
    }
    let welcome = encode(&Membership::Welcome(directory.clone(), None));
    // A rank that died meanwhile takes nothing, and will be found lost.
    let sends = channels.iter_mut().map(|channel| send_encoded(&mut channel.sender, &welcome));
    let _ = tokio::time::timeout(settings.start_timeout, futures::future::join_all(sends)).await;
    Ok((directory, channels))
}

/// Ends the start-up. The caller still holds its channels, since dropping them would close them without the reason.
async fn refuse(endpoint: &Endpoint, error: Error) -> Error {
    endpoint::close(endpoint, &Departure::Failed(error.to_string())).await;
    error
}

fn objection(own: &Profile, NodeId(rank): NodeId, profile: &Profile) -> Option<String> {
    let limits = [own.member.message_bytes, profile.member.message_bytes];
    if profile.size != own.size {
        Some(format!("CONGA_WORLD_SIZE is {} on rank 0 but {} on rank {rank}", own.size, profile.size))
    } else if !(1..own.size).contains(&rank) {
        Some(format!("a second process claims to be rank {rank}"))
    } else if limits[0] != limits[1] {
        Some(format!("CONGA_MAX_MESSAGE is {} on rank 0 but {} on rank {rank}", limits[0], limits[1]))
    } else {
        None
    }
}

fn missing<T>(settings: &Settings, joined: &BTreeMap<NodeId, T>) -> Error {
    const NAMED: usize = 16;
    let absent = (1..settings.size as u32).filter(|rank| !joined.contains_key(&NodeId(*rank)));
    let mut names: Vec<_> = absent.take(NAMED + 1).map(|rank| rank.to_string()).collect();
    if let Some(last) = names.get_mut(NAMED) {
        *last = "…".into();
    }
    let (root, waited, names) = (&settings.root, settings.start_timeout, names.join(", "));
    Error::startup(format!("no word over UDP at {root} within {waited:?} (CONGA_START_TIMEOUT) from rank {names}"))
}

pub(super) fn directory(settings: &Settings, mut profiles: Vec<Profile>) -> Directory {
    let mut hosts = HashMap::<u64, (usize, BTreeSet<u32>, u32)>::new();
    for (rank, profile) in (0..).zip(&mut profiles) {
        let (ranks, cpus, first) = hosts.entry(profile.member.machine).or_insert((0, BTreeSet::new(), rank));
        (profile.member.host, profile.member.local_rank) = (*first, *ranks as u32);
        *ranks += 1;
        cpus.extend(&profile.cpus);
    }
    let members = profiles.into_iter().map(|Profile { member, .. }| {
        let (ranks, cpus, _) = &hosts[&member.machine];
        Member { crowding: ranks.div_ceil(cpus.len().max(1)) as u32, ..member }
    });
    Directory { members: members.collect(), is_traced: settings.trace.is_some() }
}
