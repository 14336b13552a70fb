//! Wakes the worker's tasks for their sockets. No runtime watches these, since any thread may poll the tasks.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures::task::AtomicWaker;
use mio::unix::SourceFd;
use mio::{Events, Interest, Registry, Token};
use rustc_hash::FxHashMap;

use crate::BriefLock;

/// The socket that was last used is read without checking that it is ready, which finds an answer sooner than asking
/// the kernel does. The kernel is asked about all sockets once in this many passes.
const GUESSES: usize = 6;
/// Passes that move bulk are far apart, so it is also asked when this long has gone by.
const GUESSING_TIME: Duration = Duration::from_micros(50);

#[derive(Debug, Default)]
struct Readiness {
    /// Only the thread that holds the worker changes these flags, so no event is lost between a read and their update.
    may_read: AtomicBool,
    has_ended: AtomicBool,
    /// A write has blocked. Until then the kernel is not asked to report room, which costs it time with every datagram.
    watches_room: AtomicBool,
    reader: AtomicWaker,
    writers: BriefLock<Vec<Waker>>,
}

impl Readiness {
    fn wake_reader(&self) {
        self.may_read.store(true, Relaxed);
        self.reader.wake();
    }
}

#[derive(Debug)]
pub(crate) struct Sockets {
    registry: Registry,
    by_token: BriefLock<FxHashMap<usize, Arc<Readiness>>>,
    last_token: AtomicUsize,
    /// The token of the socket that was last used. It is 0 before any has been, and `usize::MAX` if none is worth
    /// trying.
    expected: AtomicUsize,
    has_traffic: AtomicBool,
    /// Those that are not read until the next pass.
    paused: BriefLock<Vec<Arc<Readiness>>>,
}

impl Sockets {
    pub fn watch<S: AsFd>(self: &Arc<Self>, socket: S) -> io::Result<Watched<S>> {
        let (token, readiness) = (self.last_token.fetch_add(1, Relaxed) + 1, Arc::<Readiness>::default());
        readiness.may_read.store(true, Relaxed);
        self.by_token.lock().insert(token, readiness.clone());
        let watched = Watched { socket, token, readiness, sockets: self.clone() };
        self.registry.register(&mut SourceFd(&watched.socket.as_fd().as_raw_fd()), Token(token), Interest::READABLE)?;
        Ok(watched)
    }

    /// Whether any socket has been read or written yet.
    #[inline]
    pub(super) fn are_used(&self) -> bool {
        self.expected.load(Relaxed) != 0
    }

    /// Another kind of lane has the traffic, so no socket is worth reading on a guess.
    #[inline]
    pub(super) fn expect_none(&self) {
        if self.are_used() {
            self.expected.store(usize::MAX, Relaxed);
        }
    }

    /// Whether any socket was read since the last call.
    pub(super) fn take_traffic(&self) -> bool {
        let has_traffic = self.has_traffic.load(Relaxed);
        self.has_traffic.store(false, Relaxed);
        has_traffic
    }
}

/// A non-blocking socket that the worker watches.
#[derive(Debug)]
pub(crate) struct Watched<S: AsFd> {
    pub socket: S,
    token: usize,
    readiness: Arc<Readiness>,
    sockets: Arc<Sockets>,
}

impl<S: AsFd> Watched<S> {
    /// Reads the socket if it may be ready. Only one task of the worker may call this. `read` returns how much it read,
    /// and less than `room` means that the socket is now empty.
    pub fn poll_read(
        &self,
        waker: &Waker,
        room: usize,
        read: impl FnOnce(&S) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        let Readiness { may_read, has_ended, reader, .. } = &*self.readiness;
        if may_read.load(Relaxed) {
            match read(&self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => may_read.store(false, Relaxed),
                Ok(len) => {
                    may_read.store(len >= room || has_ended.load(Relaxed), Relaxed);
                    self.sockets.has_traffic.store(true, Relaxed);
                    self.expect();
                    return Poll::Ready(Ok(len));
                }
                failed => return Poll::Ready(failed),
            }
        }
        reader.register(waker);
        Poll::Pending
    }

    /// Leaves what the socket still has for the next pass. Call it only just after a read, so that one follows.
    pub fn pause(&self) {
        if self.readiness.may_read.swap(false, Relaxed) {
            self.sockets.paused.lock().push(self.readiness.clone());
        }
    }

