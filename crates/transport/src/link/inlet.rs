//! A link's receiving side: frames come in from a lane, and go on to the rank in order.

use std::sync::Arc;

use conga_core::limits::Limits;
use conga_core::memory::{MemoryFailure, MemoryKind};
use conga_core::path::Direction;
use conga_core::selection::{Lane, Operation};
use conga_core::wire::{Decoded, Decoder, Header, Kind, Priority, Room, decode};
use conga_core::{Error, Result};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{Link, Place};
use crate::Body;
use crate::lane::{LaneEnd, Report};
use crate::memory::Pooled;

/// What a rank does with frames. It is called by one thread at a time, but that may be any.
pub trait Receiver: Send + Sync {
    /// An error means that the peer broke the protocol.
    fn receive(&self, from: &Arc<Link>, header: &Header, body: &mut Body<'_>) -> Result<(), Box<Error>>;

    /// If this frame's body would only be copied to a call's buffer, passes that part of the buffer to `write`. It must
    /// be exactly as long as the body. This is called again for each part of the body, and may skip `write` once the
    /// call has ended.
    fn place(&self, from: &Link, header: &Header, write: &mut dyn FnMut(Place<'_>));
}

/// The entry point for the frames of one lane of one link. Only the worker's readers and tasks may use it, unless it
/// came from `relayed`.
#[derive(Clone)]
pub struct Inlet {
    pub link: Arc<Link>,
    pub lane: Lane,
    pub limits: Limits,
    receiver: Arc<dyn Receiver>,
    relay: Option<UnboundedSender<Relayed>>,
}

type Relayed = Result<(Header, Body<'static>), LaneEnd>;

/// Where a large body from a network is gathered.
pub enum Landing {
    Block(Pooled),
    Placed { inlet: Inlet, header: Header, is_whole: bool },
}

impl Room for Landing {
    fn open(&mut self, start: usize, write: &mut dyn FnMut(&mut [u8])) {
        match self {
            Self::Block(block) => write(&mut block[start..]),
            Self::Placed { inlet, header, is_whole } => {
                *is_whole = *is_whole && inlet.place_next(header, &mut |place| write(&mut place[start..]));
            }
        }
    }
}

impl Inlet {
    pub(crate) fn new(link: Arc<Link>, lane: Lane, limits: Limits, receiver: Arc<dyn Receiver>) -> Self {
        Self { link, lane, limits, receiver, relay: None }
    }

    /// Fails only if the peer breaks the protocol.
    #[inline(always)]
    pub fn deliver(&self, header: &Header, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        let link = &self.link;
        if header.kind == Kind::Goodbye {
            return self.hear_goodbye(body);
        }
        link.meter.count(false, self.lane, header, link.meter.start());
        if !link.order.admit(header) {
            return link.order.hold(header, body, &link.memory);
        }
        self.receiver.receive(link, header, body)?;
        while let Some(mut early) = link.order.release(header.priority) {
            self.receiver.receive(link, &early.0, &mut early.1)?;
        }
        Ok(())
    }

    #[cold]
    fn hear_goodbye(&self, body: &mut Body<'_>) -> Result<(), Box<Error>> {
        let _ = self.link.farewell.set(decode(&body.take().arrive().map_err(Error::from)?.0)?);
        Ok(())
    }

    /// Decodes and delivers the bytes of a lane that crosses a network, and so carries acknowledgements.
    pub fn feed(&self, decoder: &mut Decoder<Landing>, bytes: &[u8]) -> Result<()> {
        let receive = |header: &Header, body: Decoded<'_, Landing>| {
            if matches!(body, Decoded::Large(_)) {
                self.link.carried(Direction::Received, header.len as usize);
            }
            let body = match body {
                Decoded::Small(bytes) => Body::Borrowed(bytes),
                Decoded::Large(Landing::Block(block)) => Body::Block(block),
                Decoded::Large(Landing::Placed { is_whole, .. }) => Body::Placed { is_whole },
                Decoded::Lost(failure) => Body::Lost(failure.into()),
            };
            let Some(relay) = &self.relay else { return self.arrive(header, body) };
            let _ = relay.send(Ok((*header, body.into_owned())));
            Ok(())
        };
        decoder.feed(bytes, |header| self.landing(header), receive)
    }

    /// An inlet and a report for a connection that another thread reads. Also returns the task that delivers its
    /// frames, which the worker must run. The connection's end is reported after its frames.
    pub(crate) fn relayed(&self, report: Report) -> (Self, Report, impl Future<Output = ()> + use<>) {
        let ((relay, mut relayed), inlet) = (unbounded_channel::<Relayed>(), self.clone());
        let hand_in = async move {
            while let Some(next) = relayed.recv().await {
                let arrived = next.and_then(|(header, body)| inlet.arrive(&header, body).map_err(LaneEnd::Malformed));
                if let Err(ending) = arrived {
                    return report(ending);
                }
            }
        };
        let inlet = Self { relay: Some(relay.clone()), ..self.clone() };
        (inlet, Arc::new(move |ending| drop(relay.send(Err(ending)))), hand_in)
    }

    pub(crate) fn is_relayed(&self) -> bool {
        self.relay.is_some()
    }

    fn landing(&self, header: &Header) -> Result<Landing, MemoryFailure> {
        // The body may overwrite one that this header acknowledges, which then need not be copied first.
        self.link.receipts.hear(header.acknowledges(), header.acknowledged);
        if self.relay.is_none() && self.place_next(header, &mut |_| {}) {
            return Ok(Landing::Placed { inlet: self.clone(), header: *header, is_whole: true });
        }
        self.link.memory.landing(header.len as usize).map(Landing::Block)
    }

    /// Only the next frame in order may be written to a call's buffer. That excludes one that has meanwhile arrived by
    /// another connection.
    fn place_next(&self, header: &Header, write: &mut dyn FnMut(&mut [u8])) -> bool {
        let mut has_place = false;
        if header.sequence == self.link.order.expected(header.priority) {
            self.place(header, &mut |place| {
                has_place = true;
                write(place.bytes);
            });
        }
        has_place
    }

    /// Use it only for the next frame, or for one that [lands apart](Header::lands_apart_from) from all before it.
    pub(crate) fn place(&self, header: &Header, write: &mut dyn FnMut(Place<'_>)) {
        if self.link.lost.get().is_none() {
            self.receiver.place(&self.link, header, write);
        }
    }

    /// Delivers a frame whose body was read by RDMA.
    pub(crate) fn land(&self, header: &Header, body: Body<'_>) -> Result<()> {
        self.link.carried(Direction::Received, header.len as usize);
        self.arrive(header, body)
    }

    #[inline]
    fn arrive(&self, header: &Header, mut body: Body<'_>) -> Result<()> {
        let link = &*self.link;
        match header.kind {
            _ if link.lost.get().is_some() => return Ok(()),
            Kind::Goodbye => return self.hear_goodbye(&mut body).map_err(|error| *error),
            Kind::Padding => return Ok(()),
            Kind::Acknowledge => {
                for (priority, sequence) in Priority::ALL.into_iter().zip([header.target, header.tag, header.token]) {
                    link.receipts.hear(priority, sequence as u32);
                }
                link.queues.lock().forget_acknowledged(link);
                return Ok(());
            }
            _ => link.receipts.hear(header.acknowledges(), header.acknowledged),
        }
        self.deliver(header, &mut body).map_err(|error| *error)?;
        link.note_urgency(header);
        if link.receipts.owe(header) {
            link.queues.lock().acknowledge(link);
        }
        Ok(())
    }
}

impl Link {
    /// `header` with the sequence number of the peer's next frame.
    #[inline(always)]
    pub(crate) fn as_next(&self, header: Header) -> Header {
        Header { sequence: self.order.expected(header.priority), ..header }
    }

    /// Whether the peer would send this frame by `lane`, and no later frame waits for it.
    pub(crate) fn is_next_on(&self, lane: Lane, header: &Header) -> bool {
        let route = self.route(Operation::Message, MemoryKind::Host, header.len as usize);
        route.is_some_and(|route| route.lane == lane) && !self.order.has_early()
    }

    /// Counts a frame that was read in place.
    #[inline(always)]
    pub(crate) fn pass(&self, lane: Lane, header: &Header) {
        self.order.pass(header.priority);
        self.meter.count(false, lane, header, 0);
    }
}
