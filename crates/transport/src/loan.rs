//! Loans: the only way that one rank touches another's buffer, on the heap, in shared memory or on a GPU.
//!
//! A loan is *lent*, then *read*, and ends *confirmed* or *revoked*.
//!
//! - The lender may revoke at any time, and always does before it reuses memory that was not confirmed. A [`Lending`]
//!   revokes when it is dropped, so it is declared before the memory that it covers.
//! - The reader may be stopped at any instruction, so it checks its [`Borrowing`] after it has read, and before it
//!   uses or passes on the result.
//! - A lender that revokes also says why: it withdraws the send, revokes the group or ends the link. So a reader that
//!   finds a loan revoked only stops, and that news fails its call with the true cause.
//! - No check can stop a write that is about to happen. Memory that was lent for writing is therefore kept until the
//!   writer has confirmed or has *released* this rank's memory, which it does by dying or by dropping its last view of
//!   the arena. Blocks that it was given are taken back only then, too. Borrowed memory is never lent for writing.
//!
//! The lock here is taken last.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use conga_core::memory::{MemoryFailure, MemoryKind};
use conga_core::{Departure, Error, NodeId, Result};
use conga_shm::{Arena, Lease, Loan, PeerArena, PeerHeap};
use parking_lot::Mutex;
use rustix::io::Errno;

/// The one loan that covers all the memory of a call or a send. It is made when something is first lent.
#[derive(Default)]
pub struct Lending(Option<Loan>);

impl Lending {
    /// The number by which a reader checks the loan. The first call makes the loan.
    pub fn ticket(&mut self, arena: &Arc<Arena>) -> Result<u64, MemoryFailure> {
        if let Some(loan) = &self.0 {
            return Ok(loan.ticket());
        }
        let loan = Loan::new(arena).map_err(|_| MemoryFailure::physical(MemoryKind::Shared, size_of::<u64>(), None))?;
        Ok(self.0.insert(loan).ticket())
    }

    /// Ends the loan, once every reader has said that it has finished.
    #[inline]
    pub fn confirm(&mut self) {
        if let Some(loan) = self.0.take() {
            loan.confirm();
        }
    }

    #[inline]
    pub fn revoke(&mut self) {
        self.0 = None;
    }
}

/// Why a loan gave no data.
pub enum Unread {
    Revoked,
    Failed(Error),
}

impl From<Error> for Unread {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The reader's side of a loan.
pub enum Borrowing {
    FromNeighbour {
        lender: NodeId,
        lease: Lease,
        heap: Option<PeerHeap>,
    },
    /// A rank lends only GPU memory to itself.
    FromItself {
        arena: Arc<Arena>,
        ticket: u64,
    },
}

impl Borrowing {
    /// Whether the loan has not been revoked.
    pub fn stands(&self) -> bool {
        match self {
            Self::FromNeighbour { lease, .. } => lease.stands(),
            Self::FromItself { arena, ticket } => arena.honours(*ticket),
        }
    }

    pub fn read_shared(&self, at: u64, into: &mut [u8]) -> Result<()> {
        let Self::FromNeighbour { lease, .. } = self else { return Err(not_a_neighbour()) };
        lease.read(at, into).map_err(mapping_failure)
    }

    /// # Safety
    /// As for [`Lease::bytes`].
    pub unsafe fn shared(&self, at: u64, len: usize) -> Result<&[u8]> {
        let Self::FromNeighbour { lease, .. } = self else { return Err(not_a_neighbour()) };
        // SAFETY: the caller's promise.
        unsafe { lease.bytes(at, len) }.map_err(mapping_failure)
    }

    /// # Safety
    /// As for [`Lease::write_back`].
    pub unsafe fn write_back(&mut self, at: u64, bytes: &[u8]) -> Result<()> {
        #[cfg(feature = "simulation")]
        if let Self::FromNeighbour { lender, .. } = self {
            crate::simulation::before_touching(*lender, crate::simulation::Touch::Write);
        }
        let Self::FromNeighbour { lease, .. } = self else { return Err(not_a_neighbour()) };
        // SAFETY: the caller's promise.
        unsafe { lease.write_back(at, bytes) }.map_err(mapping_failure)
    }

