//! QUIC endpoints tuned for a cluster, for data and for membership.

use std::error::Error;
use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use conga_core::limits::MOST_WINDOW;
use conga_core::{Departure, NodeId};
use quinn::congestion::CubicConfig;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{AckFrequencyConfig, Connection, ConnectionError, Endpoint, TokioRuntime};
use quinn::{MtuDiscoveryConfig, TransportConfig};
use rustix::net::sockopt;

use crate::Key;
use crate::net::crypto;

/// quinn sends up to ten datagrams as one, which must stay below UDP's 64 KiB.
const MTU: u16 = 6500;
/// Linux caps this at `net.core.rmem_max`, and macOS refuses what is over its own limit.
const SOCKET_BYTES: usize = 8 << 20;

/// A data connection that hears nothing for this long has failed. Pings keep it, and routers on its way, from idling.
const STALL_TIME: Duration = Duration::from_secs(12);

pub enum Purpose {
    Data,
    Liveness,
}

fn transport(purpose: &Purpose) -> TransportConfig {
    let mut config = TransportConfig::default();
    config.initial_rtt(Duration::from_millis(5)).datagram_receive_buffer_size(None).max_idle_timeout(None);
    match *purpose {
        // It has no idle timeout, since the roster judges silence.
        Purpose::Liveness => _ = config.mtu_discovery_config(None),
        Purpose::Data => {
            config.max_idle_timeout(STALL_TIME.try_into().ok()).keep_alive_interval(Some(STALL_TIME / 3));
            let mut mtu = MtuDiscoveryConfig::default();
            mtu.upper_bound(MTU);
            // A packet that only acknowledges costs as much as a message, so most acknowledgements wait for one.
            let mut acks = AckFrequencyConfig::default();
            acks.ack_eliciting_threshold(10u8.into()).max_ack_delay(Some(Duration::from_millis(2)));
            let mut congestion = CubicConfig::default();
            congestion.initial_window(256 << 10);
            config.mtu_discovery_config(Some(mtu)).ack_frequency_config(Some(acks));
            config.congestion_controller_factory(Arc::new(congestion));
            // The receive window cannot change later. So it is the largest, and the send window is adapted to the path.
            config.stream_receive_window((MOST_WINDOW as u32).into());
        }
    }
    config
}

/// For membership, on the current runtime.
pub fn open(socket: UdpSocket, key: &Key) -> io::Result<Endpoint> {
    open_on(Arc::new(TokioRuntime), socket, key, &Purpose::Liveness)
}

pub fn open_on(
    runtime: Arc<dyn quinn::Runtime>,
    socket: UdpSocket,
    key: &Key,
    purpose: &Purpose,
) -> io::Result<Endpoint> {
    for set in [sockopt::set_socket_recv_buffer_size, sockopt::set_socket_send_buffer_size] {
        let _ = (0..8).find(|halvings| set(&socket, SOCKET_BYTES >> halvings).is_ok());
    }
    let (client, server) = crypto::configure(key).map_err(io::Error::other)?;
    let mut client = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(client).map_err(io::Error::other)?));
    let mut server =
        quinn::ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(server).map_err(io::Error::other)?));
    let transport = Arc::new(transport(purpose));
    client.transport_config(transport.clone());
    // These bound what callers can queue before they are accepted. The others' packets are dropped, and sent again.
    server.transport_config(transport).max_incoming(4096).incoming_buffer_size_total(8 << 20);
    let mut config = quinn::EndpointConfig::default();
    if matches!(purpose, Purpose::Data) {
        config.max_udp_payload_size(MTU).map_err(io::Error::other)?;
    }
    let mut endpoint = Endpoint::new(config, Some(server), socket, runtime)?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

pub async fn connect(endpoint: &Endpoint, address: SocketAddr) -> io::Result<Connection> {
    Ok(endpoint.connect(address, "conga").map_err(io::Error::other)?.await?)
}

/// quinn closes a connection that is merely dropped with this.
pub(super) const DROPPED: u8 = 0;
const LEFT: u8 = 3;
const FAILED: u8 = 1;
const GAVE_UP: u8 = 2;
/// As `FAILED`, but the text follows a count and that many outvoted ranks, each in two bytes.
const FAILED_WITH_PROOF: u8 = 4;
const DRAINED: u8 = 5;
const DRAINED_WITH_PROOF: u8 = 6;
/// A close must fit in one packet.
const MOST_OUTVOTED: usize = 256;

/// A goodbye travels as the close itself, since closing may discard stream data.
pub fn goodbye(how: &Departure) -> (quinn::VarInt, &[u8]) {
    match how {
        Departure::Failed(text) => (FAILED.into(), text.as_bytes()),
        Departure::Unreachable(text) => (GAVE_UP.into(), text.as_bytes()),
        Departure::Drained => (DRAINED.into(), b""),
        _ => (LEFT.into(), b""),
    }
}

