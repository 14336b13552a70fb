//! Hands a session's frames to the rank.

use std::sync::Arc;

use conga_core::Result;
use conga_core::wire::{Decoder, Header, Priority};

use super::channel::Buffers;
use super::fetching::WaitingFetch;
use super::packet::{CREDIT, PACKET_HEADER_BYTES};
use super::session::{Arrived, BufferUse, Session, State, Use};
use crate::lane::Reader;
use crate::signal::Signal;
use crate::{Body, Inlet, Landing};

pub struct FabricReader {
    pub session: Arc<Session>,
    pub buffers: Arc<Buffers>,
    pub inlet: Inlet,
    /// By priority.
    pub decoders: [Decoder<Landing>; 3],
    pub signal: Arc<Signal>,
}

enum Next {
    Packet(Arrived),
    Fetched(Header, Body<'static>),
    Room(WaitingFetch),
}

impl State {
    /// The reader's next job. An RDMA read is started before a fetched frame is delivered, which could take long.
    #[inline]
    fn next(&mut self) -> Option<(Priority, Next)> {
        Priority::ALL.into_iter().find_map(|priority| {
            let next = self.take_packet(priority).map(Next::Packet);
            let next = next.or_else(|| self.fetching.wanted(&mut self.channel, priority).map(Next::Room));
            let fetched = || self.fetching.take_done(priority).map(|(header, body)| Next::Fetched(header, body));
            Some((priority, next.or_else(fetched)?))
        })
    }
}

impl FabricReader {
    /// Starts to read a loan: into the buffer of the call that waits for it, or else into a block.
    fn fetch(&self, wanted: &WaitingFetch) {
        let (session, header) = (&self.session, &wanted.header);
        let begin = |into: *mut [u8], body| {
            if into.len() != header.len as usize {
                return false;
            }
            // SAFETY: the length is right. A place is held until the access has ended, and a body owns its block.
            session.look(|state| unsafe { state.fetching.begin(&mut state.channel, wanted, into, body) }) == Some(true)
        };
        let mut has_begun = false;
        if wanted.may_be_placed {
            self.inlet.place(header, &mut |place| {
                has_begun = begin(place.bytes, Body::Placed { is_whole: true });
                if has_begun {
                    let kind = Use::Fetched(header.priority, wanted.loan);
                    place.hold(Box::new(BufferUse { session: session.clone(), kind }));
                }
            });
        }
        if !has_begun && let Ok(mut block) = self.inlet.link.memory.landing(header.len as usize) {
            has_begun = begin(&raw mut block[..], Body::Block(block));
        }
        session.attempt(|state| {
            if !has_begun {
                state.fetching.refuse(&mut state.channel, wanted.loan);
            }
            state.fetching.pump(&mut state.channel)
        });
    }
}

impl Reader for FabricReader {
    fn is_ready(&self) -> bool {
        let is_ready = self.session.look(|state| {
            if !state.is_ready()
                && let Err(error) = state.progress()
            {
                self.session.fail(error);
            }
            state.is_ready()
        });
        is_ready == Some(true)
    }

    fn read(&mut self, _: Option<Priority>, _: bool) -> Result<usize> {
        for _ in 0..CREDIT {
            match self.session.look(State::next).flatten() {
                None => break,
                Some((priority, Next::Packet(Arrived { buffer, len, .. }))) => {
                    // SAFETY: its receive has completed, and is not posted again before it is recycled.
                    let contents = unsafe { &*self.buffers.at(buffer, PACKET_HEADER_BYTES..len) };
                    self.inlet.feed(&mut self.decoders[priority as usize], contents)?;
                    self.session.look(|state| state.channel.recycle(buffer, true));
                }
                Some((_, Next::Fetched(header, body))) => self.inlet.land(&header, body)?,
                Some((_, Next::Room(wanted))) => self.fetch(&wanted),
            }
        }
        self.session.attempt(State::pump);
        // No cache line is contended, so there is no reason to let frames gather.
        Ok(usize::MAX)
    }

    fn peek(&self, priority: Priority) -> Option<&[u8]> {
        let packet = self.session.attempt(|state| {
            // The peer may be waiting for what was batched.
            if std::mem::take(&mut state.sending.is_corked) {
                state.sending.pump(&mut state.channel)?;
            }
            if state.next_packet(priority).is_none() {
                state.progress()?;
            }
            Ok(state
                .next_packet(priority)
                .map(|packet| self.buffers.at(packet.buffer, PACKET_HEADER_BYTES..packet.len)))
        })??;
        // SAFETY: its receive has completed, and is not posted again before this reader has recycled it.
        Some(if self.decoders[priority as usize].is_between_frames() { unsafe { &*packet } } else { &[] })
    }

    fn skip(&mut self, priority: Priority) {
        self.session.attempt(|state| {
            if let Some(packet) = state.take_packet(priority) {
                state.channel.recycle(packet.buffer, true);
            }
            state.channel.settle()
        });
    }

    fn arm(&self) {
        if self.session.look(|state| !state.channel.pair.may_sleep()) == Some(true) && !self.session.has_failed() {
            self.signal.post();
        } else {
            self.session.news.notify_one();
        }
    }
}
