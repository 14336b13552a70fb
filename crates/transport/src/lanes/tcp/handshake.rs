//! Opens the `tls` or `tcp` lane, which is a connection for each priority.
//!
//! On each, the dialler names the lane, both prove the key, and the dialler says who it is and what the connection is
//! for. Once the listener has all three, it answers whether it takes them. A stripe is answered by itself.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use conga_core::NodeId;
use conga_core::selection::Lane;
use conga_core::wire::Priority;
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::no_sigpipe::NoSigpipe;
use super::stripes::StripePool;
use super::{Socket, ready};
use crate::lanes::{Call, Calls, Connecting, Dial, Endpoint};
use crate::net::handshakes::{HandshakePermit, persist};
use crate::net::{accept_each, crypto, proof};
use crate::{Settings, Transport, random};

/// The kernel ends a connection that has had nothing acknowledged for this long. It probes one that has been idle as
/// long, which also keeps routers from forgetting it.
const STALL_TIME: Duration = Duration::from_secs(4);
/// Calls are bursts, and on a path with a shorter round trip than this, pacing only delays them.
const SHORT_PATH: Duration = Duration::from_micros(200);
/// Every path carries segments of this length.
const CAUTIOUS_SEGMENT: u32 = 1200;
/// How long a connection waits for the other two.
const GATHERING_TIME: Duration = Duration::from_secs(60);
/// A stripe sends this in place of a priority.
const STRIPE: u8 = u8::MAX;

trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Duplex for S {}

/// A connection whose other end has proved the key.
enum Proven {
    Plain(TcpStream),
    Encrypted(Box<TlsStream<NoSigpipe>>),
}

impl Proven {
    fn io(&mut self) -> &mut dyn Duplex {
        match self {
            Self::Plain(stream) => stream,
            Self::Encrypted(stream) => stream,
        }
    }

    async fn say(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.io().write_all(bytes).await?;
        self.io().flush().await
    }

    fn into_socket(self) -> io::Result<Socket> {
        fn parts(inner: (NoSigpipe, impl Into<rustls::Connection>)) -> (TcpStream, Option<Box<rustls::Connection>>) {
            (inner.0.0, Some(Box::new(inner.1.into())))
        }
        let (stream, tls) = match self {
            Self::Plain(stream) => (stream, None),
            Self::Encrypted(stream) => match *stream {
                TlsStream::Client(stream) => parts(stream.into_inner()),
                TlsStream::Server(stream) => parts(stream.into_inner()),
            },
        };
        if conga_sys::net::round_trip(&stream).is_some_and(|time| time < SHORT_PATH) {
            conga_sys::net::stop_pacing(&stream);
        }
        Ok(Socket { stream: stream.into_std()?, tls })
    }
}

pub(in crate::lanes) fn configure(socket: SockRef<'_>) -> io::Result<()> {
    conga_sys::net::close_on_fork(&*socket);
    socket.set_tcp_nodelay(true)?;
    conga_sys::net::set_stall_time(&*socket, STALL_TIME)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(STALL_TIME).with_interval(STALL_TIME / 4))
}

async fn prove(settings: &Settings, lane: Lane, mut stream: TcpStream, is_dialling: bool) -> io::Result<Proven> {
    if lane == Lane::Tcp {
        proof::authenticate(settings, lane, &mut stream, is_dialling).await?;
        return Ok(Proven::Plain(stream));
    }
    let (client, server) = crypto::configure(&settings.key).map_err(io::Error::other)?;
    let name = ServerName::try_from("conga").map_err(io::Error::other)?;
    Ok(Proven::Encrypted(Box::new(match is_dialling {
        true => TlsConnector::from(client).connect(name, NoSigpipe(stream)).await?.into(),
        false => TlsAcceptor::from(server).accept(NoSigpipe(stream)).await?.into(),
    })))
}

/// Identifies one attempt to open the lane. All three of its connections send the same.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Hello {
    from: NodeId,
    lane: Lane,
    epoch: u32,
    /// Random, so that a connection left over from a failed attempt is never taken for one of the next.
    attempt: u64,
}

/// The connections that have arrived of each caller's latest attempt. Those of an earlier attempt are dropped, so a
/// caller that still waits on them dials again.
type Gathering = HashMap<(NodeId, Lane), (Hello, [Option<Proven>; 3])>;

pub(in crate::lanes) struct TcpEndpoint(Arc<StripePool>);

impl TcpEndpoint {
    pub fn listen(transport: &Arc<Transport>, listener: TcpListener, calls: Calls) -> Self {
        let (gathering, pool) = (Rc::<RefCell<Gathering>>::default(), StripePool::new(&calls, dial_stripe));
        let endpoint = Self(pool.clone());
        let gather = async move |stream, permit: HandshakePermit| {
            let (hello, priority, proven) = match permit.limit(greet(&calls.transport.settings, stream)).await {
                Ok(greeted) => greeted,
                Err(error) => return calls.announce(Err(error)).await,
            };
            let Some(priority) = priority else {
                return drop(answer_stripe(&pool, hello, proven).await);
            };
            let caller = (hello.from, hello.lane);
            let so_far = gathering.borrow_mut().remove(&caller).filter(|(said, _)| *said == hello);
            let mut all = so_far.map(|(_, all)| all).unwrap_or_default();
            all[priority as usize] = Some(proven);
            if all.iter().all(Option::is_some) {
                return calls.announce(Ok(call(hello, all.into_iter().flatten().collect(), pool.clone()))).await;
            }
            gathering.borrow_mut().insert(caller, (hello, all));
            tokio::time::sleep(GATHERING_TIME).await;
            gathering.borrow_mut().retain(|_, (said, _)| *said != hello);
        };
        tokio::task::spawn_local(accept_each(transport.id(), async move || Ok(listener.accept().await?.0), gather));
        endpoint
    }
}

