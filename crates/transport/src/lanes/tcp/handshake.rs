//! Opens the `tls` or `tcp` lane, which is a connection for each priority.
//!
//! On each, the dialler names the lane, both prove the key, and the dialler says who it is and what the connection is for.
//! Once the listener has all three, it answers whether it takes them.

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
use futures::future::try_join_all;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::quiet::Quiet;
use super::{Socket, ready};
use crate::lanes::{Call, Calls, Connecting, Dial, Endpoint};
use crate::net::strangers::{Stranger, persist};
use crate::net::{accept_each, crypto, proof};
use crate::{Settings, Transport};

/// The kernel ends a connection that has had nothing acknowledged for this long. It probes one that has been idle as long,
/// which also keeps routers from forgetting it.
const STALL_TIME: Duration = Duration::from_secs(4);
/// Every path carries segments of this length.
const CAUTIOUS_SEGMENT: u32 = 1200;
/// How long a connection waits for the other two.
const GATHERING_TIME: Duration = Duration::from_secs(60);

trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send> Duplex for S {}

/// A connection whose other end has proved the key.
enum Proven {
    Plain(TcpStream),
    Encrypted(Box<TlsStream<Quiet>>),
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
        fn parts(inner: (Quiet, impl Into<rustls::Connection>)) -> (TcpStream, Option<Box<rustls::Connection>>) {
            (inner.0.0, Some(Box::new(inner.1.into())))
        }
        let (stream, tls) = match self {
            Self::Plain(stream) => (stream, None),
            Self::Encrypted(stream) => match *stream {
                TlsStream::Client(stream) => parts(stream.into_inner()),
                TlsStream::Server(stream) => parts(stream.into_inner()),
            },
        };
        Ok(Socket { stream: stream.into_std()?, tls })
    }
}

fn configure(socket: SockRef<'_>) -> io::Result<()> {
    conga_shm::close_on_fork(&*socket);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_user_timeout(Some(STALL_TIME))?;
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
        true => TlsConnector::from(client).connect(name, Quiet(stream)).await?.into(),
        false => TlsAcceptor::from(server).accept(Quiet(stream)).await?.into(),
    })))
}

/// The caller, the lane and the epoch.
type CallName = (NodeId, Lane, u32);

pub(in crate::lanes) struct TcpEndpoint(Arc<Transport>);

impl TcpEndpoint {
    pub fn listen(transport: &Arc<Transport>, listener: TcpListener, calls: Calls) -> Self {
        let gathering = Rc::<RefCell<HashMap<CallName, [Option<Proven>; 3]>>>::default();
        let gather = async move |stream, stranger: Stranger| {
            let (name, priority, proven) = match stranger.limit(greet(&calls.transport.settings, stream)).await {
                Ok(greeted) => greeted,
                Err(error) => return calls.announce(Err(error)).await,
            };
            let mut all = gathering.borrow_mut().remove(&name).unwrap_or_default();
            all[priority as usize] = Some(proven);
            if all.iter().all(Option::is_some) {
                return calls.announce(Ok(call(name, all.into_iter().flatten().collect(), &calls.transport))).await;
            }
            gathering.borrow_mut().insert(name, all);
            tokio::time::sleep(GATHERING_TIME).await;
            gathering.borrow_mut().remove(&name);
        };
        tokio::task::spawn_local(accept_each(transport.id(), async move || Ok(listener.accept().await?.0), gather));
        Self(transport.clone())
    }
}

async fn greet(settings: &Settings, mut stream: TcpStream) -> io::Result<(CallName, Priority, Proven)> {
    configure(SockRef::from(&stream))?;
    let allowed = |lane: &Lane| matches!(lane, Lane::Tls | Lane::Tcp) && settings.lanes.contains(lane);
    let lane = Lane::from_repr(stream.read_u8().await?).filter(allowed);
    let lane = lane.ok_or_else(|| io::Error::other("it asked for a lane that this rank does not allow"))?;
    let mut proven = prove(settings, lane, stream, false).await?;
    let name = (NodeId(proven.io().read_u32().await?), lane, proven.io().read_u32().await?);
    let priority = Priority::from_repr(proven.io().read_u8().await?);
    Ok((name, priority.ok_or_else(|| io::Error::other("it named no priority"))?, proven))
}

fn call((from, lane, epoch): CallName, mut all: Vec<Proven>, transport: &Transport) -> Call {
    let worker = transport.worker.clone();
    Call::new(from, lane, epoch, async move |is_taken: bool| {
        for proven in &mut all {
            proven.say(&[is_taken.into()]).await?;
        }
        let sockets = all.into_iter().map(Proven::into_socket).collect::<io::Result<_>>()?;
        Ok(is_taken.then(|| ready(sockets, worker)))
    })
}

impl Endpoint for TcpEndpoint {
    fn dial(&self, mut dial: Dial) -> Connecting {
        let transport = self.0.clone();
        let dialling = async move {
            let address = dial.address(transport.member(dial.to).data.tcp_port, "TCP").await?;
            let all =
                try_join_all(Priority::ALL.map(|priority| dial_one(&transport, address, &dial, priority))).await?;
            Ok(all.into_iter().collect::<Option<_>>().map(|sockets| ready(sockets, transport.worker.clone())))
        };
        dialling.boxed_local()
    }
}

/// `None` if the call is declined.
async fn dial_one(
    transport: &Transport,
    address: SocketAddr,
    dial: &Dial,
    priority: Priority,
) -> io::Result<Option<Socket>> {
    let hello = [&transport.id().0.to_be_bytes()[..], &dial.epoch.to_be_bytes(), &[priority as u8]].concat();
    let attempt = async |mut stream: TcpStream| {
        stream.write_u8(dial.lane as u8).await?;
        let mut proven = prove(&transport.settings, dial.lane, stream, true).await?;
        proven.say(&hello).await?;
        io::Result::Ok((proven.io().read_u8().await? != 0).then_some(proven))
    };
    let connect = async || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        configure(SockRef::from(&socket))?;
        if dial.is_cautious {
            SockRef::from(&socket).set_tcp_mss(CAUTIOUS_SEGMENT)?;
        }
        socket.connect(address).await
    };
    persist(|| async { Ok(attempt(connect().await?).await) }).await?.map(Proven::into_socket).transpose()
}
