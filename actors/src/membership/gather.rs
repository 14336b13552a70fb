//! The root's side of forming a job: every rank says how to reach it, and gets everyone's answer back.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use conga_core::membership::forming;
use conga_core::wire::{Directory, Member, Membership, Profile, encode};
use conga_core::{Departure, Error, NodeId, Result};
use conga_transport::Settings;
use conga_transport::lanes::quic::endpoint;
use conga_transport::net::HandshakeLimiter;
use futures::StreamExt;
use quinn::Endpoint;
use tokio::time::Instant;

use super::channel::{Channel, close, conga_error, receive, send, send_encoded};
use super::{beacon, clones};

pub(super) async fn gather(
    settings: &Settings,
    endpoint: &Endpoint,
    own: Profile,
) -> Result<(Directory, Vec<Channel>)> {
    let deadline = Instant::now() + settings.start_timeout;
    let mut joined = BTreeMap::new();
    let mut greetings =
        std::pin::pin!(HandshakeLimiter::of_membership().greet_all(endpoint, |caller| greet(settings, caller)));
    let mut beacon = std::pin::pin!(beacon::serve(settings, endpoint));
    let mut notices = tokio::time::interval_at(Instant::now() + Settings::START_NOTICE, Duration::from_secs(60));
    while joined.len() + 1 < settings.size {
        let greeting = tokio::select! {
            Some(greeting) = greetings.next() => greeting,
            never = &mut beacon => match never {},
            _ = notices.tick() => {
                alert!("rank 0 is waiting for rank {} to join", missing(settings, &joined));
                continue;
            }
            () = tokio::time::sleep_until(deadline) => {
                return Err(refuse(endpoint, late(settings, endpoint, &missing(settings, &joined))).await);
            }
        };
        match greeting {
            Ok((Membership::Join(profile), channel)) if profile.job != own.job => {
                let [ours, theirs] =
                    [&own.job, &profile.job].map(|job| if job.is_empty() { "a job with no name" } else { job });
                let why = Departure::Unreachable(format!("it is in {ours}, and this rank in {theirs}"));
                close(&channel.connection, &why);
            }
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
                joined.insert(id, (*profile, channel));
            }
            // A newcomer asks again, once the job has formed.
            Ok(_) => tracing::debug!("a caller is not one of the job's first ranks"),
            // Where ranks search for their root, a caller of another version may be of another job.
            Err(error) => match conga_error(&error).filter(|_| settings.root_ports.is_empty()) {
                Some(error) => return Err(refuse(endpoint, error).await),
                None => tracing::warn!(%error, "turned a caller away"),
            },
        }
    }

    let (mut profiles, mut channels): (Vec<_>, Vec<_>) = joined.into_values().unzip();
    clones::tell_apart(&own, &mut profiles, &mut channels).await;
    let directory = forming::directory([own].into_iter().chain(profiles).collect(), settings.trace.is_some());
    let hidden = directory.members.iter().position(Member::is_on_loopback);
    if let Some(rank) = hidden.filter(|_| directory.members.iter().any(|member| member.host != 0)) {
        let problem = format!("other hosts cannot reach rank {rank}, since its CONGA_ROOT is on loopback");
        return Err(refuse(endpoint, Error::startup(problem)).await);
    }
    let welcome = encode(&Membership::Welcome(directory.clone(), None));
    // A rank that died meanwhile takes nothing, and will be found lost.
    let sends = channels.iter_mut().map(async |channel| match forming::referral(&directory, channel.peer) {
        Some(referral) => send(&mut channel.sender, &referral).await,
        None => send_encoded(&mut channel.sender, &welcome).await,
    });
    let _ = tokio::time::timeout(settings.start_timeout, futures::future::join_all(sends)).await;
    Ok((directory, channels))
}

/// Accepts a connection and reads the caller's request. A caller that is searching for this job is first told that it
/// has found it.
async fn greet(settings: &Settings, incoming: quinn::Incoming) -> io::Result<(Membership, Channel)> {
    match Channel::answer(incoming, NodeId(0)).await? {
        (Membership::Seek(job), mut channel) if job == settings.job => {
            send(&mut channel.sender, &Membership::Seek(job)).await?;
            Ok((receive(&mut channel.receiver).await?, channel))
        }
        greeting => Ok(greeting),
    }
}

fn late(settings: &Settings, endpoint: &Endpoint, missing: &str) -> Error {
    let place = match endpoint.local_addr() {
        Ok(address) if !settings.root_ports.is_empty() => format!("port {}", address.port()),
        _ => settings.root.clone(),
    };
    let waited = settings.start_timeout;
    Error::startup(format!("no word over UDP at {place} within {waited:?} (CONGA_START_TIMEOUT) from rank {missing}"))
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

fn missing<T>(settings: &Settings, joined: &BTreeMap<NodeId, T>) -> String {
    const NAMED: usize = 16;
    let absent = (1..settings.size as u32).filter(|rank| !joined.contains_key(&NodeId(*rank)));
    let mut names: Vec<_> = absent.take(NAMED + 1).map(|rank| rank.to_string()).collect();
    if let Some(last) = names.get_mut(NAMED) {
        *last = "…".into();
    }
    names.join(", ")
}