/// The listener's side of the handshake. The priority is `None` for a stripe.
async fn greet(settings: &Settings, mut stream: TcpStream) -> io::Result<(Hello, Option<Priority>, Proven)> {
    configure(SockRef::from(&stream))?;
    let allowed = |lane: &Lane| matches!(lane, Lane::Tls | Lane::Tcp) && settings.lanes.contains(lane);
    let lane = Lane::from_repr(stream.read_u8().await?).filter(allowed);
    let lane = lane.ok_or_else(|| io::Error::other("it asked for a lane that this rank does not allow"))?;
    let mut proven = prove(settings, lane, stream, false).await?;
    let (from, epoch) = (NodeId(proven.io().read_u32().await?), proven.io().read_u32().await?);
    let hello = Hello { from, lane, epoch, attempt: proven.io().read_u64().await? };
    let priority = match proven.io().read_u8().await? {
        STRIPE => None,
        named => Some(Priority::from_repr(named).ok_or_else(|| io::Error::other("it named no priority"))?),
    };
    Ok((hello, priority, proven))
}

async fn answer_stripe(pool: &StripePool, Hello { from, lane, .. }: Hello, mut proven: Proven) -> io::Result<()> {
    let Some(take) = pool.acceptor(from, lane) else { return proven.say(&[0]).await };
    proven.say(&[1]).await?;
    take(proven.into_socket()?)
}

fn dial_stripe(
    transport: Arc<Transport>,
    lane: Lane,
    (address, from): (SocketAddr, NodeId),
    segment: u32,
) -> BoxFuture<'static, io::Result<Option<Socket>>> {
    let dialling = async move {
        let stream = connect(address, segment <= CAUTIOUS_SEGMENT).await?;
        let hello = Hello { from, lane, epoch: 0, attempt: 0 };
        introduce(&transport.settings, stream, hello, STRIPE).await?.map(Proven::into_socket).transpose()
    };
    async { tokio::time::timeout(STALL_TIME, dialling).await? }.boxed()
}

fn call(Hello { from, lane, epoch, .. }: Hello, mut all: Vec<Proven>, pool: Arc<StripePool>) -> Call {
    Call::new(from, lane, epoch, async move |is_taken: bool| {
        for proven in &mut all {
            proven.say(&[is_taken.into()]).await?;
        }
        let sockets = all.into_iter().map(Proven::into_socket).collect::<io::Result<_>>()?;
        Ok(is_taken.then(|| ready(sockets, pool)))
    })
}

impl Endpoint for TcpEndpoint {
    fn dial(&self, dial: Dial) -> Connecting {
        let (transport, pool) = (self.0.transport.clone(), self.0.clone());
        let dialling = async move {
            let (address, from) = dial.address(&pool.route, transport.member(dial.to).data.tcp_port, "TCP").await?;
            // If one connection fails, all begin again, since the listener may have taken or dropped the others.
            let attempt = || async {
                let hello = Hello { from, lane: dial.lane, epoch: dial.epoch, attempt: random() as u64 };
                let streams = try_join_all(Priority::ALL.map(|_| connect(address, dial.is_cautious))).await?;
                let each = streams.into_iter().zip(Priority::ALL);
                let each = each.map(|(stream, priority)| introduce(&transport.settings, stream, hello, priority as u8));
                Ok(try_join_all(each).await)
            };
            let Some(all) = persist(attempt).await?.into_iter().collect::<Option<Vec<_>>>() else { return Ok(None) };
            let sockets = all.into_iter().map(Proven::into_socket).collect::<io::Result<_>>()?;
            Ok(Some(ready(sockets, pool)))
        };
        dialling.boxed_local()
    }
}

pub(in crate::lanes) async fn connect(address: SocketAddr, is_cautious: bool) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    configure(SockRef::from(&socket))?;
    if is_cautious {
        // macOS refuses this before the socket is connected. A connection with the usual segments may still work.
        let _ = SockRef::from(&socket).set_tcp_mss(CAUTIOUS_SEGMENT);
    }
    socket.connect(address).await
}

/// `None` if the call is declined.
async fn introduce(
    settings: &Settings,
    mut stream: TcpStream,
    Hello { from, lane, epoch, attempt }: Hello,
    purpose: u8,
) -> io::Result<Option<Proven>> {
    stream.write_u8(lane as u8).await?;
    let mut proven = prove(settings, lane, stream, true).await?;
    let hello = [&from.0.to_be_bytes()[..], &epoch.to_be_bytes(), &attempt.to_be_bytes(), &[purpose]].concat();
    proven.say(&hello).await?;
    Ok((proven.io().read_u8().await? != 0).then_some(proven))
}
