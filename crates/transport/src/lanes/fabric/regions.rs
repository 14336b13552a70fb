//! A domain's registered memory.
//!
//! A registration pins the pages that were there when it was made. So only registrations of the arena are cached, and
//! they are reused only while the arena has given no pages back. They are closed after a tick or two without use, which
//! is before the arena would give their pages back.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Arc;

use conga_core::wire::window::RemoteKey;
use conga_shm::Arena;
use rustc_hash::FxHashMap;

use super::abi::*;
use super::object::Object;

const MOST_KEPT: usize = 64;
const LOCAL: u64 = FI_SEND | FI_RECV | FI_READ | FI_WRITE;

/// What memory is registered for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RegionUse {
    /// This rank's own operations, for which some providers need no registration.
    Own,
    PeerReads,
    PeerReadsAndWrites,
}

/// One use of a registration, which must be released. The default stands for memory that needed none.
#[derive(Clone, Copy, Default)]
pub struct RegionId(u64);

struct Region {
    object: Object<MemoryRegion>,
    at: Range<usize>,
    users: usize,
    /// For a cached registration, how often the arena had been trimmed when it was made.
    trims: Option<u64>,
    is_idle: bool,
}

pub struct Regions {
    all: FxHashMap<u64, Region>,
    last: u64,
    arena: Arc<Arena>,
    mode: i32,
    /// Added to keys where the provider lets Conga choose them, so that nobody outside the job can guess one.
    salt: u64,
    key_mask: u64,
}

impl Regions {
    pub fn new(domain: &DomainAttributes, arena: Arc<Arena>) -> Self {
        let (salt, key_mask) = (crate::random() as u64, u64::MAX >> (64 - 8 * domain.mr_key_size.clamp(1, 8)));
        Self { all: FxHashMap::default(), last: 0, arena, mode: domain.mr_mode, salt, key_mask }
    }

    pub fn needs_own(&self) -> bool {
        self.mode & FI_MR_LOCAL != 0
    }

    /// `None` if the provider refuses, as it does when locked memory runs out.
    ///
    /// # Safety
    /// The memory must stay mapped until the result is released.
    pub unsafe fn register(
        &mut self,
        (domain, endpoint): (&Object<Domain>, &Object<Endpoint>),
        memory: *const [u8],
        purpose: RegionUse,
    ) -> Option<RegionId> {
        if purpose == RegionUse::Own && !self.needs_own() {
            return Some(RegionId::default());
        }
        let at = memory.addr()..memory.addr() + memory.len();
        let trims = self.arena.contains(at.start).then(|| self.arena.trims());
        let covers = |region: &Region| region.trims == trims && region.at.start <= at.start && at.end <= region.at.end;
        if trims.is_some()
            && let Some((id, region)) = self.all.iter_mut().find(|(_, region)| covers(region))
        {
            (region.users, region.is_idle) = (region.users + 1, false);
            return Some(RegionId(*id));
        }
        let access = match purpose {
            _ if trims.is_some() => LOCAL | FI_REMOTE_READ,
            RegionUse::Own => LOCAL,
            // The memory may be mapped for reading only.
            RegionUse::PeerReads => FI_REMOTE_READ,
            RegionUse::PeerReadsAndWrites => FI_REMOTE_READ | FI_REMOTE_WRITE,
        };
        self.last += 1;
        let (key, binds) = (self.last.wrapping_add(self.salt) & self.key_mask, self.mode & FI_MR_ENDPOINT != 0);
        let open = || {
            // SAFETY: the domain is open, and the caller's promise.
            let object = Object::open("fi_mr_reg", |opened| unsafe {
                let start = memory.cast_mut().cast();
                ((*(*domain.0).mr).reg)(domain.fid(), start, memory.len(), access, 0, key, 0, opened, null_mut())
            })?;
            if binds {
                object.bind(endpoint, 0)?;
                object.enable()?;
            }
            std::io::Result::Ok(object)
        };
        if self.all.len() >= MOST_KEPT {
            self.all.retain(|_, region| region.users > 0);
        }
        let opened = open().or_else(|_| {
            self.all.retain(|_, region| region.users > 0);
            open()
        });
        let object =
            opened.inspect_err(|error| tracing::debug!(%error, bytes = memory.len(), "not registered")).ok()?;
        self.all.insert(self.last, Region { object, at, users: 1, trims, is_idle: false });
        Some(RegionId(self.last))
    }

    pub fn release(&mut self, RegionId(id): RegionId) {
        if let Some(region) = self.all.get_mut(&id) {
            region.users -= 1;
            if region.trims.is_none() {
                self.all.remove(&id);
            }
        }
    }

    pub fn descriptor(&self, RegionId(id): RegionId) -> *mut c_void {
        // SAFETY: it is open.
        self.all.get(&id).map_or(null_mut(), |region| unsafe { (*region.object.0).mem_desc })
    }

    /// How the peer names the byte at this address.
    pub fn key(&self, RegionId(id): RegionId, address: usize) -> RemoteKey {
        let region = &self.all[&id];
        let base = if self.mode & FI_MR_VIRT_ADDR != 0 { 0 } else { region.at.start };
        // SAFETY: it is open.
        RemoteKey { at: (address - base) as u64, key: unsafe { (*region.object.0).key } }
    }

    pub fn tick(&mut self) {
        self.all.retain(|_, region| region.users > 0 || !std::mem::replace(&mut region.is_idle, true));
    }

    pub fn close_all(&mut self) {
        self.all.values_mut().for_each(|region| region.object.close());
    }
}
