//! The `tls` and `tcp` lanes. Each priority has a connection of its own, which carries both directions, and bulk may
//! get more: see [`stripes`].
//!
//! A frame that finds its connection idle is written at once. Small frames that follow before the worker's next pass
//! are gathered and written together.

mod connection;
mod handshake;
mod no_sigpipe;
mod stream_state;
mod stripes;

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use conga_core::Departure;
use conga_core::selection::Protocol;
use conga_core::wire::{Header, Priority};
use connection::{Socket, TcpConnection};
use futures::FutureExt;
pub(super) use handshake::{TcpEndpoint, configure, connect};
use stripes::{StripePool, Stripes};

use super::Connection;
use crate::lane::{CardAccess, Opened, Report, Writer, Wrote, goodbye};
use crate::{Body, Inlet, Link};

/// It is never full: credits bound what is given to it.
struct TcpWriter {
    /// By priority.
    connections: Vec<Arc<TcpConnection>>,
    stripes: Arc<Stripes>,
    link: Arc<Link>,
}

fn ready(sockets: Vec<Socket>, pool: Arc<StripePool>) -> Connection {
    Box::new(move |inlet: Inlet, report: Report| {
        let worker = &pool.transport.worker;
        let connections = sockets.into_iter().map(|socket| TcpConnection::new(socket, worker, &inlet));
        let connections: Vec<_> = connections.collect::<std::io::Result<_>>()?;
        for connection in &connections {
            worker.spawn(connection.clone().run(inlet.clone(), report.clone()).map(drop));
        }
        let stripes = Stripes::new(&pool, connections[Priority::Bulk as usize].clone(), inlet.clone(), report);
        let writer = Box::new(TcpWriter { connections, stripes, link: inlet.link.clone() });
        Ok(Opened { capabilities: inlet.lane.capabilities(), writer, reader: None, neighbour: None })
    })
}

impl TcpWriter {
    #[inline]
    fn connection_for(&self, header: &Header) -> Cow<'_, Arc<TcpConnection>> {
        match header.priority {
            Priority::Bulk => Cow::Owned(self.stripes.flow_for(header.len as usize)),
            urgent => Cow::Borrowed(&self.connections[urgent as usize]),
        }
    }
}

impl Writer for TcpWriter {
    fn write(&mut self, header: &Header, body: &mut Body<'_>, protocol: Protocol) -> Wrote {
        self.connection_for(header).send(header, body.take(), protocol, false);
        Wrote::All
    }

    fn writes_at_once(&self) -> bool {
        true
    }

    unsafe fn write_held(&mut self, header: &Header, bytes: &[u8], protocol: Protocol) -> Option<Box<dyn CardAccess>> {
        let (connection, start) = (self.connection_for(header), bytes.as_ptr().addr());
        // SAFETY: they last until the result is dropped, which takes them out of the connection's queues. Nothing else
        // keeps them.
        let body = Body::Owned(Bytes::from_static(unsafe { &*std::ptr::from_ref(bytes) }));
        connection.send(header, body, protocol, !self.link.is_hurried());
        Some(Box::new(connection.use_of(start..start + bytes.len())?))
    }

    fn round_trip(&self) -> Option<Duration> {
        self.connections.iter().filter_map(|connection| connection.round_trip()).min()
    }

    fn tick(&mut self, is_settled: bool) {
        self.stripes.tick(is_settled);
    }

    /// Says it on each connection whose end the peer reacts to, since any of them may end first.
    fn say_goodbye(&mut self, how: &Departure) {
        let (header, body) = goodbye(how);
        for connection in self.connections.iter().chain(&self.stripes.accepted()) {
            connection.send_now(&header, &body);
        }
    }
}

impl Drop for TcpWriter {
    fn drop(&mut self) {
        self.connections.iter().for_each(|connection| connection.close());
        self.stripes.close();
    }
}
