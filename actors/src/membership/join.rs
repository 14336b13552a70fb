//! A rank's side of joining: with the root as the job forms, or with any rank once it runs.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use conga_core::wire::{Admission, Directory, Membership, Profile};
use conga_core::{Departure, Error, NodeId, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quinn::{ConnectionError, Endpoint};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::beacon;
use super::channel::{Channel, NOBODY, conga_error, receive, send};
use crate::Settings;
use crate::lanes::Scope;
use crate::lanes::quic::endpoint;

/// A fresh attempt resets QUIC's back-off, so a root that starts late is found soon.
const ATTEMPT: Duration = Duration::from_secs(2);
/// Between two tries that failed at once.
const PAUSE: Duration = Duration::from_millis(200);
/// Attempts in a row in which the root answers on TCP alone.
const SIGHTINGS: u32 = 3;
const UNANSWERED: &str = "has not started, or a firewall blocks UDP: it did not answer";

struct Joining<'a> {
    settings: &'a Settings,
    endpoint: &'a Endpoint,
    /// Such as `rank 0 at node0:29500`.
    whom: String,
    deadline: Instant,
}

pub(super) async fn join(
    settings: &Settings,
    endpoint: &Endpoint,
    own: Profile,
) -> Result<(Directory, Option<Box<Admission>>, Channel)> {
    let (whom, request, lateness) = match settings.is_newcomer {
        true => ("the job", Membership::Apply(own), "did not call `Group::grow`"),
        false => ("rank 0", Membership::Join(own), "did not hear from every rank"),
    };
    let (whom, deadline) = (format!("{whom} at {}", settings.root), Instant::now() + settings.start_timeout);
    let joining = Joining { settings, endpoint, whom, deadline };
    loop {
        let mut channel = joining.reach().await?;
        let exchange = async {
            send(&mut channel.sender, &request).await?;
            receive(&mut channel.receiver).await
        };
        // The root knows who is missing, so it gets a moment to say so.
        let answer = timeout_at(deadline + ATTEMPT, exchange).await.map_err(|_| joining.late(lateness))?;
        match answer.map_err(|error| channel.connection.close_reason().map_or(error, Into::into)) {
            Ok(Membership::Welcome(mut directory, admission)) if fits(settings, &directory, &admission, &channel) => {
                let host = directory.members[channel.peer.index()].host;
                let there = directory.members.iter_mut().filter(|member| member.host == host);
                there.for_each(|member| member.seen_at(channel.address()));
                return Ok((directory, admission, channel));
            }
            Ok(_) => return Err(Error::malformed(format!("{} sent no directory", joining.whom))),
            // A root that is still gathering drops such a caller.
            Err(error) if settings.is_newcomer && endpoint::departure_by(&error) == Departure::hung_up() => {
                tokio::time::sleep(PAUSE).await;
            }
            Err(error) => return Err(joining.refusal(&error)),
        }
    }
}

fn fits(settings: &Settings, directory: &Directory, admission: &Option<Box<Admission>>, channel: &Channel) -> bool {
    let size = directory.members.len();
    let is_whole = match admission.as_deref() {
        None => !settings.is_newcomer && size == settings.size,
        Some(Admission { id, founders, group: (_, members), .. }) => {
            let ids = || members.iter().map(|(id, _)| id);
            *founders <= id.0 && ids().any(|each| each == id) && ids().all(|each| each.index() < size)
        }
    };
    is_whole && channel.peer.index() < size
}

impl Joining<'_> {
    fn late(&self, what: &str) -> Error {
        Error::startup(format!("{} {what} within {:?} (CONGA_START_TIMEOUT)", self.whom, self.settings.start_timeout))
    }

    async fn reach(&self) -> Result<Channel> {
        let (mut sightings, mut problem) = (0, UNANSWERED.to_owned());
        while Instant::now() < self.deadline {
            // Names may appear late, and change.
            let addresses = match timeout_at(self.deadline, resolve(&self.settings.root)).await {
                Ok(Ok(addresses)) => addresses,
                unresolved => {
                    let cause = unresolved.map_or_else(Into::into, io::Result::unwrap_err);
                    problem = format!("could not be resolved ({cause})");
                    sleep_until(self.deadline.min(Instant::now() + PAUSE)).await;
                    continue;
                }
            };
            problem = UNANSWERED.into();
            if let Some(channel) = self.attempt(addresses.clone()).await? {
                return Ok(channel);
            }
            let is_far = Scope::of(self.settings).is_some_and(|scope| !scope.is_loopback());
            sightings = if is_far && beacon::is_seen(&addresses).await { sightings + 1 } else { 0 };
            if sightings == SIGHTINGS || (sightings > 0 && Instant::now() >= self.deadline) {
                let advice = "let it through, on that port and on those of CONGA_PORTS";
                return Err(Error::startup(format!("{} answers over TCP, so UDP is blocked: {advice}", self.whom)));
            }
        }
        Err(self.late(&problem))
    }

    /// One address's refusal counts only if no other leads to the job.
    async fn attempt(&self, addresses: Vec<SocketAddr>) -> Result<Option<Channel>> {
        let (me, wanted) = match self.settings.is_newcomer {
            true => (NOBODY, None),
            false => (NodeId(self.settings.rank as u32), Some(NodeId(0))),
        };
        let (mut attempts, end) = (
            FuturesUnordered::from_iter(Channel::dial(self.endpoint, me, addresses, wanted)),
            Instant::now() + ATTEMPT,
        );
        let mut refusal = None;
        while let Ok(Some(attempt)) = timeout_at(end.min(self.deadline), attempts.next()).await {
            match attempt {
                Ok(channel) => return Ok(Some(channel)),
                Err(error) if attempts.is_empty() || is_an_answer(&error) => _ = refusal.get_or_insert(error),
                Err(error) => tracing::debug!(%error, "an address of the root is of no use"),
            }
        }
        refusal.map_or(Ok(None), |error| Err(self.refusal(&error)))
    }

    fn refusal(&self, error: &io::Error) -> Error {
        const TLS_ALERTS: std::ops::Range<u64> = 0x100..0x200;
        let whom = &self.whom;
        conga_error(error).unwrap_or_else(|| match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(ConnectionError::TransportError(error)) if TLS_ALERTS.contains(&error.code.into()) => {
                Error::setting("CONGA_KEY", format!("{whom} holds a different key"))
            }
            Some(closed) => match endpoint::departure(closed.clone()) {
                Departure::Left => Error::startup(format!("{whom} has ended")),
                Departure::Unreachable(why) => Error::startup(format!("{whom} refused this rank: {why}")),
                how => Error::startup(format!("{whom} {how}")),
            },
            None => Error::startup(format!("cannot reach {whom}: {error}")),
        })
    }
}

fn is_an_answer(error: &io::Error) -> bool {
    conga_error(error).is_some() || error.get_ref().is_some_and(|inner| inner.is::<ConnectionError>())
}

/// `root` is one `host:port`, or several with commas between.
async fn resolve(root: &str) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for name in root.split(',') {
        addresses.extend(tokio::net::lookup_host(name.trim()).await?);
    }
    Ok(addresses)
}
