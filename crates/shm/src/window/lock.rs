//! A fair reader-writer lock that survives its users' deaths.
//!
//! A counter of readers could not be repaired after a death, since nobody would know whether the dead rank had changed
//! it. So each request has a slot of its own, with its rank and a ticket, and gets the lock once no request with an
//! earlier ticket conflicts with it. Clearing a dead rank's slots then repairs the lock, whatever that rank was doing.
//!
//! A slot is free (zero), then `TAKEN`, then `TICKETED`, and then `HELD` until it is released. A waiter sets `ASLEEP`
//! to ask for a wake-up. `STUCK` marks the slot of a rank that does not answer but may resume: it cannot be cleared, so
//! the requests behind it fail.

use crate::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicU64, fence};

const NEXT_TICKET: usize = 0;
/// How many slots have ever been used.
const USED: usize = 1;
/// 1 plus the rank that died holding the lock.
const ABANDONED: usize = 2;
pub const FIXED_WORDS: usize = 3;

const TAKEN: u64 = 1;
const EXCLUSIVE: u64 = 2;
const RELAYED: u64 = 4;
const TICKETED: u64 = 8;
const ASLEEP: u64 = 16;
const HELD: u64 = 32;
const STUCK: u64 = 64;
const RANK_SHIFT: u32 = 8;
/// Tickets fill the rest of a word, and wrap.
const TICKET_SHIFT: u32 = 24;

/// What a slot holds.
#[derive(Clone, Copy, Debug)]
pub struct Request(u64);

impl Request {
    /// `relayed` if the part's owner waits on behalf of `rank`.
    pub fn new(rank: u16, exclusive: bool, relayed: bool) -> Self {
        Self(
            TAKEN | (u64::from(exclusive) * EXCLUSIVE) | (u64::from(relayed) * RELAYED) | u64::from(rank) << RANK_SHIFT,
        )
    }

    pub fn rank(self) -> u16 {
        (self.0 >> RANK_SHIFT) as u16
    }

    pub fn is_exclusive(self) -> bool {
        self.has(EXCLUSIVE)
    }

    pub fn is_relayed(self) -> bool {
        self.has(RELAYED)
    }

    pub fn is_held(self) -> bool {
        self.has(HELD)
    }

    fn has(self, flags: u64) -> bool {
        self.0 & flags == flags
    }

    /// The difference of the two tickets, which is negative if this request is the earlier.
    fn distance(self, other: Self) -> i64 {
        ((self.0 >> TICKET_SHIFT).wrapping_sub(other.0 >> TICKET_SHIFT) << TICKET_SHIFT) as i64
    }

