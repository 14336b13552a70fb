//! What membership actors tell each other: forming the job, losses, and the end.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rkyv::{Archive, Deserialize, Serialize};

use crate::agreement::{AgreementMessage, Topic};
use crate::selection::{Costs, Lane};
use crate::{Departure, Error, NodeId, Result};

/// The first bytes in each direction of a membership connection. Their layout never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocol(pub [u8; 8]);

impl Protocol {
    /// Raise it in each release that changes a frame or a membership message.
    const VERSION: u8 = 4;

    /// This build's version, and the rkyv format that the features of the whole binary chose.
    pub fn current() -> Self {
        let little_endian = super::encode(&1u16)[0];
        let offset_bytes = size_of::<rkyv::Archived<usize>>() as u8;
        let alignment = align_of::<rkyv::Archived<u64>>() as u8;
        Self([b'c', b'o', b'n', b'g', Self::VERSION, little_endian, offset_bytes, alignment])
    }

    pub fn check(self) -> Result<()> {
        let ours = Self::current();
        if self == ours { Ok(()) } else { Err(Error::Version { ours: ours.to_string(), theirs: self.to_string() }) }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [.., version, little_endian, offset_bytes, alignment] = self.0;
        let order = if little_endian == 1 { "little" } else { "big" };
        write!(f, "{version} (rkyv: {order}-endian, {offset_bytes}-byte offsets, aligned to {alignment})")
    }
}

/// What a rank says of itself when it joins.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct Profile {
    /// What its launcher calls the job.
    pub job: String,
    pub size: u32,
    pub member: Member,
    pub cpus: Vec<u32>,
    pub quota: Option<Quota>,
}

/// A limit on CPU time, which the ranks in one cgroup share.
#[derive(Clone, Copy, Debug, Archive, Serialize, Deserialize)]
pub struct Quota {
    pub cgroup: u64,
    pub cpus: u32,
}

/// Where a rank listens for links.
#[derive(Clone, Debug, Default, Archive, Serialize, Deserialize)]
pub struct ListenAddresses {
    /// `None` if QUIC may not carry this rank's data.
    pub quic_port: Option<u16>,
    /// For whichever of `tls` and `tcp` it allows.
    pub tcp_port: Option<u16>,
    /// The TCP port on which it swaps fabric addresses.
    pub fabric_port: Option<u16>,
    /// Names its Unix socket; `None` if shared memory may not carry its data.
    pub socket: Option<u128>,
}

/// How to reach a rank.
#[derive(Clone, Debug, Default, Archive, Serialize, Deserialize)]
pub struct Member {
    /// Any of them may work, the first most likely.
    pub addresses: Vec<IpAddr>,
    /// Its one address was chosen by the user, or is on loopback.
    pub is_pinned: bool,
    pub membership_port: u16,
    /// Names a Unix socket that closes when the process ends, which is how ranks on its host learn of that.
    pub exit_watch: u128,
    /// Equal for ranks that can reach each other's Unix sockets.
    pub machine: u64,
    pub data: ListenAddresses,
    /// A bit for each lane that may carry its data.
    pub lanes: u8,
    pub message_bytes: u32,
    pub gpus: u32,
    /// Whether newcomers are let in as they come. Only rank 0's counts.
    pub admits: bool,
    /// The lowest rank on its host.
    pub host: u32,
    /// Its place among the ranks of its host.
    pub local_rank: u32,
    /// How many ranks take turns on each of the CPUs of its host.
    pub crowding: u32,
    /// Its share of those CPUs, less the one that it runs on.
    pub spare_cpus: u32,
}

impl Member {
    pub fn is_on_loopback(&self) -> bool {
        self.is_pinned && self.addresses.iter().all(IpAddr::is_loopback)
    }

    /// Another rank has reached it there.
    pub fn seen_at(&mut self, address: IpAddr) {
        if !self.is_pinned && !address.is_loopback() {
            self.addresses.retain(|known| *known != address);
            self.addresses.insert(0, address);
        }
    }

    /// Where `caller` may reach it, the likeliest first. `known` has led to its host before. An address that the
    /// caller's host holds too, such as a container bridge's, leads nowhere.
    pub fn addresses_for(&self, caller: &Self, known: Option<IpAddr>) -> Vec<IpAddr> {
        if self.is_pinned {
            return self.addresses.clone();
        } else if self.machine == caller.machine {
            return vec![Ipv4Addr::LOCALHOST.into()];
        }
        let others = self.addresses.iter().filter(|ip| Some(**ip) != known && !caller.addresses.contains(ip));
        let found: Vec<_> = known.into_iter().chain(others.copied()).collect();
        // With no address but that host's, it may be there after all, and have started before the host gained one.
        if found.is_empty() { vec![Ipv4Addr::LOCALHOST.into()] } else { found }
    }

