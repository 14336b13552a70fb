//! Opens the lane over a TCP connection, on which both ranks prove the key and then swap their fabric addresses.
//!
//! The lane counts as open only once a packet has crossed the fabric in each direction. So frames never wait for a
//! fabric that leads nowhere.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use conga_core::NodeId;
use conga_core::selection::Lane;
use futures::FutureExt;
use socket2::SockRef;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use super::cards::Cards;
use super::channel::PacketChannel;
use super::session::{Session, Sessions};
use super::{ready, stall_time};
use crate::lanes::tcp::{configure, connect};
use crate::lanes::{Call, Calls, Connecting, Connection, Dial, Endpoint, Router};
use crate::net::handshakes::{HandshakePermit, persist};
use crate::net::{accept_each, proof};
use crate::{Transport, random};

const FAREWELL_TIME: Duration = Duration::from_millis(100);

/// What a rank's sessions are made from.
struct Fabric {
    transport: Arc<Transport>,
    cards: Cards,
    sessions: Sessions,
    has_alerted: AtomicBool,
}

pub(in crate::lanes) struct FabricEndpoint {
    fabric: Arc<Fabric>,
    route: Router,
}

impl FabricEndpoint {
    pub fn listen(listener: TcpListener, cards: Cards, calls: Calls) -> Self {
        let (transport, (sessions, has_alerted)) = (calls.transport.clone(), Default::default());
        let (me, fabric) = (transport.id(), Arc::new(Fabric { transport, cards, sessions, has_alerted }));
        let endpoint = Self { fabric: fabric.clone(), route: calls.route.clone() };
        let greet = async move |mut stream: TcpStream, permit: HandshakePermit| {
            let hello = async {
                configure(SockRef::from(&stream))?;
                let from = proof::authenticate(&fabric.transport.settings, Lane::Fabric, &mut stream, false).await?;
                Ok((from, stream.read_u32().await?))
            };
            let hello = permit.limit(hello).await;
            let fabric = fabric.clone();
            let call = hello.map(|(from, epoch)| {
                Call::new(from, Lane::Fabric, epoch, async move |is_taken: bool| {
                    stream.write_u8(is_taken.into()).await?;
                    if is_taken { fabric.open(from, stream, false).await.map(Some) } else { Ok(None) }
                })
            });
            calls.announce(call).await;
        };
        tokio::task::spawn_local(accept_each(me, async move || Ok(listener.accept().await?.0), greet));
        endpoint
    }
}

impl Endpoint for FabricEndpoint {
    fn dial(&self, dial: Dial) -> Connecting {
        let (fabric, route) = (self.fabric.clone(), self.route.clone());
        let dialling = async move {
            let transport = &fabric.transport;
            let (address, _) =
                dial.address(&route, transport.member(dial.to).data.fabric_port, "the fabric lane").await?;
            let attempt = || async {
                let mut stream = connect(address, false).await?;
                let introduce = async move {
                    proof::authenticate(&transport.settings, Lane::Fabric, &mut stream, true).await?;
                    stream.write_u32(dial.epoch).await?;
                    Ok((stream.read_u8().await? != 0).then_some(stream))
                };
                Ok(introduce.await)
            };
            let Some(stream) = persist(attempt).await? else { return Ok(None) };
            fabric.open(dial.to, stream, true).await.map(Some)
        };
        dialling.boxed_local()
    }
}

/// Sends `ours`, and gives the peer's.
async fn swap(stream: &mut TcpStream, ours: &[u8]) -> io::Result<Vec<u8>> {
    stream.write_all(&[&(ours.len() as u16).to_be_bytes(), ours].concat()).await?;
    let mut theirs = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut theirs).await.map(|_| theirs)
}

impl Fabric {
    async fn open(&self, peer: NodeId, mut stream: TcpStream, is_dialling: bool) -> io::Result<Connection> {
        let session = self.meet(peer, &mut stream, is_dialling).await.inspect_err(|error| {
            // The link goes on over its other lanes, and its user would only wonder why it is slow.
            let is_lasting = error.kind() == io::ErrorKind::Other && self.transport.loss_of(peer.index()).is_none();
            if is_lasting && !self.has_alerted.swap(true, Relaxed) {
                alert!("rank {} has no fabric lane to rank {}: {error}", self.transport.id().0, peer.0);
            }
        })?;
        Ok(ready(session, stream, self.transport.clone()))
    }

    async fn meet(&self, peer: NodeId, stream: &mut TcpStream, is_dialling: bool) -> io::Result<Arc<Session>> {
        let (transport, source) = (&self.transport, stream.local_addr()?.ip());
        let link = transport.link(peer.index()).map_err(io::Error::other)?.clone();
        let card = self.cards.choose(transport.local_rank(), source);
        let card =
            card.ok_or_else(|| io::Error::other(format!("none of {} has the address {source}", self.cards.describe())));
        let opened = card.and_then(|(card, info)| Ok((card, PacketChannel::open(info, link)?)));
        let problem =
            swap(stream, opened.as_ref().err().map(ToString::to_string).unwrap_or_default().as_bytes()).await?;
        let (card, mut channel) = opened?;
        if !problem.is_empty() {
            return Err(io::Error::other(format!("on rank {}, {}", peer.0, String::from_utf8_lossy(&problem))));
        }
        let provider = String::from_utf8_lossy(&swap(stream, card.provider.as_bytes()).await?).into_owned();
        if provider != card.provider {
            return Err(io::Error::other(format!("its provider is {provider}, and this rank's is {}", card.provider)));
        }
        let nonce = random() as u64;
        let theirs = swap(stream, &[&nonce.to_be_bytes()[..], &channel.pair.address()?].concat()).await?;
        let (their_nonce, address) =
            theirs.split_first_chunk().ok_or_else(|| io::Error::other("it gave no address"))?;
        channel.session = nonce ^ u64::from_be_bytes(*their_nonce);
        channel.pair.connect(address)?;
        // Only one side begins, so that a provider with connections makes one.
        channel.is_due = is_dialling;
        let session = Session::new(channel, *transport.limits(), &self.sessions);
        let mut has_answered = is_dialling;
        // tokio's shortest pause is a millisecond.
        for _ in 0..stall_time(&transport.settings).as_millis() {
            let has_met = session.attempt(|state| {
                state.progress()?;
                state.channel.is_due |= state.signs_of_life > 0 && !std::mem::replace(&mut has_answered, true);
                state.pump()?;
                Ok(state.signs_of_life > 0 && !state.channel.is_due)
            });
            if has_met == Some(true) {
                return Ok(session);
            }
            // If the peer has gone, or has given this call up, the provider's error says nothing of the fabric.
            let (mut byte, pause) = ([0], if has_met.is_some() { Duration::from_micros(1) } else { FAREWELL_TIME });
            if let Ok(Ok(0) | Err(_)) = timeout(pause, stream.peek(&mut byte)).await {
                return Err(io::ErrorKind::UnexpectedEof.into());
            } else if let Some(failure) = session.failure.get() {
                return Err(io::Error::other(failure.clone()));
            }
        }
        Err(io::Error::other(format!("no packet crossed between the two cards (here {})", card.device)))
    }
}
