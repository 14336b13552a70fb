//! A rank's side of joining: with the root as the job forms, or with any rank once it runs.
//!
//! Under some launchers nobody can say beforehand on which host and port the root will be. A rank then searches: it
//! tries the likely places, and names its job at each, until a root says that it is the one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use conga_core::membership::forming;
use conga_core::wire::{Admission, Directory, Membership, Profile};
use conga_core::{Departure, Error, NodeId, Result};
use conga_transport::Settings;
use conga_transport::lanes::quic::endpoint;
use conga_transport::net::Scope;
use conga_transport::net::unix;
use futures::StreamExt;
use futures::future::select_ok;
use futures::stream::FuturesUnordered;
use quinn::{ConnectionError, Endpoint};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::channel::{Channel, NOBODY, conga_error, receive, send};
use super::{beacon, clones};

/// A fresh attempt resets QUIC's back-off, so a root that starts late is found soon.
const ATTEMPT: Duration = Duration::from_secs(2);
/// The pause between two attempts that failed at once.
const PAUSE: Duration = Duration::from_millis(200);
/// The head start of each place over the next.
const STAGGER: Duration = Duration::from_millis(25);
/// This many of the likeliest places are tried in every attempt.
const LIKELY: usize = 8;
/// The other places take turns, this many in each attempt.
const UNLIKELY: usize = 48;
/// UDP counts as blocked after this many attempts in a row in which the root answers only on TCP.
const SIGHTINGS: u32 = 3;
const UNANSWERED: &str = "has not started, or a firewall blocks UDP: it did not answer";

pub(super) struct Welcomed {
    pub directory: Directory,
    pub admission: Option<Box<Admission>>,
    pub channel: Channel,
    /// The channel's endpoint, if that is not the rank's own.
    pub dialler: Option<Endpoint>,
}

struct Joining<'a> {
    settings: &'a Settings,
    scope: Scope,
    endpoint: &'a Endpoint,
    /// Endpoints for reaching a root outside the chosen interface's network, by the local address that the route to it
    /// has.
    diallers: RefCell<HashMap<IpAddr, Endpoint>>,
    /// Such as `rank 0 at node0:29500`.
    whom: String,
    deadline: Instant,
    /// What the rank at the other end has failed to do so far.
    problem: RefCell<String>,
}

pub(super) async fn join(settings: &Settings, endpoint: &Endpoint, own: Profile) -> Result<Welcomed> {
    let joining = Joining {
        settings,
        scope: Scope::of(settings).expect("a rank that joins has a root"),
        endpoint,
        diallers: RefCell::default(),
        whom: format!("{} at {}", if settings.is_newcomer { "the job" } else { "rank 0" }, abridged(&settings.root)),
        deadline: Instant::now() + settings.start_timeout,
        problem: RefCell::new(UNANSWERED.into()),
    };
    let notice = async {
        sleep(Settings::START_NOTICE).await;
        let who = match (settings.is_client, settings.is_newcomer) {
            (true, _) => "a client".into(),
            (_, true) => "a newcomer".into(),
            _ => format!("rank {}", settings.rank),
        };
        alert!("{who} is waiting to join: {} {} so far", joining.whom, joining.problem.borrow());
        std::future::pending().await
    };
    let joined = tokio::select! {
        joined = joining.run(own) => joined,
        never = notice => never,
    };
    if let Err(error) = &joined {
        for endpoint in joining.diallers.take().values().chain([endpoint]) {
            endpoint::close(endpoint, &Departure::Failed(error.to_string())).await;
        }
    }
    joined
}

fn abridged(root: &str) -> String {
    const NAMED: usize = 4;
    match root.match_indices(',').nth(NAMED - 1) {
        Some((end, _)) => format!("{},…", &root[..end]),
        None => root.into(),
    }
}

