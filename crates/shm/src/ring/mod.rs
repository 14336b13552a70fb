//! A ring of variable-length records with one producer and one consumer.
//!
//! A record starts on a cache line with a stamp, which holds its position and length. The consumer polls the stamp
//! itself, so a short record crosses between cores as one line.
//!
//! Positions count lines, and only grow. The producer writes a record and then stores its stamp with `Release`, and the
//! consumer loads the stamp with `Acquire`. The consumer publishes its position in the same way, a quarter of the ring
//! at a time, and only then does the producer reuse those lines. A record never wraps: if it does not fit at the end, a
//! `WRAP` stamp sends the consumer to the start.

#[cfg_attr(loom, path = "modelled_lines.rs")]
mod lines;

pub(crate) use lines::Lines;

use crate::atomic::Ordering::{Acquire, Relaxed, Release};

pub(crate) const LINE: usize = 64;
const STAMP: usize = 8;
/// The bytes of a record that share the line that the consumer polls. Write them last.
pub const POLLED_BYTES: usize = LINE - STAMP;
/// How many lines ahead of the tail the producer prefetches. It is beyond what a polling consumer draws into its own
/// cache.
const PREFETCH: u64 = 8;
/// In place of a length: the next record is at the ring's start.
const WRAP: u32 = u32::MAX;

/// The part of a stamp that names the position. It counts from 1, so that zeroed memory matches nothing on the first
/// lap.
#[inline]
fn mark(position: u64) -> u32 {
    (position as u32).wrapping_add(1)
}

#[inline]
fn stamp(position: u64, len: u32) -> u64 {
    u64::from(mark(position)) | u64::from(len) << 32
}

#[inline]
fn lines_for(len: usize) -> u64 {
    (STAMP + len).div_ceil(LINE) as u64
}

/// The longest record. The record, the gap before a wrap and the room that is not yet handed back each take at most a
/// quarter of the ring, so a drained ring always has room.
pub(crate) const fn max_record(lines: usize) -> usize {
    lines / 4 * LINE - STAMP
}

#[derive(Debug)]
pub struct Producer {
    lines: Lines,
    tail: u64,
    known_head: u64,
    /// Lines before this position may begin with an old payload, and not with an old stamp.
    clean_from: u64,
}

impl Producer {
    pub(crate) fn new(lines: Lines) -> Self {
        Self { lines, tail: 0, known_head: 0, clean_from: 0 }
    }

    /// Publishes `len` bytes written by `fill`, unless the ring is full.
    #[inline(always)]
    pub fn push(&mut self, len: usize, fill: impl FnOnce(&mut [u8])) -> bool {
        let count = self.lines.count() as u64;
        assert!(len <= max_record(count as usize));
        let to_end = count - (self.tail & (count - 1));
        let start = if lines_for(len) > to_end { self.tail + to_end } else { self.tail };
        let next = start + lines_for(len);
        // The line after the record must be free too, since its stamp may need clearing.
        if next - self.known_head >= count {
            self.known_head = self.lines.head().load(Acquire);
            if next.wrapping_sub(self.known_head) >= count {
                return false;
            }
        }
        // The last lap's payload could look like the next record's stamp.
        if next < self.clean_from && self.lines.stamp(next).load(Relaxed) as u32 == mark(next) {
            self.lines.stamp(next).store(u64::from(!mark(next)), Relaxed);
        }
        // SAFETY: the record does not wrap, and the consumer has handed its lines back.
        unsafe { self.lines.write(start, len, fill) };
        self.lines.stamp(start).store(stamp(start, len as u32), Release);
        if start != self.tail {
            self.lines.stamp(self.tail).store(stamp(self.tail, WRAP), Release);
        }
        self.tail = next;
        if next > start + 1 {
            self.clean_from = next + count;
        }
        // The next push would otherwise stall while its line leaves the consumer's cache. The nearest lines are
        // asked for again, since the consumer's own prefetcher takes them back.
        if next + PREFETCH - self.known_head < count {
            [1, 2, PREFETCH].into_iter().for_each(|ahead| self.lines.prefetch_to_write(next + ahead));
        }
        true
    }

    /// Prefetches the lines for a later record of `len` bytes, which takes about as long as writing one does. It is the
    /// third from now, since the consumer's own prefetcher would take nearer lines back.
    #[inline]
    pub fn prepare(&self, len: usize) {
        let lines = lines_for(len);
        let end = (self.tail + 3 * lines).min(self.known_head + self.lines.count() as u64);
        (self.tail + 2 * lines + 1..end).for_each(|line| self.lines.prefetch_to_write(line));
    }
}

/// The producer broke the ring's layout.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

#[derive(Debug)]
pub struct Consumer {
    lines: Lines,
    head: u64,
    handed_back: u64,
}

impl Consumer {
    pub(crate) fn new(lines: Lines) -> Self {
        Self { lines, head: 0, handed_back: 0 }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.lines.stamp(self.head).load(Relaxed) as u32 == mark(self.head)
    }

    /// Loads the next `lines` into the cache together. If several records are waiting, that is faster than one miss for
    /// each.
    #[inline]
    pub fn look_ahead(&self, lines: u64) {
        (1..=lines).for_each(|ahead| _ = std::hint::black_box(self.lines.stamp(self.head + ahead).load(Relaxed)));
    }

    /// Starts to fetch the line after the next, which a short record leaves to its successor.
    #[inline]
    pub fn prefetch_successor(&self) {
        self.lines.prefetch_to_read(self.head + 1);
    }

    /// Where the next record is, and its length.
    #[inline(always)]
    fn next(&self) -> Result<Option<(u64, usize)>, Corrupt> {
        let (count, mut at) = (self.lines.count() as u64, self.head);
        loop {
            let stamp = self.lines.stamp(at).load(Acquire);
            if stamp as u32 != mark(at) {
                return Ok(None);
            }
            let (len, to_end) = ((stamp >> 32) as u32, count - (at & (count - 1)));
            if len != WRAP {
                return if lines_for(len as usize) > to_end { Err(Corrupt) } else { Ok(Some((at, len as usize))) };
            }
            at += to_end;
        }
    }

    /// The next record, which stays in the ring.
    #[cfg(not(loom))]
    #[inline(always)]
    pub fn front(&self) -> Option<&[u8]> {
        let (at, len) = self.next().ok()??;
        // SAFETY: as in `pop`, and nothing is handed back while `self` is borrowed.
        Some(unsafe { self.lines.record(at, len) })
    }

    /// Shows the next record, if there is one, to `read`.
    #[inline(always)]
    pub fn pop<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Result<Option<R>, Corrupt> {
        let Some((at, len)) = self.next()? else { return Ok(None) };
        // SAFETY: the record does not wrap, and the stamp's acquire makes it ours until it is handed back.
        let record = unsafe { self.lines.record(at, len) };
        let result = read(&record[..len]);
        self.head = at + lines_for(len);
        Ok(Some(result))
    }

    /// Returns room to the producer once enough has gathered. If so, the producer may need waking.
    #[inline]
    pub fn hand_back(&mut self) -> bool {
        let enough = self.head - self.handed_back >= self.lines.count() as u64 / 4;
        if enough {
            self.handed_back = self.head;
            self.lines.head().store(self.head, Release);
        }
        enough
    }
}