    /// Whether `other` must wait for this request. One that shows no ticket yet may already have drawn an earlier one.
    fn blocks(self, other: Self) -> bool {
        (self.is_exclusive() || other.is_exclusive()) && (!self.has(TICKETED) || self.distance(other) < 0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockStatus {
    /// The request has the lock. This names a rank that died holding it, until `clear_abandoned` is called.
    Held(Option<u16>),
    Waiting,
    /// This rank is ahead, and neither answers nor is known to be dead.
    Stuck(u16),
}

/// After any call that changes it, the caller wakes its [`sleepers`](Self::sleepers).
#[derive(Clone, Debug)]
pub struct Lock<W>(pub W);

impl<W: AsRef<[AtomicU64]>> Lock<W> {
    fn word(&self, index: usize) -> &AtomicU64 {
        &self.0.as_ref()[index]
    }

    fn slots(&self) -> &[AtomicU64] {
        &self.0.as_ref()[FIXED_WORDS..]
    }

    pub fn capacity(&self) -> usize {
        self.slots().len()
    }

    fn requests(&self) -> impl Iterator<Item = (usize, Request)> {
        let used = self.slots().iter().take(self.word(USED).load(Acquire) as usize);
        used.map(|slot| Request(slot.load(Acquire))).enumerate().filter(|(_, request)| request.has(TAKEN))
    }

    /// Holders and waiters, in their order.
    pub fn queue(&self) -> Vec<Request> {
        let mut queue: Vec<_> = self.requests().map(|(_, request)| request).filter(|each| each.has(TICKETED)).collect();
        let next = Request(self.word(NEXT_TICKET).load(Relaxed) << TICKET_SHIFT);
        queue.sort_by_key(|request| request.distance(next));
        queue
    }

    /// The request's slot, or `None` if all are taken.
    pub fn enqueue(&self, request: Request) -> Option<usize> {
        let claim =
            |slot: &AtomicU64| slot.load(Relaxed) == 0 && slot.compare_exchange(0, request.0, AcqRel, Relaxed).is_ok();
        let slot = self.slots().iter().position(claim)?;
        self.word(USED).fetch_max(slot as u64 + 1, AcqRel);
        // Whoever draws a later ticket sees the slot.
        let ticket = self.word(NEXT_TICKET).fetch_add(1, AcqRel);
        self.slots()[slot].fetch_or(ticket << TICKET_SHIFT | TICKETED, AcqRel);
        Some(slot)
    }

    pub fn poll(&self, slot: usize) -> LockStatus {
        let (ours, mut status) = (Request(self.slots()[slot].load(Relaxed)), None);
        for (_, ahead) in self.requests().filter(|(other, request)| *other != slot && request.blocks(ours)) {
            if ahead.has(STUCK) {
                return LockStatus::Stuck(ahead.rank());
            }
            status = Some(LockStatus::Waiting);
        }
        status.unwrap_or_else(|| {
            self.slots()[slot].fetch_or(HELD, Relaxed);
            LockStatus::Held(self.word(ABANDONED).load(Relaxed).checked_sub(1).map(|rank| rank as u16))
        })
    }

    /// Forgets that a rank died holding the lock. An exclusive holder calls it once its user has been told.
    pub fn clear_abandoned(&self) {
        self.word(ABANDONED).store(0, Relaxed);
    }

    /// Searches all slots, since a rank may have stopped after taking one and before raising `USED`.
    fn slots_of(&self, rank: u16) -> impl Iterator<Item = (usize, Request)> {
        let requests = self.slots().iter().map(|slot| Request(slot.load(Acquire))).enumerate();
        requests.filter(move |(_, request)| request.has(TAKEN) && request.rank() == rank)
    }

    /// Asks for a wake-up. The waiter must poll again before it sleeps.
    pub fn mark_asleep(&self, slot: usize) {
        self.slots()[slot].fetch_or(ASLEEP, AcqRel);
        fence(SeqCst);
    }

    pub fn is_marked_asleep(&self, slot: usize) -> bool {
        Request(self.slots()[slot].load(Relaxed)).has(ASLEEP)
    }

    pub fn release(&self, slot: usize) {
        self.slots()[slot].swap(0, Release);
    }

    /// Clears the slots of a rank that can never touch the window again.
    pub fn reap(&self, rank: u16) {
        for (slot, _) in self.slots_of(rank) {
            self.abandon(slot);
            self.release(slot);
        }
    }

    /// Call it before a release. If the slot holds the lock, the next holders are told that its work may be half done.
    pub fn abandon(&self, slot: usize) {
        let request = Request(self.slots()[slot].load(Acquire));
        if request.is_held() {
            self.word(ABANDONED).store(u64::from(request.rank()) + 1, Relaxed);
        }
    }

    /// Fails the requests that wait behind a rank which does not answer, but may yet resume.
    pub fn mark_stuck(&self, rank: u16) {
        for (slot, _) in self.slots_of(rank) {
            let theirs = |word| Request(word).has(TAKEN) && Request(word).rank() == rank;
            let _ = self.slots()[slot].fetch_update(AcqRel, Relaxed, |word| theirs(word).then_some(word | STUCK));
        }
    }

    /// The sleeping waiters that can now take the lock, or may have to fail.
    pub fn sleepers(&self) -> impl Iterator<Item = (usize, Request)> {
        fence(SeqCst);
        let (mut first, mut first_exclusive, mut stuck) = (None::<Request>, None::<Request>, false);
        for (_, request) in self.requests() {
            stuck |= request.has(STUCK);
            let earliest = |so_far: Option<Request>| so_far.filter(|it| it.distance(request) < 0).or(Some(request));
            if request.has(TICKETED) {
                first = earliest(first);
                first_exclusive = if request.is_exclusive() { earliest(first_exclusive) } else { first_exclusive };
            }
        }
        self.requests().filter(move |(_, request)| {
            let blocked = [first, first_exclusive].into_iter().flatten().any(|ahead| ahead.blocks(*request));
            request.has(ASLEEP) && !request.is_held() && (stuck || !blocked)
        })
    }
}