pub fn departure(error: ConnectionError) -> Departure {
    match error {
        ConnectionError::ApplicationClosed(close) => {
            let text = String::from_utf8_lossy(&close.reason).into_owned();
            match u8::try_from(close.error_code.into_inner()) {
                Ok(DROPPED) => Departure::hung_up(),
                Ok(LEFT) => Departure::Left,
                Ok(DRAINED | DRAINED_WITH_PROOF) => Departure::Drained,
                Ok(FAILED) => Departure::Failed(text),
                Ok(FAILED_WITH_PROOF) => {
                    let text = split_proof(&close.reason).map_or(&[][..], |(_, text)| text);
                    Departure::Failed(String::from_utf8_lossy(text).into_owned())
                }
                _ => Departure::Unreachable(text),
            }
        }
        // A reset comes only from a living endpoint that has forgotten the connection.
        ConnectionError::Reset => Departure::dismissal("it no longer knows"),
        other => Departure::Unreachable(other.to_string()),
    }
}

/// The ranks that the peer had outvoted, if its goodbye says.
pub fn proof(error: &ConnectionError) -> Option<Vec<NodeId>> {
    let ConnectionError::ApplicationClosed(close) = error else { return None };
    let has_proof = [FAILED_WITH_PROOF, DRAINED_WITH_PROOF].map(Into::into).contains(&close.error_code);
    let (outvoted, _) = split_proof(&close.reason).filter(|_| has_proof)?;
    Some(outvoted.as_chunks().0.iter().map(|id| NodeId(u16::from_le_bytes(*id).into())).collect())
}

fn split_proof(reason: &[u8]) -> Option<(&[u8], &[u8])> {
    let (count, rest) = reason.split_first_chunk()?;
    rest.split_at_checked(2 * usize::from(u16::from_le_bytes(*count)))
}

pub(super) fn connection_error(error: &io::Error) -> Option<&ConnectionError> {
    let mut causes = std::iter::successors(error.get_ref().map(|inner| inner as &dyn Error), |cause| (*cause).source());
    causes.find_map(|cause| cause.downcast_ref())
}

/// What the peer said as it closed a data connection, if anything.
pub(super) fn goodbye_of(error: &ConnectionError) -> Option<Departure> {
    let has_spoken = matches!(error, ConnectionError::ApplicationClosed(close) if close.error_code != DROPPED.into());
    has_spoken.then(|| departure(error.clone()))
}

/// As `goodbye_of`, for the error of a handshake on any lane.
pub fn goodbye_in(error: &io::Error) -> Option<Departure> {
    goodbye_of(connection_error(error)?)
}

/// What a failed handshake, on any lane, says of the peer.
pub fn departure_by(error: &io::Error) -> Departure {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, UnexpectedEof};
    match (connection_error(error), error.kind()) {
        (Some(closed), _) => departure(closed.clone()),
        (None, ConnectionRefused | ConnectionReset | UnexpectedEof | BrokenPipe) => Departure::hung_up(),
        _ => Departure::Unreachable(error.to_string()),
    }
}

/// Whether the other end let the connection go and gave no reason, as it does with a caller that it has no use or no
/// room for.
pub fn was_dropped(error: &io::Error) -> bool {
    use quinn::TransportErrorCode as Code;
    match connection_error(error) {
        Some(ConnectionError::ApplicationClosed(close)) => close.error_code == DROPPED.into(),
        // During the handshake, QUIC hides an application's code.
        Some(ConnectionError::ConnectionClosed(close)) => {
            [Code::APPLICATION_ERROR, Code::CONNECTION_REFUSED].contains(&close.error_code)
        }
        // It has forgotten the connection, since the caller was too busy to hear the close.
        Some(ConnectionError::Reset) => true,
        _ => false,
    }
}

/// Gives the close packets time to leave, without waiting out QUIC's draining period.
pub async fn close(endpoint: &Endpoint, how: &Departure) {
    let (code, reason) = goodbye(how);
    endpoint.close(code, reason);
    let _ = tokio::time::timeout(Duration::from_millis(2), endpoint.wait_idle()).await;
}

/// For the membership actor, whose goodbye proves that the rank will vote no more.
pub async fn close_with_proof(endpoint: &Endpoint, how: &Departure, outvoted: &[NodeId]) {
    let proven = match how {
        Departure::Failed(text) => Some((FAILED_WITH_PROOF, text.as_str())),
        Departure::Drained => Some((DRAINED_WITH_PROOF, "")),
        _ => None,
    };
    if let (Some((code, text)), ..=MOST_OUTVOTED) = (proven, outvoted.len()) {
        let numbers = [outvoted.len() as u16].into_iter().chain(outvoted.iter().map(|id| id.0 as u16));
        let reason: Vec<_> = numbers.flat_map(u16::to_le_bytes).chain(text.bytes()).collect();
        // A connection keeps the reason that it was first closed with.
        endpoint.close(code.into(), &reason);
    }
    close(endpoint, how).await;
}
