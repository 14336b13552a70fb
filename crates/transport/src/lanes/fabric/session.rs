//! The fabric lane to one peer, from one handshake until the lane closes.
//!
//! A session is *open* until it has *failed*, after which it only delivers what had arrived. It is *closed* when its
//! link drops it, or when a call needs its buffer back and the peer does not answer.
//!
//! Its lock is taken last. Whoever holds it may poll the provider and update the lane's own state, but delivers no
//! frame. So a call can wait for its buffer under any other lock.

use std::io;
use std::sync::{Arc, OnceLock, Weak};
use std::task::Waker;
use std::time::{Duration, Instant};

use conga_core::limits::Limits;
use conga_core::wire::{Header, Priority};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::channel::{PacketChannel, Token};
use super::fetching::Fetching;
use super::one_sided::OneSided;
use super::packet::{Contents, LoanDescription, Notice, PACKET_HEADER_BYTES, PacketHeader, parse_loan};
use super::sending::Sending;
use crate::lane::CardAccess;

/// How long a call waits for its buffer before it closes the session, and how often it asks the peer meanwhile.
const RECALL_TIME: Duration = Duration::from_millis(200);
const RECALL_PAUSE: Duration = Duration::from_millis(2);

/// The failure of a session whose link has no more use for it.
pub const DROPPED: &str = "its link has dropped it";

/// A packet of a stream, which the reader has yet to deliver.
pub struct Arrived {
    priority: Priority,
    number: u32,
    pub buffer: usize,
    pub len: usize,
}

/// `channel` is dropped first, which ends the card's use of the memory that the other fields own.
pub struct State {
    pub channel: PacketChannel,
    pub sending: Sending,
    pub fetching: Fetching,
    pub one_sided: OneSided,
    arrived: Vec<Arrived>,
    /// The next packet of each stream.
    expected: [u32; 3],
    completions: Vec<(Token, usize)>,
    limits: Limits,
    /// Counts the peer's packets, and the reads and writes that have completed.
    pub signs_of_life: u64,
    /// The task that sends what was corked.
    pub flusher: Option<Waker>,
}

impl State {
    /// Polls the provider and handles its completions. Delivering frames is left to the reader.
    #[inline]
    pub fn progress(&mut self) -> io::Result<()> {
        self.channel.pair.poll(&mut self.completions)?;
        if self.completions.is_empty() && !self.channel.is_blocked {
            return Ok(());
        }
        let mut completions = std::mem::take(&mut self.completions);
        for (token, len) in completions.drain(..) {
            match token {
                Token::Send(buffer) => self.channel.free_sends.push(buffer),
                Token::Receive(buffer) => self.receive(buffer, len)?,
                Token::Fetch(priority, loan) => self.fetching.completed(&mut self.channel, priority, loan),
                Token::Access(number) => self.one_sided.completed(&mut self.channel, number),
            }
            self.signs_of_life += u64::from(matches!(token, Token::Fetch(..) | Token::Access(_)));
        }
        self.completions = completions;
        self.pump()
    }

    /// Posts whatever can be.
    pub fn pump(&mut self) -> io::Result<()> {
        let channel = &mut self.channel;
        channel.is_blocked = false;
        self.fetching.pump(channel)?;
        self.sending.pump(channel)?;
        self.one_sided.pump(channel)?;
        // While frames are being fetched, the notices wait for a packet to go with.
        channel.is_due |= !channel.notices.is_empty() && self.fetching.is_empty();
        channel.settle()
    }

    fn receive(&mut self, buffer: usize, len: usize) -> io::Result<()> {
        let Some(PacketHeader { number, contents, priority, notices, .. }) = self.channel.open_packet(buffer, len)
        else {
            self.channel.recycle(buffer, false);
            return Ok(());
        };
        self.signs_of_life += 1;
        for (notice, loan) in notices.into_iter().filter_map(Notice::parse) {
            match notice {
                Notice::Recall => self.fetching.refuse(&mut self.channel, loan),
                returned => self.sending.returned(&mut self.channel, loan, returned),
            }
        }
        let malformed = || io::Error::other("a packet makes no sense");
        match Contents::from_repr(contents).zip(Priority::from_repr(priority as u8)).ok_or_else(malformed)? {
            (Contents::Nothing, _) => self.channel.recycle(buffer, false),
            (Contents::Stream, priority) => self.arrived.push(Arrived { priority, number, buffer, len }),
            (Contents::Loan, _) => {
                // SAFETY: its receive has completed, and is not posted again before it is recycled.
                let contents = unsafe { &*self.channel.buffers.at(buffer, PACKET_HEADER_BYTES..len) };
                let LoanDescription { header, segments, bytes } = parse_loan(contents).ok_or_else(malformed)?;
                let header = Header::parse(&header, &self.limits).map_err(io::Error::other)?;
                if bytes == 0 || bytes != header.len as usize {
                    return Err(malformed());
                }
                self.fetching.add(number, header, segments);
                self.channel.recycle(buffer, true);
            }
        }
        Ok(())
    }

