//! Tickets, by which a neighbour can tell whether what it has read was still lent.
//!
//! A ticket names a word in the lender's arena, and *stands*, or is valid, while that word holds it. Revoking changes
//! the word, and confirming does not, so in the usual case the word stays in the reader's cache. As with a sequence
//! lock, the lender revokes before it reuses the memory, and the reader checks after it has read.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::mapping::copy_racing;
use crate::{Arena, PeerArena};

/// The low bits of a ticket count its word's revocations, from 1. The rest are the word's index in the arena.
const GENERATION_BITS: u32 = 23;
const LAST_GENERATION: u64 = (1 << GENERATION_BITS) - 1;

pub(crate) fn first_ticket(offset: u64) -> u64 {
    (offset / 8) << GENERATION_BITS | 1
}

pub(crate) fn offset_of(ticket: u64) -> u64 {
    (ticket >> GENERATION_BITS) * 8
}

fn holds(word: &AtomicU64, ticket: u64) -> bool {
    fence(SeqCst);
    word.load(Relaxed) == ticket
}

/// The lender's side. Dropping it revokes it.
#[derive(Debug)]
pub struct Loan {
    arena: Arc<Arena>,
    ticket: u64,
    is_confirmed: bool,
}

impl Loan {
    pub fn new(arena: &Arc<Arena>) -> io::Result<Self> {
        Ok(Self { ticket: arena.take_ticket()?, arena: arena.clone(), is_confirmed: false })
    }

    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// Ends the loan without revoking it, once every reader has said that it has finished.
    pub fn confirm(mut self) {
        self.is_confirmed = true;
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.is_confirmed {
            // A word whose count has run out is never used again.
            self.ticket = if self.ticket & LAST_GENERATION == LAST_GENERATION {
                self.arena.word(offset_of(self.ticket)).store(0, SeqCst);
                0
            } else {
                self.arena.word(offset_of(self.ticket)).fetch_add(1, SeqCst) + 1
            };
            fence(SeqCst);
        }
        if self.ticket != 0 {
            self.arena.return_ticket(self.ticket);
        }
    }
}

impl Arena {
    /// Whether a loan that this rank has made to itself stands.
    pub fn honours(&self, ticket: u64) -> bool {
        // Any other word may be part of a block that is being written.
        self.is_ticket_word(offset_of(ticket)) && holds(self.word(offset_of(ticket)), ticket)
    }
}

/// The reader's side, and the only way to lent bytes. They mean nothing unless it still [stands](Self::stands) after
/// they were read.
#[derive(Debug)]
pub struct Lease {
    arena: Arc<PeerArena>,
    ticket: u64,
}

impl Lease {
    /// `None` if the loan is revoked already.
    pub fn new(arena: Arc<PeerArena>, ticket: u64) -> io::Result<Option<Self>> {
        Ok(holds(arena.word(offset_of(ticket))?, ticket).then_some(Self { arena, ticket }))
    }

    pub fn stands(&self) -> bool {
        self.arena.word(offset_of(self.ticket)).is_ok_and(|word| holds(word, self.ticket))
    }

    /// Copies lent bytes, which the lender may be changing if it has revoked the loan.
    #[inline]
    pub fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        let data = self.arena.span(offset, into.len())?;
        // SAFETY: the bytes are mapped, and this mapping lends no slice for writing, so `into` lies apart.
        unsafe { copy_racing(into.as_mut_ptr(), data.as_ptr(), into.len()) };
        Ok(())
    }

    /// The lent bytes in place, with no copy.
    ///
    /// # Safety
    /// The lender must have lent this range under this ticket. Since a revocation lets it change the bytes, they must
    /// be used only as plain numbers, and what is computed from them thrown away unless the lease then stands.
    #[inline]
    pub unsafe fn bytes(&self, offset: u64, len: usize) -> io::Result<&[u8]> {
        let data = self.arena.span(offset, len)?;
        // SAFETY: the bytes are mapped while `self` lives, and the caller promises the rest.
        Ok(unsafe { std::slice::from_raw_parts(data.as_ptr(), len) })
    }

    /// # Safety
    /// The lender must have lent this range for writing under this ticket, and must not have been told yet that this
    /// side has finished with it.
    pub unsafe fn write_back(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let data = self.arena.span(offset, bytes.len())?;
        // SAFETY: the bytes are mapped, and even after a revocation the lender keeps off them until this side has
        // confirmed, or dropped its view of the arena.
        unsafe { data.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::peer_arena::tests::pair;

    #[test]
    fn a_revoked_ticket_never_stands_again_and_others_are_untouched() {
        let (arena, view) = pair();
        let mut loans: Vec<_> = (0..1500).map(|_| Loan::new(&arena).unwrap()).collect();
        let leases: Vec<_> =
            loans.iter().map(|loan| Lease::new(view.clone(), loan.ticket()).unwrap().unwrap()).collect();
        loans.truncate(700);
        loans.extend((0..1000).map(|_| Loan::new(&arena).unwrap()));
        assert!(leases.iter().enumerate().all(|(place, lease)| lease.stands() == (place < 700)));
        assert!(loans.iter().all(|loan| arena.honours(loan.ticket())));
        assert!(Lease::new(view.clone(), leases[700].ticket).unwrap().is_none());
        assert!(Lease::new(view, u64::MAX).is_err());
    }

    #[test]
    fn a_block_cannot_pass_for_a_ticket() {
        let (arena, _) = pair();
        let mut block = arena.allocate(8).unwrap();
        let forged = first_ticket(arena.locate(&block).unwrap());
        block.copy_from_slice(&forged.to_ne_bytes());
        assert!(!arena.honours(forged) && !arena.honours(u64::MAX));
    }

    #[test]
    fn a_word_whose_count_runs_out_is_retired() {
        let (arena, _) = pair();
        let mut loan = Loan::new(&arena).unwrap();
        loan.ticket |= LAST_GENERATION;
        let last = loan.ticket();
        arena.word(offset_of(last)).store(last, Relaxed);
        drop(loan);
        assert!(!arena.honours(last));
        assert_ne!(offset_of(Loan::new(&arena).unwrap().ticket()), offset_of(last));
    }

    #[test]
    fn a_reader_that_races_with_reuse_never_accepts_wrong_bytes() {
        let (arena, view) = pair();
        let mut block = arena.allocate(20_001).unwrap();
        let (at, (offers, offered)) = (arena.locate(&block).unwrap(), std::sync::mpsc::sync_channel(0));
        let reader = std::thread::spawn(move || {
            for (ticket, byte) in offered {
                let Some(lease) = Lease::new(view.clone(), ticket).unwrap() else { continue };
                let mut copy = vec![0; 20_001];
                lease.read(at, &mut copy).unwrap();
                assert!(!lease.stands() || copy.iter().all(|found| *found == byte));
            }
        });
        for byte in (0..=u8::MAX).cycle().take(2000) {
            block.fill(byte);
            let loan = Loan::new(&arena).unwrap();
            offers.send((loan.ticket(), byte)).unwrap();
        }
        drop(offers);
        reader.join().unwrap();
    }
}
