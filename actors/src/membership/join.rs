//! Forms the job: every rank tells rank 0 how to reach it, and gets everyone's answer back.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use conga_core::wire::{Directory, Membership, Profile};
use conga_core::{Departure, Error, NodeId, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quinn::{ConnectionError, Endpoint};
use tokio::time::{Instant, timeout, timeout_at};

use super::channel::Channel;
use crate::Settings;
use crate::lanes::quic::endpoint;

pub(super) type Joined = (Directory, Vec<(NodeId, Channel)>);

/// A fresh attempt resets QUIC's back-off, so a root that starts late is found soon.
const ATTEMPT: Duration = Duration::from_secs(2);

fn conga_error(error: &io::Error) -> Option<Error> {
    error.get_ref()?.downcast_ref().cloned()
}

/// The root's side.
pub(super) async fn gather(settings: &Settings, endpoint: &Endpoint, own: Profile) -> Result<Joined> {
    let deadline = Instant::now() + settings.start_timeout;
    let mut joined = BTreeMap::new();
    let mut greetings = FuturesUnordered::new();
    while joined.len() + 1 < settings.size {
        let greeting = tokio::select! {
            Some(incoming) = endpoint.accept() => {
                greetings.push(greet(incoming));
                continue;
            }
            Some(greeting) = greetings.next() => greeting,
            () = tokio::time::sleep_until(deadline) => return Err(refuse(endpoint, missing(settings, &joined)).await),
        };
        match greeting {
            Ok((Membership::Join(id, profile), channel)) => {
                let from = channel.connection.remote_address();
                let problem = objection(settings, &own, id, &profile)
                    .or_else(|| joined.contains_key(&id).then(|| format!("two processes claim to be rank {}", id.0)));
                if let Some(problem) = problem {
                    let error = Error::startup(format!("{problem} (from {from})"));
                    return Err(refuse(endpoint, error).await);
                }
                joined.insert(id, (profile, channel));
            }
            Ok(_) => tracing::warn!("a caller did not ask to join"),
            Err(error) => match conga_error(&error) {
                Some(error) => return Err(refuse(endpoint, error).await),
                None => tracing::warn!(%error, "turned a caller away"),
            },
        }
    }

    let mut profiles = vec![own];
    let mut channels = Vec::new();
    for (id, (mut profile, channel)) in joined {
        profile.member.ip = channel.connection.remote_address().ip().to_canonical();
        profiles.push(profile);
        channels.push((id, channel));
    }
    let directory = directory(profiles);
    let welcome = Membership::Welcome(directory.clone());
    for (_, channel) in &mut channels {
        // A rank that died meanwhile shows as lost once its channel is read.
        let _ = channel.sender.send(&welcome).await;
    }
    Ok((directory, channels))
}

/// Ends the start-up. The caller still holds its channels, since dropping them would close them without the reason.
async fn refuse(endpoint: &Endpoint, error: Error) -> Error {
    endpoint::close(endpoint, &Departure::Failed(error.to_string())).await;
    error
}

pub(super) async fn greet(incoming: quinn::Incoming) -> io::Result<(Membership, Channel)> {
    let mut channel = Channel::open(incoming.await?, false).await?;
    Ok((channel.receiver.receive().await?, channel))
}

fn objection(settings: &Settings, own: &Profile, id: NodeId, profile: &Profile) -> Option<String> {
    let (rank, limits) = (id.0, [own.member.message_bytes, profile.member.message_bytes]);
    if profile.size != own.size {
        Some(format!("CONGA_WORLD_SIZE is {} on rank 0 but {} on rank {rank}", own.size, profile.size))
    } else if !(1..settings.size).contains(&id.index()) {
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
    let (root, waited) = (&settings.root, settings.start_timeout);
    Error::startup(format!("no word at {root} within {waited:?} (CONGA_START_TIMEOUT) from rank {}", names.join(", ")))
}

pub(super) fn directory(mut profiles: Vec<Profile>) -> Directory {
    let mut hosts = HashMap::<String, (usize, BTreeSet<u32>, u32)>::new();
    for (rank, profile) in (0..).zip(&mut profiles) {
        let (ranks, cpus, first) = hosts.entry(profile.host.clone()).or_insert((0, BTreeSet::new(), rank));
        (profile.member.host, profile.member.local_rank) = (*first, *ranks as u32);
        *ranks += 1;
        cpus.extend(&profile.cpus);
    }
    let members = profiles.into_iter().map(|Profile { mut member, host, .. }| {
        member.crowding = hosts[&host].0.div_ceil(hosts[&host].1.len().max(1)) as u32;
        member
    });
    Directory { members: members.collect(), one_host: hosts.len() == 1 }
}

/// Any other rank's side.
pub(super) async fn join(settings: &Settings, endpoint: &Endpoint, root: SocketAddr, own: Profile) -> Result<Joined> {
    let deadline = Instant::now() + settings.start_timeout;
    let late = |what: &str| {
        let (name, waited) = (&settings.root, settings.start_timeout);
        Error::startup(format!("rank 0 at {name} {what} within {waited:?} (CONGA_START_TIMEOUT)"))
    };
    let connect = async {
        loop {
            match timeout(ATTEMPT, endpoint::connect(endpoint, root)).await {
                Ok(Err(error)) if error.kind() == io::ErrorKind::TimedOut => {}
                Ok(connected) => return connected,
                Err(_) => {}
            }
        }
    };
    let connection = timeout_at(deadline, connect).await.map_err(|_| late("did not answer over UDP"))?;
    let connection = connection.map_err(|error| refusal(settings, None, &error))?;
    let exchange = async {
        let mut channel = Channel::open(connection.clone(), true).await?;
        channel.sender.send(&Membership::Join(NodeId(settings.rank as u32), own)).await?;
        Ok((channel.receiver.receive().await?, channel))
    };
    // The root knows who is missing, so it gets a moment to say so.
    let answer = timeout_at(deadline + ATTEMPT, exchange).await.map_err(|_| late("did not hear from every rank"))?;
    match answer.map_err(|error| refusal(settings, connection.close_reason(), &error))? {
        (Membership::Welcome(mut directory), channel) if directory.members.len() == settings.size => {
            directory.members[0].ip = root.ip();
            Ok((directory, vec![(NodeId(0), channel)]))
        }
        _ => Err(Error::malformed("rank 0 sent no directory")),
    }
}

fn refusal(settings: &Settings, closed: Option<ConnectionError>, error: &io::Error) -> Error {
    const TLS_ALERTS: std::ops::Range<u64> = 0x100..0x200;
    let root = &settings.root;
    let closed = closed.or_else(|| error.get_ref()?.downcast_ref().cloned());
    conga_error(error).unwrap_or_else(|| match closed {
        Some(ConnectionError::TransportError(error)) if TLS_ALERTS.contains(&error.code.into()) => {
            Error::setting("CONGA_KEY", format!("rank 0 at {root} holds a different key"))
        }
        Some(closed) => Error::startup(format!("rank 0 at {root} {}", endpoint::departure(closed, settings.silence))),
        None => Error::startup(format!("cannot reach rank 0 at {root}: {error}")),
    })
}
