//! The simulation's lanes. A neighbour's is the real one, over a socket pair, and the others cross the simulated
//! network.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use conga_core::selection::{Lane, Protocol};
use conga_core::wire::{Decoder, Header, Priority};
use conga_core::{Departure, NodeId};
use conga_transport::lane::{LaneEnd, Opened, Report, Writer, Wrote, goodbye};
use conga_transport::lanes::{Call, Connecting, Connection, Dial, Endpoint, shm};
use conga_transport::{Body, Inlet, Transport};
use futures::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use super::Job;
use super::network::{Answer, Network, Packet, Segment, Wire};

/// One rank's end of every lane.
pub(super) struct Simulated {
    pub job: Weak<Job>,
    pub me: NodeId,
}

/// The callee's end of a connection.
pub(super) struct Ringing {
    pub lane: Lane,
    epoch: u32,
    end: End,
    caller: oneshot::Sender<Answer>,
}

enum End {
    Near(Arc<tokio::net::UnixStream>),
    Far(WireEnd),
}

impl End {
    async fn open(self, transport: Arc<Transport>, is_dialling: bool) -> io::Result<Option<Connection>> {
        Ok(Some(match self {
            Self::Near(socket) => shm::establish(&transport, socket, is_dialling).await?,
            Self::Far(end) => Box::new(move |inlet, report| Ok(end.start(&transport, inlet, report))),
        }))
    }
}

impl Endpoint for Simulated {
    fn dial(&self, Dial { to, lane, epoch, .. }: Dial) -> Connecting {
        let (job, me) = (self.job.upgrade().expect("it runs within its job"), self.me);
        let dialling = async move {
            let rank = job.rank(me);
            if rank.fails_link.take() {
                return Err(rustix::io::Errno::MFILE.into());
            }
            let [ours, theirs] = if lane != Lane::Shm {
                rank.node.membership.route(to).await;
                let (wire, [ours, theirs]) = job.network.connect(lane, [me, to]);
                let end = |from, to, arrivals| {
                    (
                        WireWriter { network: job.network.clone(), wire: wire.clone(), from, to, farewell: None },
                        arrivals,
                    )
                };
                [end(me, to, ours), end(to, me, theirs)]
                    .map(|(writer, arrivals)| End::Far(WireEnd { writer, arrivals }))
            } else if rank.node.member(me).shares_memory_with(rank.node.member(to)) {
                let [ours, theirs] = <[UnixStream; 2]>::from(UnixStream::pair()?).map(|socket| {
                    socket.set_nonblocking(true).and_then(|()| socket.try_into()).map(Arc::new).expect("it is a socket")
                });
                rank.process.own(&ours);
                [End::Near(ours), End::Near(theirs)]
            } else {
                return Err(ErrorKind::ConnectionRefused.into());
            };
            let (caller, answered) = oneshot::channel();
            job.network.post(me, to, Packet::Call(Ringing { lane, epoch, end: theirs, caller }));
            match answered.await {
                Ok(Answer::Taken) => ours.open(rank.node.transport.clone(), true).await,
                Ok(Answer::Declined) => Ok(None),
                Ok(Answer::Refused) => Err(ErrorKind::ConnectionRefused.into()),
                // The callee is gone, which membership finds out.
                Err(_) => std::future::pending().await,
            }
        };
        dialling.boxed_local()
    }
}

impl Job {
    pub(super) async fn announce(
        self: Rc<Self>,
        from: NodeId,
        to: NodeId,
        Ringing { lane, epoch, end, caller }: Ringing,
    ) {
        let (rank, network) = (self.rank(to), self.network.clone());
        if let End::Near(socket) = &end {
            rank.process.own(socket);
        }
        let transport = rank.node.transport.clone();
        let answer = async move |is_taken: bool| {
            network.post(
                to,
                from,
                Packet::Answer(lane, caller, if is_taken { Answer::Taken } else { Answer::Declined }),
            );
            if is_taken { end.open(transport, false).await } else { Ok(None) }
        };
        rank.connections.calls().announce(Ok(Call::new(from, lane, epoch, answer))).await;
    }

    /// The host of a process that has exited does so, unless the call is over UDP.
    pub(super) fn refuse(&self, from: NodeId, to: NodeId, Ringing { lane, caller, .. }: Ringing) {
        if lane != Lane::Quic {
            self.network.post_for_host(to, from, Packet::Answer(lane, caller, Answer::Refused));
        }
    }
}

struct WireEnd {
    writer: WireWriter,
    arrivals: UnboundedReceiver<Segment>,
}

impl WireEnd {
    fn start(self, transport: &Transport, inlet: Inlet, report: Report) -> Opened {
        let (Self { writer, mut arrivals }, capabilities) = (self, inlet.lane.capabilities());
        transport.worker.spawn(async move {
            let mut decoders = Priority::ALL.map(|_| Decoder::new(inlet.limits));
            while let Some(segment) = arrivals.recv().await {
                match segment {
                    Segment::Bytes(priority, bytes) => {
                        inlet.feed(&mut decoders[priority as usize], &bytes).expect("no rank breaks the protocol");
                    }
                    Segment::End(_, None) => return report(LaneEnd::Failed("the connection ended".into())),
                    Segment::End(_, Some(how)) => return report(LaneEnd::Goodbye(how)),
                }
            }
        });
        Opened { capabilities, writer: Box::new(writer), reader: None, neighbour: None }
    }
}

struct WireWriter {
    network: Network,
    wire: Arc<Wire>,
    from: NodeId,
    to: NodeId,
    /// QUIC's close carries it.
    farewell: Option<Departure>,
}

impl Writer for WireWriter {
    /// Some frames arrive in two parts.
    fn write(&mut self, header: &Header, body: &mut Body<'_>, _: Protocol) -> Wrote {
        let mut front = header.to_bytes().to_vec();
        body.take().parts().iter().for_each(|part| front.extend_from_slice(part));
        let cut = self.network.random().usize(1..4 * front.len());
        let back = front.split_off(cut.min(front.len()));
        for bytes in [front, back].into_iter().filter(|bytes| !bytes.is_empty()) {
            self.network.post(
                self.from,
                self.to,
                Packet::Segment(self.wire.clone(), Segment::Bytes(header.priority, bytes)),
            );
        }
        Wrote::All
    }

    fn writes_at_once(&self) -> bool {
        self.wire.lane != Lane::Quic
    }

    /// Any will do, and ranks that differ in it have different numbers of slices under way.
    fn round_trip(&self) -> Option<Duration> {
        Some(Duration::from_micros(1 << self.network.random().u32(4..14)))
    }

    fn say_goodbye(&mut self, how: &Departure) {
        if self.wire.lane == Lane::Quic {
            return self.farewell = Some(how.clone());
        }
        let (header, body) = goodbye(how);
        for priority in Priority::ALL {
            self.write(&Header { priority, ..header }, &mut Body::Borrowed(&body), Protocol::Inline);
        }
    }
}

impl Drop for WireWriter {
    fn drop(&mut self) {
        self.network.hang_up(&self.wire, self.from, self.farewell.take());
    }
}
