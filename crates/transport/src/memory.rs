//! A rank's own memory domains, and its arena as a pool that charges them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytes::Bytes;
use conga_core::memory::{Accounts, Domain, DomainKind, DomainLimits, MemoryFailure, MemoryKind, Pools, Reservation};
use conga_core::{Error, Result};
use conga_shm::window::WindowFile;
use conga_shm::{Arena, Block};

use crate::Settings;
use crate::disposal::Disposal;

pub struct RankMemory {
    pub accounts: Accounts,
    pub arena: Arc<Arena>,
    /// It holds the rank's parts of windows. Neighbours get it with the arena.
    pub window_file: Arc<WindowFile>,
    pub queues: Domain,
    pub scratch: Domain,
    pub staging: Domain,
    pub windows: Domain,
    /// For users' buffers that name no domain.
    pub user: Domain,
    pub disposal: Disposal,
}

struct ArenaPool(Arc<Arena>);

impl Pools for ArenaPool {
    fn trim(&self) {
        self.0.trim(0);
    }

    fn bytes(&self) -> Option<usize> {
        self.0.resident().ok()
    }
}

impl RankMemory {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        let failed = |error| Error::system("create shared memory", error);
        let (arena, window_file) = (Arena::new().map_err(failed)?, WindowFile::new().map_err(failed)?.into());
        let (accounts, budgets) = (Accounts::new(settings.rank, ArenaPool(arena.clone())), settings.budgets);
        let open =
            |kind, limit: Option<usize>| accounts.open(kind, 0, 0, limit.map(DomainLimits::total).unwrap_or_default());
        Ok(Self {
            queues: open(DomainKind::Queues, Some(budgets.queues)),
            scratch: open(DomainKind::Scratch, budgets.scratch),
            staging: open(DomainKind::Staging, budgets.staging),
            windows: open(DomainKind::Windows, budgets.windows),
            user: open(DomainKind::User, budgets.user),
            disposal: Disposal::default(),
            accounts,
            arena,
            window_file,
        })
    }

    pub fn block(&self, domain: &Domain, len: usize) -> Result<Pooled, MemoryFailure> {
        pooled(domain.allocate(MemoryKind::Shared, len, None, || self.allocate(len)))
    }

    /// A block for a frame that is arriving over a network. A pooled block avoids page faults.
    pub(crate) fn landing(&self, len: usize) -> Result<Pooled, MemoryFailure> {
        pooled(self.queues.allocate_granted(MemoryKind::Shared, len, || self.allocate(len)))
    }

    fn allocate(&self, len: usize) -> Result<Block> {
        self.arena.allocate(len).map_err(|_| MemoryFailure::physical(MemoryKind::Shared, len, None).into())
    }

    /// A block for a frame that is leaving over a network. It is charged to staging, but that domain's limit never
    /// refuses it.
    pub fn departing(&self, len: usize) -> Result<Pooled, MemoryFailure> {
        pooled(self.allocate(len).map(|block| (block, self.staging.charge(MemoryKind::Shared, len))))
    }

    pub(crate) fn copy_of(&self, parts: &[&[u8]]) -> Bytes {
        let len = parts.iter().map(|part| part.len()).sum();
        let Ok(mut block) = self.departing(len) else { return self.staged(parts.concat()) };
        let mut room = &mut block[..];
        for part in parts {
            room.split_off_mut(..part.len()).expect("it has room for all").copy_from_slice(part);
        }
        Bytes::from_owner(block)
    }

    /// Charges a copy that Conga made to staging, for as long as any part of it lives.
    pub fn staged(&self, copy: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        let _reservation = self.staging.charge(MemoryKind::Host, copy.as_ref().len());
        Bytes::from_owner(Charged { memory: copy, _reservation })
    }
}

fn pooled(allocated: Result<(Block, Reservation)>) -> Result<Pooled, MemoryFailure> {
    match allocated {
        Ok((memory, _reservation)) => Ok(Charged { memory, _reservation }),
        Err(Error::OutOfMemory { failure }) => Err(failure),
        Err(other) => unreachable!("the arena fails only for lack of memory: {other}"),
    }
}

/// Memory together with its charge.
#[derive(Debug)]
pub struct Charged<M> {
    pub memory: M,
    _reservation: Reservation,
}

pub type Pooled = Charged<Block>;

impl<M> From<(M, Reservation)> for Charged<M> {
    fn from((memory, _reservation): (M, Reservation)) -> Self {
        Self { memory, _reservation }
    }
}

impl<M: AsRef<[u8]>> AsRef<[u8]> for Charged<M> {
    fn as_ref(&self) -> &[u8] {
        self.memory.as_ref()
    }
}

impl<M: Deref> Deref for Charged<M> {
    type Target = M::Target;

    #[inline]
    fn deref(&self) -> &M::Target {
        &self.memory
    }
}

impl<M: DerefMut> DerefMut for Charged<M> {
    #[inline]
    fn deref_mut(&mut self) -> &mut M::Target {
        &mut self.memory
    }
}