    /// Wakes a task of the worker when the socket is writable again. Call it after a write that would have blocked.
    pub fn await_room(&self, waker: &Waker) {
        let Readiness { writers, watches_room, .. } = &*self.readiness;
        let mut writers = writers.lock();
        if !watches_room.load(Relaxed) {
            let (socket, both) = (self.socket.as_fd().as_raw_fd(), Interest::READABLE | Interest::WRITABLE);
            if self.sockets.registry.reregister(&mut SourceFd(&socket), Token(self.token), both).is_err() {
                return waker.wake_by_ref();
            }
            watches_room.store(true, Relaxed);
        }
        if !writers.iter().any(|known| known.will_wake(waker)) {
            writers.push(waker.clone());
        }
    }

    /// Makes this the socket that is tried first. Call it after a write, since an answer is then likely.
    #[inline]
    pub fn expect(&self) {
        self.sockets.expected.store(self.token, Relaxed);
    }
}

impl<S: AsFd> Drop for Watched<S> {
    fn drop(&mut self) {
        let _ = self.sockets.registry.deregister(&mut SourceFd(&self.socket.as_fd().as_raw_fd()));
        self.sockets.by_token.lock().remove(&self.token);
    }
}

/// Asks the kernel which sockets are ready, and wakes their tasks.
pub(super) struct Selector {
    pub sockets: Arc<Sockets>,
    poll: mio::Poll,
    events: Events,
    guesses: usize,
    /// The last socket that the kernel named was not the expected one, as in a ring. Guessing would only delay asking.
    has_missed: bool,
    asked_at: Instant,
    /// Whether all sockets were looked at since this was last cleared.
    pub has_seen_all: bool,
    /// Caches the token and the readiness of the socket that is tried first.
    expected: (usize, Weak<Readiness>),
}

impl Selector {
    pub fn new() -> io::Result<Self> {
        let (poll, (by_token, last_token, expected, has_traffic, paused)) = (mio::Poll::new()?, Default::default());
        let sockets =
            Sockets { registry: poll.registry().try_clone()?, by_token, last_token, expected, has_traffic, paused };
        Ok(Self {
            sockets: sockets.into(),
            poll,
            events: Events::with_capacity(64),
            guesses: 0,
            has_missed: false,
            asked_at: Instant::now(),
            has_seen_all: false,
            expected: (0, Weak::new()),
        })
    }

    /// The epoll or kqueue descriptor, which is readable when any socket has an event.
    pub fn descriptor(&self) -> RawFd {
        self.poll.as_raw_fd()
    }

    /// Tries the last socket, or asks the kernel about all. A rank that has used no socket yet asks only in the helper's
    /// thorough passes.
    #[inline]
    pub fn look(&mut self, is_thorough: bool) {
        if is_thorough || self.sockets.are_used() {
            self.guess_or_ask(is_thorough);
        }
    }

    #[inline(never)]
    fn guess_or_ask(&mut self, is_thorough: bool) {
        for paused in self.sockets.paused.lock().drain(..) {
            paused.wake_reader();
        }
        if !is_thorough && self.expects_the_only_socket() {
            self.has_seen_all = true;
            return self.guess();
        }
        self.guesses += 1;
        let now = Instant::now();
        if is_thorough || self.has_missed || self.guesses >= GUESSES || now - self.asked_at >= GUESSING_TIME {
            (self.guesses, self.asked_at, self.has_seen_all) = (0, now, true);
            self.ask();
        } else {
            self.guess();
        }
    }

    /// If so, a read tells all that the kernel could.
    fn expects_the_only_socket(&self) -> bool {
        let (by_token, token) = (self.sockets.by_token.lock(), self.sockets.expected.load(Relaxed));
        by_token.len() == 1 && by_token.get(&token).is_some_and(|only| !only.watches_room.load(Relaxed))
    }

    fn guess(&mut self) {
        let token = self.sockets.expected.load(Relaxed);
        if self.expected.0 != token {
            self.expected = (token, self.sockets.by_token.lock().get(&token).map(Arc::downgrade).unwrap_or_default());
        }
        if let Some(expected) = self.expected.1.upgrade() {
            expected.wake_reader();
        }
    }

    fn ask(&mut self) {
        // With no time to wait, it cannot be interrupted.
        while self.poll.poll(&mut self.events, Some(Duration::ZERO)).is_ok() {
            for event in &self.events {
                let Some(readiness) = self.sockets.by_token.lock().get(&event.token().0).cloned() else { continue };
                let has_ended = event.is_read_closed() || event.is_error();
                if has_ended || event.is_readable() {
                    self.has_missed = event.token().0 != self.sockets.expected.load(Relaxed);
                    readiness.has_ended.store(has_ended, Relaxed);
                    readiness.wake_reader();
                }
                if has_ended || event.is_writable() {
                    readiness.writers.lock().drain(..).for_each(Waker::wake);
                }
            }
            if self.events.iter().count() < self.events.capacity() {
                return;
            }
        }
    }
}