    pub fn read_heap(&self, at: u64, into: &mut [u8]) -> Result<()> {
        let Self::FromNeighbour { lender, heap: Some(heap), .. } = self else {
            return Err(Error::malformed("a neighbour lent a heap that cannot be read"));
        };
        heap.read(at, into).map_err(|error| heap_failure(*lender, error))
    }
}

fn not_a_neighbour() -> Error {
    Error::malformed("a rank lent its shared memory to itself")
}

#[cold]
fn mapping_failure(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(_) => Error::system("map a neighbour's shared memory (see `ulimit -v`)", error),
        None => Error::malformed(error),
    }
}

fn heap_failure(lender: NodeId, error: io::Error) -> Error {
    match Errno::from_io_error(&error) {
        Some(Errno::SRCH) => Error::RankLost { rank: lender.index(), how: Departure::Died },
        _ => Error::system(&format!("read the memory of rank {} (try CONGA_COSTS=single-copy=off)", lender.0), error),
    }
}

/// Checks the loans after a read. A revocation takes precedence over the read's own error, which it may have caused.
pub fn check<'a, T>(loans: impl IntoIterator<Item = &'a Borrowing>, read: Result<T>) -> Result<T, Unread> {
    if loans.into_iter().all(Borrowing::stands) { Ok(read?) } else { Err(Unread::Revoked) }
}

/// The memory of a peer on this host. It is not released while a copy of this lives.
#[derive(Clone, Debug)]
pub struct Neighbour {
    pub(crate) arena: Arc<PeerArena>,
    pub(crate) heap: Option<PeerHeap>,
    pub window_file: Arc<OwnedFd>,
}

/// What a rank and one peer can touch of each other's memory.
#[derive(Default)]
pub(crate) struct Access(Mutex<AccessState>);

#[derive(Default)]
struct AccessState {
    /// The peer's memory, from the opening of the link to its end.
    theirs: Option<Neighbour>,
    /// Buffers that the peer may still write to. It is `Some` from the opening of the link until the peer has released
    /// this rank's memory.
    ours: Option<Vec<Box<dyn Send>>>,
}

impl Access {
    pub fn open(&self, neighbour: Neighbour) {
        let mut state = self.0.lock();
        state.theirs = Some(neighbour);
        state.ours.get_or_insert_default();
    }

    /// The peer's memory is released once the last block and loan of it are dropped.
    pub fn close(&self) {
        let theirs = self.0.lock().theirs.take();
        drop(theirs);
    }

    pub fn neighbour(&self) -> Option<Neighbour> {
        self.0.lock().theirs.clone()
    }

    pub fn borrow(&self, lender: NodeId, ticket: u64) -> Result<Borrowing, Unread> {
        let theirs = self.0.lock().theirs.as_ref().map(|theirs| (theirs.arena.clone(), theirs.heap));
        let (arena, heap) = theirs.ok_or(Unread::Revoked)?;
        let lease = Lease::new(arena, ticket).map_err(mapping_failure)?.ok_or(Unread::Revoked)?;
        #[cfg(feature = "simulation")]
        crate::simulation::before_touching(lender, crate::simulation::Touch::Read);
        Ok(Borrowing::FromNeighbour { lender, lease, heap })
    }

    pub fn is_mapped(&self) -> bool {
        self.0.lock().ours.is_some()
    }

    pub fn keep_until_released(&self, memory: impl Send + 'static) {
        if let Some(kept) = &mut self.0.lock().ours {
            kept.push(Box::new(memory));
        }
    }

    /// # Safety
    /// The peer must never touch this rank's memory again.
    pub unsafe fn released(&self) {
        let kept = self.0.lock().ours.take();
        drop(kept);
    }
}

impl Drop for Access {
    /// Leaks the buffers that the peer has not released. The arena can outlive its rank, and the peer may still wake up
    /// and write.
    fn drop(&mut self) {
        self.0.get_mut().ours.take().into_iter().flatten().for_each(std::mem::forget);
    }
}