/// Each `host:port` at which the root may be, the likeliest first.
fn places(Settings { root, root_ports, .. }: &Settings) -> impl Iterator<Item = String> {
    /// The most places that are listed. A search would take over an hour to try more.
    const MOST: usize = 1 << 16;
    let names: Vec<_> = root.split(',').map(str::trim).collect();
    let ports = root_ports.len().clamp(1, MOST.div_ceil(names.len()));
    let mut pairs: Vec<_> = (0..names.len()).flat_map(|name| (0..ports).map(move |port| (name, port))).collect();
    // Another host is likelier than a port that is far down the list.
    pairs.sort_by_key(|(name, port)| (name + 1) * (port + 1).pow(2));
    pairs.into_iter().map(move |(name, port)| match (names[name].rsplit_once(':'), root_ports.get(port)) {
        (Some((host, _)), Some(port)) => format!("{host}:{port}"),
        _ => names[name].into(),
    })
}

fn fits(settings: &Settings, directory: &Directory, admission: &Option<Box<Admission>>, channel: &Channel) -> bool {
    let size = directory.members.len();
    let is_whole = match admission.as_deref() {
        None => !settings.is_newcomer && size == settings.size,
        Some(Admission { id, .. }) if settings.is_client => id.is_client(),
        Some(Admission { id, founders, group: (_, members), .. }) => {
            let ids = || members.iter().map(|(id, _)| id);
            *founders <= id.0 && ids().any(|each| each == id) && ids().all(|each| each.index() < size)
        }
    };
    is_whole && channel.peer.index() < size
}

