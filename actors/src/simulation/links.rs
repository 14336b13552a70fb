//! A rank's data links. A neighbour's is the real one, over a socket pair; the others cross the simulated network.
//! The real connection actor hears how each opens and ends.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use conga_core::selection::Protocol;
use conga_core::wire::{Decoder, Header};
use conga_core::{Departure, NodeId};
use tokio::sync::mpsc::UnboundedReceiver;

use super::network::{Network, Packet};
use super::{Job, Rank};
use crate::Lane;
use crate::connection::{HungUp, Link, Opened};
use crate::lanes::shm::handshake;
use crate::lanes::{Body, LaneWriter, Wrote};
use crate::membership::Command;
use crate::window::{Accepted, Pipe};

fn no_descriptor() -> io::Error {
    rustix::io::Errno::MFILE.into()
}

impl Job {
    pub(super) fn dial(&self, from: NodeId, to: NodeId) {
        let rank = self.rank(from);
        if rank.fails_link.take() {
            rank.connections.send(to, Opened(Err(no_descriptor())));
        } else if !rank.node.member(from).shares_memory_with(rank.node.member(to)) {
            rank.node.membership.command(Command::Route(to, tokio::sync::oneshot::channel().0));
            [Lane::Quic, Lane::Tls].into_iter().for_each(|lane| self.network.post(from, to, Packet::Open(lane)));
        } else if self.neighbours.borrow_mut().insert((from.min(to), from.max(to))) {
            let (ours, theirs) = UnixStream::pair().expect("there are descriptors for a link");
            self.network.post(from, to, Packet::Connect(theirs));
            actix::spawn(rank.shake_hands(to, ours, true));
        }
    }

    pub(super) async fn dial_window(self: Rc<Self>, from: NodeId, to: NodeId) -> io::Result<Pipe> {
        if self.rank(from).fails_window_link.take() {
            return Err(no_descriptor());
        }
        let membership = self.rank(from).node.membership.clone();
        membership.route(to).await;
        self.network.cross(from, to).await;
        let (ours, theirs) = self.network.pipe(from, to);
        self.rank(to).windows.do_send(Accepted(from, Pipe::new(theirs, false)));
        Ok(Pipe::new(ours, false))
    }

    /// Takes in what one peer sends.
    pub(super) async fn read(self: Rc<Self>, from: NodeId, to: NodeId, mut packets: UnboundedReceiver<Packet>) {
        let rank = self.rank(to);
        let (node, mut lanes, mut decoders) = (&rank.node, BTreeSet::new(), BTreeMap::new());
        node.seats.until_taken(from).await;
        let peer = node.peer(from.index()).expect("it is in the job");
        while let Some(packet) = packets.recv().await {
            match packet {
                Packet::Connect(socket) => rank.clone().shake_hands(from, socket, false).await,
                _ if peer.lost.get().is_some() => {}
                Packet::Open(lane) if lanes.insert(lane as u8) => {
                    self.network.post(to, from, Packet::Open(lane));
                    peer.attach(Box::new(Writer::new(self.network.clone(), to, from, lane)), lane.abilities(), None);
                    node.groups.nudge();
                }
                Packet::Bytes(lane, priority, bytes) => {
                    let decoder = decoders.entry((lane as u8, priority as u8));
                    let decoder = decoder.or_insert_with(|| Decoder::new(node.settings.limits));
                    crate::lanes::take_in(node, peer, lane, decoder, &bytes).expect("no rank breaks the protocol");
                }
                Packet::HungUp(_) | Packet::Reset => rank.connections.send(from, HungUp(Departure::hung_up())),
                _ => {}
            }
        }
    }
}

impl Rank {
    async fn shake_hands(self: Rc<Self>, with: NodeId, socket: UnixStream, dialling: bool) {
        let link = async {
            socket.set_nonblocking(true)?;
            let link = handshake::establish(&self.node, with, socket.try_into()?, dialling).await?;
            self.process.own(&link.socket);
            Ok(Some(Link::Shm(Box::new(link))))
        };
        self.connections.send(with, Opened(link.await));
    }
}

struct Writer {
    network: Network,
    from: NodeId,
    to: NodeId,
    lane: Lane,
}

impl Writer {
    fn new(network: Network, from: NodeId, to: NodeId, lane: Lane) -> Self {
        if lane == Lane::Tls {
            network.connect(from, to);
        }
        Self { network, from, to, lane }
    }
}

impl LaneWriter for Writer {
    /// Some frames arrive in two parts.
    fn write(&mut self, header: &Header, body: &mut Body<'_>, _: Protocol) -> Wrote {
        let mut front = header.to_bytes().to_vec();
        body.take().parts().iter().for_each(|part| front.extend_from_slice(part));
        let cut = self.network.random().usize(1..4 * front.len());
        let back = front.split_off(cut.min(front.len()));
        for bytes in [front, back].into_iter().filter(|bytes| !bytes.is_empty()) {
            self.network.post(self.from, self.to, Packet::Bytes(self.lane, header.priority, bytes));
        }
        Wrote::All
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.lane == Lane::Tls {
            self.network.hang_up(self.from, self.to);
        }
    }
}
