//! A link's receiving side: frames come in from a lane, and go on to the rank in order.

use std::sync::Arc;

use conga_core::Result;
use conga_core::limits::Limits;
use conga_core::selection::Lane;
use conga_core::wire::{Decoded, Decoder, Header, Kind, Priority, decode};

use super::Link;
use crate::Body;
use crate::memory::Pooled;

/// What a rank does with frames. It is called by one thread at a time, but that may be any.
pub trait Receiver: Send + Sync {
    /// An error means that the peer broke the protocol.
    fn receive(&self, from: &Arc<Link>, header: &Header, body: Body<'_>) -> Result<()>;
}

/// Where one lane of one link hands in its frames. Only the worker's readers and tasks may.
#[derive(Clone)]
pub struct Inlet {
    pub link: Arc<Link>,
    pub lane: Lane,
    pub limits: Limits,
    pub(crate) receiver: Arc<dyn Receiver>,
}

impl Inlet {
    /// Fails only if the peer breaks the protocol.
    #[inline(always)]
    pub fn deliver(&self, header: &Header, body: Body<'_>) -> Result<()> {
        let link = &self.link;
        if header.kind == Kind::Goodbye {
            let _ = link.farewell.set(decode(&body.arrive()?.0)?);
            return Ok(());
        }
        link.meter.count(false, self.lane, header, link.meter.start());
        if !link.order.admit(header) {
            return link.order.hold(header, body, &link.memory);
        }
        self.receiver.receive(link, header, body)?;
        while let Some((header, body, _charge)) = link.order.release(header.priority).map(|early| *early) {
            self.receiver.receive(link, &header, body)?;
        }
        Ok(())
    }

    /// For a lane that crosses a network, and so carries acknowledgements.
    pub fn feed(&self, decoder: &mut Decoder<Pooled>, bytes: &[u8]) -> Result<()> {
        let link = &*self.link;
        if link.lost.get().is_some() {
            return Ok(());
        }
        let receive = |header: &Header, body: Decoded<'_, Pooled>| {
            let body = match body {
                Decoded::Small(bytes) => Body::Borrowed(bytes),
                Decoded::Large(block) => Body::Block(block),
                Decoded::Lost(failure) => Body::Lost(failure.into()),
            };
            match header.kind {
                Kind::Goodbye => return self.deliver(header, body),
                Kind::Acknowledge => {
                    for (priority, sequence) in Priority::ALL.into_iter().zip([header.target, header.tag, header.token])
                    {
                        link.receipts.hear(priority, sequence as u32);
                    }
                    link.queues.lock().forget_acknowledged(link);
                    return Ok(());
                }
                _ => link.receipts.hear(header.priority, header.acknowledged),
            }
            self.deliver(header, body)?;
            if link.receipts.owe(header) {
                link.queues.lock().acknowledge(link);
            }
            Ok(())
        };
        decoder.feed(bytes, |len| link.memory.landing(len), receive)
    }
}

impl Link {
    /// The header that the peer's next frame has if it is this one.
    #[inline(always)]
    pub(crate) fn as_next(&self, header: Header) -> Header {
        Header { sequence: self.order.expected(header.priority), ..header }
    }

    /// Counts a frame that was used where it lay.
    #[inline(always)]
    pub(crate) fn pass(&self, lane: Lane, header: &Header) {
        self.order.pass(header.priority);
        self.meter.count(false, lane, header, 0);
    }
}
