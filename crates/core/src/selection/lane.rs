//! What each lane is for, and what it can do.

use crate::catalogue::catalogue;

/// A way for data to travel between two ranks. It prints and parses in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum Lane {
    /// Shared memory, between ranks on one host.
    Shm,
    /// Encrypted UDP.
    Quic,
    /// Encrypted TCP.
    Tls,
    /// TCP that proves the job's key but encrypts nothing, for trusted networks.
    Tcp,
    /// RDMA through libfabric: InfiniBand, RoCE, EFA or Slingshot. It encrypts nothing either.
    Fabric,
}

catalogue!(Lane, "a lane": Shm, Quic, Tls, Tcp, Fabric);

impl Lane {
    /// The lanes that a client may use, which give no access to a rank's memory.
    #[doc(hidden)]
    pub const OF_CLIENTS: [Self; 3] = [Self::Quic, Self::Tls, Self::Tcp];

    /// A mask with a bit for each of the `lanes`.
    #[doc(hidden)]
    pub fn bits(lanes: &[Self]) -> u8 {
        lanes.iter().fold(0, |bits, lane| bits | 1 << *lane as u8)
    }

    /// What the lane declares. A link may find that it can do less.
    #[doc(hidden)]
    pub const fn capabilities(self) -> Capabilities {
        let local = matches!(self, Self::Shm);
        Capabilities {
            lane: self,
            crosses_hosts: !local,
            carries_liveness: matches!(self, Self::Quic),
            encrypts: matches!(self, Self::Quic | Self::Tls),
            maps_memory: local,
            reads_heap: local,
            has_rdma: matches!(self, Self::Fabric),
            // In shared memory, an eighth of a ring. On a network, the most that is cheaper to copy into a batch than
            // to send separately.
            most_inline: if local { 16 << 10 } else { 4 << 10 },
            // In shared memory, a block takes two pages, which smaller frames would waste. On a network, a smaller
            // frame is better sent in a batch.
            least_eager: if local { 1 << 10 } else { (4 << 10) + 1 },
        }
    }
}

/// A lane's roles, capabilities and size limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub lane: Lane,
    pub crosses_hosts: bool,
    /// Start-up and heartbeats go this way, whichever lanes carry data.
    pub carries_liveness: bool,
    pub encrypts: bool,
    /// The peer can map this rank's shared and GPU memory.
    pub maps_memory: bool,
    /// The peer can read this rank's heap.
    pub reads_heap: bool,
    /// The peer's card can read and write memory that this rank has registered.
    pub has_rdma: bool,
    pub most_inline: usize,
    pub least_eager: usize,
}