    /// The next packet of a stream.
    #[inline]
    pub fn next_packet(&self, priority: Priority) -> Option<&Arrived> {
        self.arrived
            .iter()
            .find(|packet| (packet.priority, packet.number) == (priority, self.expected[priority as usize]))
    }

    /// Removes the `next_packet`. Its buffer must then be recycled.
    #[inline]
    pub fn take_packet(&mut self, priority: Priority) -> Option<Arrived> {
        let place = self.arrived.element_offset(self.next_packet(priority)?)?;
        self.expected[priority as usize] = self.expected[priority as usize].wrapping_add(1);
        Some(self.arrived.swap_remove(place))
    }

    /// Whether the reader has anything to do.
    #[inline]
    pub fn is_ready(&self) -> bool {
        let is_next = |packet: &Arrived| packet.number == self.expected[packet.priority as usize];
        self.arrived.iter().any(is_next) || self.fetching.is_ready()
    }

    /// Whether the provider has anything to do but receive.
    pub fn is_busy(&self) -> bool {
        self.channel.is_busy(self.arrived.len())
    }
}

/// A rank's sessions.
pub type Sessions = Arc<Mutex<Vec<Weak<Session>>>>;

pub struct Session {
    /// The same at both ends.
    pub id: u64,
    /// `None` once it is closed.
    state: Mutex<Option<State>>,
    pub failure: OnceLock<String>,
    /// Notified when the session fails or closes, and when the helper is going to sleep.
    pub news: Notify,
    all: Sessions,
}

impl Session {
    pub fn new(channel: PacketChannel, limits: Limits, all: &Sessions) -> Arc<Self> {
        let (id, sending) = (channel.session, Sending::new(&channel.link));
        let (fetching, one_sided, arrived, expected, completions, signs_of_life, flusher) = Default::default();
        let state = State {
            channel,
            sending,
            fetching,
            one_sided,
            arrived,
            expected,
            completions,
            limits,
            signs_of_life,
            flusher,
        };
        let (failure, news) = Default::default();
        let session = Arc::new(Self { id, state: Mutex::new(Some(state)), failure, news, all: all.clone() });
        let mut all = all.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&session));
        session
    }

    /// `None` once it is closed.
    #[inline]
    pub fn look<R>(&self, look: impl FnOnce(&mut State) -> R) -> Option<R> {
        self.state.lock().as_mut().map(look)
    }

    /// An error fails the session. Whatever was lost by that, the link sends again.
    #[inline]
    pub fn attempt<R>(&self, attempt: impl FnOnce(&mut State) -> io::Result<R>) -> Option<R> {
        self.look(attempt)?.map_err(|error| self.fail(error)).ok()
    }

    #[cold]
    pub fn fail(&self, why: impl ToString) {
        self.failure.get_or_init(|| why.to_string());
        self.news.notify_one();
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Once it returns, the card touches no memory for this peer.
    pub fn give_up(&self, why: &str) {
        self.fail(why);
        let mut state = self.state.lock();
        let flusher = state.take().and_then(|state| state.flusher);
        drop(state);
        if let Some(flusher) = flusher {
            flusher.wake();
        }
    }
}

/// The card's use of a call's buffer.
pub struct BufferUse {
    pub session: Arc<Session>,
    pub kind: Use,
}

#[derive(Clone, Copy)]
pub enum Use {
    /// The peer reads it.
    Lent(u32),
    /// This rank reads the peer's loan into it.
    Fetched(Priority, u32),
}

impl CardAccess for BufferUse {
    fn has_ended(&self) -> bool {
        let is_in_use = self.session.look(|state| match self.kind {
            Use::Lent(loan) => state.sending.is_lent(loan),
            Use::Fetched(priority, loan) => state.fetching.is_reading(priority, loan),
        });
        is_in_use != Some(true)
    }
}

impl Drop for BufferUse {
    /// Only a call that ends early has to wait here.
    fn drop(&mut self) {
        let (session, mut began, mut asked) = (&self.session, None, None::<Instant>);
        while !self.has_ended() {
            if session.has_failed() || began.get_or_insert_with(Instant::now).elapsed() > RECALL_TIME {
                return session.give_up("a call needed its buffer back, and the peer did not answer");
            }
            if let Use::Lent(loan) = self.kind
                && asked.is_none_or(|asked| asked.elapsed() > RECALL_PAUSE)
            {
                asked = Some(Instant::now());
                session.attempt(|state| {
                    state.sending.recall(&mut state.channel, loan);
                    state.pump()
                });
            }
            // The peer may be waiting like this for a third rank, and that one for this.
            let all: Vec<_> = session.all.lock().iter().filter_map(Weak::upgrade).collect();
            for session in &all {
                session.attempt(State::progress);
            }
            std::thread::yield_now();
        }
        if began.is_some() {
            // Wake the worker, since the completions that were taken here no longer make the descriptor readable.
            session.look(|state| state.flusher.iter().for_each(Waker::wake_by_ref));
        }
    }
}