impl Joining<'_> {
    async fn run(&self, own: Profile) -> Result<Welcomed> {
        let (request, lateness) = match self.settings.is_newcomer {
            true if self.settings.is_client => {
                (Membership::Visit { client: own.member.into(), known: 0, callee: None }, "did not answer")
            }
            true => (Membership::Apply(own.into()), "did not call `Group::grow`, nor admit this rank (CONGA_ADMIT)"),
            false => (Membership::Join(own.into()), "did not hear from every rank"),
        };
        loop {
            let (mut channel, dialler) = self.reach().await?;
            self.problem.replace(lateness.into());
            let exchange = async {
                send(&mut channel.sender, &request).await?;
                loop {
                    match receive(&mut channel.receiver).await? {
                        Membership::Probe(exit_watch) => {
                            send(&mut channel.sender, &Membership::Reached(unix::is_listening(exit_watch))).await?;
                        }
                        answer => return io::Result::Ok(answer),
                    }
                }
            };
            // Wait a little past the deadline, because the root's error names the ranks that are missing.
            let mut answer = timeout_at(self.deadline + ATTEMPT, exchange).await.map_err(|_| self.late())?;
            if let Ok(Membership::Refer { source, addresses, job }) = answer {
                self.problem.replace("did not send the job's directory".into());
                let fetched = self.fetch((source, addresses), job, &channel, dialler.as_ref());
                answer = timeout(self.settings.start_timeout, fetched).await.map_err(|_| self.late())?;
            }
            match answer.map_err(|error| channel.connection.close_reason().map_or(error, Into::into)) {
                Ok(Membership::Welcome(mut directory, admission))
                    if fits(self.settings, &directory, &admission, &channel) =>
                {
                    if let Some(admission) = admission.as_ref().filter(|_| !self.settings.is_client) {
                        clones::check_newcomer(&directory, admission).await?;
                    }
                    let host = directory.members[channel.peer.index()].host;
                    let there = directory.members.iter_mut().filter(|member| member.host == host);
                    there.for_each(|member| member.seen_at(channel.address()));
                    return Ok(Welcomed { directory, admission, channel, dialler });
                }
                Ok(_) => return Err(Error::malformed(format!("{} sent no directory", self.whom))),
                // A root that is still gathering drops a newcomer, and one that is swamped drops a slow caller.
                Err(error) if endpoint::was_dropped(&error) => sleep(PAUSE).await,
                Err(error) => return Err(self.refusal(&error)),
            }
        }
    }

    /// Gets the directory from the source that the root has named, or else from the root.
    async fn fetch(
        &self,
        (source, addresses): (NodeId, Vec<SocketAddr>),
        job: u128,
        root: &Channel,
        dialler: Option<&Endpoint>,
    ) -> io::Result<Membership> {
        let me = NodeId(self.settings.rank as u32);
        let ask = async |endpoint: &Endpoint, id: NodeId, addresses: Vec<SocketAddr>| {
            let (mut channel, _) = select_ok(Channel::dial(endpoint, me, addresses, Some(id)).map(Box::pin)).await?;
            channel.request(&Membership::Fetch(job)).await
        };
        if addresses.is_empty() {
            return Err(io::Error::other(Error::malformed("a referral has no address")));
        }
        let mut from_source = std::pin::pin!(ask(self.endpoint, source, addresses));
        let has_failed = match timeout(forming::patience(me, self.settings.silence), &mut from_source).await {
            Ok(Ok(welcome)) => return Ok(welcome),
            Ok(Err(_)) => true,
            Err(_) => false,
        };
        tracing::debug!(source = source.0, has_failed, "asking rank 0 for the directory");
        // Use a new connection, since the first may already hold messages for this rank's actor.
        let from_root = async {
            loop {
                match ask(dialler.unwrap_or(self.endpoint), root.peer, vec![root.connection.remote_address()]).await {
                    Err(error) if endpoint::was_dropped(&error) => sleep(PAUSE).await,
                    answer => return answer,
                }
            }
        };
        tokio::select! {
            biased;
            Ok(welcome) = from_source, if !has_failed => Ok(welcome),
            answer = from_root => answer,
            closed = root.connection.closed() => Err(closed.into()),
        }
    }

    fn late(&self) -> Error {
        let (whom, problem, waited) = (&self.whom, self.problem.borrow(), self.settings.start_timeout);
        Error::startup(format!("{whom} {problem} within {waited:?} (CONGA_START_TIMEOUT)"))
    }

    fn is_search(&self) -> bool {
        !self.settings.root_ports.is_empty()
    }

    async fn reach(&self) -> Result<(Channel, Option<Endpoint>)> {
        let places: Vec<_> = places(self.settings).collect();
        let (likely, unlikely) = places.split_at(places.len().min(LIKELY));
        let (mut turns, mut sightings) = (unlikely.chunks(UNLIKELY).cycle(), 0);
        while Instant::now() < self.deadline {
            let (began, resolved) = (Instant::now(), RefCell::new(Vec::new()));
            if let Some(found) = self.attempt(likely.iter().chain(turns.next().unwrap_or_default()), &resolved).await? {
                return Ok(found);
            }
            let mut addresses = resolved.into_inner();
            addresses.truncate(LIKELY);
            let is_seen = !self.scope.is_loopback() && beacon::is_seen(self.settings, &addresses).await;
            // A root that holds another key answers over UDP too, so that is no sign of a firewall.
            sightings = if is_seen && *self.problem.borrow() == UNANSWERED { sightings + 1 } else { 0 };
            if sightings == SIGHTINGS || (sightings > 0 && Instant::now() >= self.deadline) {
                let advice = "let it through, on that port and on those of CONGA_PORTS";
                return Err(Error::startup(format!("{} answers over TCP, so UDP is blocked: {advice}", self.whom)));
            }
            sleep_until(self.deadline.min(began + PAUSE)).await;
        }
        Err(self.late())
    }

    /// One place's refusal counts only if no other leads to the job. In a search it never does, since it may come from
    /// another job.
    async fn attempt(
        &self,
        places: impl Iterator<Item = &String>,
        resolved: &RefCell<Vec<SocketAddr>>,
    ) -> Result<Option<(Channel, Option<Endpoint>)>> {
        let end = self.deadline.min(Instant::now() + ATTEMPT);
        // Names are resolved again in each attempt, since they may appear late or change.
        let look_up = async |(turn, place): (u32, &String)| {
            if turn > 0 {
                sleep(STAGGER * turn).await;
            }
            timeout_at(self.deadline, tokio::net::lookup_host(place.clone())).await?
        };
        let mut lookups: FuturesUnordered<_> = (0..).zip(places).map(look_up).collect();
        let (mut calls, mut timer) = (FuturesUnordered::new(), std::pin::pin!(sleep_until(end)));
        let (mut refusal, mut unresolved) = (None, None);
        while !(lookups.is_empty() && calls.is_empty()) {
            tokio::select! {
                Some(addresses) = lookups.next() => match addresses {
                    Ok(addresses) => {
                        // The time for an answer starts only now, in case the name server was slow.
                        if calls.is_empty() && resolved.borrow().is_empty() {
                            timer.as_mut().reset(self.deadline.min(Instant::now() + ATTEMPT));
                        }
                        for (turn, address) in (0..).zip(addresses) {
                            resolved.borrow_mut().push(address);
                            calls.push(self.call(turn, address));
                        }
                    }
                    Err(error) => unresolved = Some(error),
                },
                Some(called) = calls.next() => match called {
                    Ok(found) => return Ok(Some(found)),
                    Err(error) if self.is_search() && !is_wrong_key(&error) && conga_error(&error).is_none() => {}
                    Err(error) if endpoint::was_dropped(&error) => {}
                    Err(error) if is_an_answer(&error) || (calls.is_empty() && lookups.is_empty()) => {
                        refusal.get_or_insert(error);
                    }
                    Err(error) => tracing::debug!(%error, "an address of the root is of no use"),
                },
                () = &mut timer, if !resolved.borrow().is_empty() => break,
            }
        }
        self.problem.replace(match (refusal, unresolved.filter(|_| resolved.borrow().is_empty())) {
            (Some(error), _) if !self.is_search() => return Err(self.refusal(&error)),
            (Some(error), _) => match conga_error(&error) {
                Some(error) => format!("has not started, or is of another version ({error}): it was not found"),
                None => "has not started, or holds a different key (CONGA_KEY): it was not found".into(),
            },
            (None, Some(error)) => format!("could not be resolved ({error})"),
            (None, None) => UNANSWERED.into(),
        });
        Ok(None)
    }

    async fn call(&self, turn: u32, address: SocketAddr) -> io::Result<(Channel, Option<Endpoint>)> {
        if turn > 0 {
            sleep(STAGGER * turn).await;
        }
        let (me, wanted) = match self.settings.is_newcomer {
            true => (NOBODY, None),
            false => (NodeId(self.settings.rank as u32), Some(NodeId(0))),
        };
        let dialler = self.scope.other_source(address)?.map(|source| self.dialler(source)).transpose()?;
        let dial = Channel::dial(dialler.as_ref().unwrap_or(self.endpoint), me, vec![address], wanted).next();
        let mut channel = dial.expect("there is one for each address").await?;
        if self.is_search() {
            send(&mut channel.sender, &Membership::Seek(self.settings.job.clone())).await?;
            // Anyone else hangs up.
            receive(&mut channel.receiver).await?;
        }
        Ok((channel, dialler))
    }

    /// An endpoint that takes no calls.
    fn dialler(&self, source: IpAddr) -> io::Result<Endpoint> {
        if let Some(dialler) = self.diallers.borrow().get(&source) {
            return Ok(dialler.clone());
        }
        let socket = self.scope.udp_at(Some(source)).map_err(io::Error::other)?;
        let dialler = endpoint::open(socket, &self.settings.key)?;
        dialler.set_server_config(None);
        self.diallers.borrow_mut().insert(source, dialler.clone());
        Ok(dialler)
    }

    fn refusal(&self, error: &io::Error) -> Error {
        let whom = &self.whom;
        conga_error(error).unwrap_or_else(|| match closure(error).cloned().map(endpoint::departure) {
            _ if is_wrong_key(error) => Error::setting("CONGA_KEY", format!("{whom} holds a different key")),
            Some(Departure::Left) => Error::startup(format!("{whom} has ended")),
            Some(Departure::Unreachable(why)) => Error::startup(format!("{whom} refused this rank: {why}")),
            Some(how) => Error::startup(format!("{whom} {how}")),
            None => Error::startup(format!("cannot reach {whom}: {error}")),
        })
    }
}

fn closure(error: &io::Error) -> Option<&ConnectionError> {
    error.get_ref()?.downcast_ref()
}

fn is_wrong_key(error: &io::Error) -> bool {
    const TLS_ALERTS: std::ops::Range<u64> = 0x100..0x200;
    matches!(closure(error), Some(ConnectionError::TransportError(error)) if TLS_ALERTS.contains(&error.code.into()))
}

fn is_an_answer(error: &io::Error) -> bool {
    conga_error(error).is_some() || closure(error).is_some()
}