    pub fn allows(&self, lane: Lane) -> bool {
        self.lanes & 1 << lane as u8 != 0
    }

    pub fn shares_memory_with(&self, other: &Self) -> bool {
        self.host == other.host && self.allows(Lane::Shm) && other.allows(Lane::Shm)
    }

    /// The network lanes that both allow. A link opens with the first.
    pub fn network_to(&self, other: &Self) -> impl Iterator<Item = Lane> {
        let both = |lane: &Lane| self.allows(*lane) && other.allows(*lane);
        Lane::ALL.iter().copied().filter(move |lane| lane.capabilities().crosses_hosts && both(lane))
    }
}

/// The facts that every rank shares.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct Directory {
    pub members: Vec<Member>,
    /// Rank 0 writes a timeline.
    pub is_traced: bool,
}

/// News that a rank is gone.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct Loss {
    pub id: NodeId,
    pub how: Departure,
    /// `Some` if it said goodbye or a rank on its host saw it end. It lists the ranks that it had
    /// [outvoted](crate::agreement::Agreements::outvoted).
    pub proof: Option<Vec<NodeId>>,
}

impl Loss {
    /// It may be alive, and keeps its vote.
    pub fn unproven(id: NodeId, how: Departure) -> Self {
        Self { id, how, proof: None }
    }
}

/// A round of admitting newcomers. `size` is how many ranks the job has had, and `number` counts the rounds since that
/// changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Archive, Serialize, Deserialize)]
pub struct Round {
    pub size: u32,
    pub number: u32,
}

/// What a newcomer or a client is told besides the directory.
#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct Admission {
    pub id: NodeId,
    /// How many ranks started the job.
    pub founders: u32,
    pub losses: Vec<Loss>,
    /// The group that it joins: the name, and each member with its own number for it.
    pub group: (String, Vec<(NodeId, u32)>),
    pub costs: Costs,
}

#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub struct RankActivity {
    pub entered: bool,
    /// What the rank did, the latest first.
    pub entries: Vec<String>,
}

#[derive(Clone, Debug, Archive, Serialize, Deserialize)]
pub enum Membership {
    /// From a rank that searches for the root of this job. That root alone says it back.
    Seek(String),
    /// The first message from a rank to the root, or the next after `Seek`.
    Join(Box<Profile>),
    /// The first message from a process that asks to join a running job.
    Apply(Box<Profile>),
    /// The first message from a client, to each rank that it uses. `Welcome` answers it, with the members after those
    /// that are `known`.
    Visit {
        client: Box<Member>,
        known: u32,
        /// The rank's exit watch, unless this is the client's first.
        callee: Option<u128>,
    },
    /// The only message from a rank that asks for the directory of the job that `Refer` named. `Welcome` answers it.
    Fetch(u128),
    /// The first message on any other connection. It names the callee by its exit watch, since a rank of another job
    /// with the same key may have taken its port.
    Watch(u128),
    /// From the root: can the receiver reach this exit watch, which seems to be on its host?
    Probe(u128),
    Reached(bool),
    Welcome(Directory, Option<Box<Admission>>),
    /// From the root, in place of `Welcome`: fetch the directory from this rank.
    Refer {
        source: NodeId,
        addresses: Vec<SocketAddr>,
        /// The root's exit watch, which tells this job from others with the same key.
        job: u128,
    },
    /// The members from this number on.
    Newcomers(NodeId, Vec<Member>),
    /// All ranks are to take part in this round, since a process has asked to join or the job's votes need counting
    /// again.
    AdmissionRound(Round),
    Ping,
    /// Answers `Ping`, with the number of ranks that the sender has heard from.
    Pong(u32),
    /// What rank 0 measured, which is the last step of start-up.
    Costs(Box<Costs>),
    Lost(Loss),
    /// The sender's main has returned and its messages are handled, as of this wave.
    /// `quiet` if it sent nothing since the wave before.
    Drained {
        wave: u64,
        quiet: bool,
        /// How many the sender knows of.
        members: u32,
    },
    /// A collective has stalled. Has the receiver entered this call on the group that it numbers so?
    Inquire {
        inquiry: u64,
        group: u32,
        call: u64,
    },
    Answer(u64, RankActivity),
    Agree(Topic, AgreementMessage),
    /// Drain again: messages were still moving.
    Drain {
        wave: u64,
    },
    /// The asker's clock, and in the answer rank 0's too.
    Clock(u64, Option<u64>),
    /// Events for rank 0's timeline.
    Trace(String),
}
