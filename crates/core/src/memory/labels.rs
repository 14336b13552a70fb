//! The kinds of memory, of domains and of failures. They travel as plain numbers, so that one which only a newer peer
//! knows can still be read.

use std::fmt;

use num_enum::{FromPrimitive, IntoPrimitive};
use rkyv::rancor::Fallible;
use rkyv::{Archive, Archived, Deserialize, Place, Resolver, Serialize};
use strum::Display;

/// Where memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, FromPrimitive, IntoPrimitive)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The ordinary heap.
    Host,
    /// Memory that ranks on one host map.
    Shared,
    /// Host memory that a GPU copies to and from.
    Pinned,
    /// A GPU's memory.
    Device,
    /// A kind that a newer peer named.
    #[num_enum(catch_all)]
    #[strum(to_string = "unknown({0})")]
    Unknown(u8),
}

impl MemoryKind {
    /// What a request for `bytes` is charged: whole cache lines, pages, or CUDA's 256-byte units.
    #[inline]
    #[doc(hidden)]
    pub fn aligned(self, bytes: usize) -> usize {
        let mask = match self {
            Self::Shared | Self::Pinned => 4095,
            Self::Device => 255,
            _ => 63,
        };
        bytes.saturating_add(mask) & !mask
    }
}

/// What a domain's memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, FromPrimitive, IntoPrimitive)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum DomainKind {
    /// What has arrived and is not yet read.
    Queues,
    /// Partial results of collectives.
    Scratch,
    /// Memory windows.
    Windows,
    /// Copies on their way to another rank, or to or from a GPU.
    Staging,
    /// Your own buffers and reservations.
    User,
    /// A kind that a newer peer named.
    #[num_enum(catch_all)]
    #[strum(to_string = "unknown({0})")]
    Unknown(u8),
}

/// Names a domain in the whole job.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DomainId {
    /// What it is for.
    pub kind: DomainKind,
    /// Its number among those of its kind.
    pub id: u64,
    /// Tells apart domains that were made with the same kind and number; it grows with each new one.
    pub generation: u32,
    /// The rank that owns it.
    pub rank: usize,
}

impl fmt::Display for DomainId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} domain {} (generation {}) of rank {}", self.kind, self.id, self.generation, self.rank)
    }
}

/// What ran short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, FromPrimitive, IntoPrimitive)]
#[repr(u8)]
#[non_exhaustive]
pub enum Shortage {
    /// The system or the GPU had no more.
    #[strum(to_string = "out of physical memory")]
    Physical,
    /// The domain would hold more than its limit.
    #[strum(to_string = "over the reservation limit")]
    ReservationLimit,
    /// The request is larger than the domain allows any one to be.
    #[strum(to_string = "over the allocation limit")]
    AllocationLimit,
    /// A source that a newer peer named.
    #[num_enum(catch_all)]
    #[strum(to_string = "refused for unknown reason {0}")]
    Unknown(u8),
}

/// Why memory could not be had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryFailure {
    /// What ran short.
    pub source: Shortage,
    /// The domain that was to be charged.
    pub domain: DomainId,
    /// The kind of memory asked for.
    pub memory: MemoryKind,
    /// The bytes asked for.
    pub bytes: usize,
    /// The GPU's ordinal, if one was asked.
    pub device: Option<usize>,
}

type PackedFailure = [u64; 4];

#[doc(hidden)]
impl MemoryFailure {
    /// For an allocator, which knows no domain: [`Domain::allocate`](super::Domain::allocate) fills that in.
    pub fn physical(memory: MemoryKind, bytes: usize, device: Option<usize>) -> Self {
        let domain = DomainId { kind: DomainKind::User, id: 0, generation: 0, rank: 0 };
        Self { source: Shortage::Physical, domain, memory, bytes, device }
    }

    pub fn to_words(self) -> PackedFailure {
        let Self { source, domain, memory, bytes, device } = self;
        let kinds = u32::from_le_bytes([source.into(), domain.kind.into(), memory.into(), device.is_some().into()]);
        let pair = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        [pair(kinds, device.unwrap_or(0) as u32), pair(domain.generation, domain.rank as u32), domain.id, bytes as u64]
    }

    pub fn from_words([kinds, owner, id, bytes]: PackedFailure) -> Self {
        let [source, kind, memory, has_device, ..] = kinds.to_le_bytes();
        let domain = DomainId { kind: kind.into(), id, generation: owner as u32, rank: (owner >> 32) as usize };
        let device = (has_device != 0).then_some((kinds >> 32) as usize);
        Self { source: source.into(), domain, memory: memory.into(), bytes: bytes as usize, device }
    }
}

impl fmt::Display for MemoryFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes of {} memory", self.bytes, self.memory)?;
        if let Some(ordinal) = self.device {
            write!(f, " on GPU {ordinal}")?;
        }
        write!(f, " for {}: {}", self.domain, self.source)
    }
}

impl std::error::Error for MemoryFailure {}

impl Archive for MemoryFailure {
    type Archived = Archived<PackedFailure>;
    type Resolver = Resolver<PackedFailure>;

    fn resolve(&self, resolver: Self::Resolver, out: Place<Self::Archived>) {
        self.to_words().resolve(resolver, out);
    }
}

impl<S: Fallible + ?Sized> Serialize<S> for MemoryFailure {
    fn serialize(&self, serializer: &mut S) -> Result<Self::Resolver, S::Error> {
        self.to_words().serialize(serializer)
    }
}

impl<D: Fallible + ?Sized> Deserialize<MemoryFailure, D> for [Archived<u64>; 4] {
    fn deserialize(&self, _: &mut D) -> Result<MemoryFailure, D::Error> {
        Ok(MemoryFailure::from_words(self.map(Into::into)))
    }
}
