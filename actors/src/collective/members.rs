//! Who is in a group, and where they are.

use std::sync::Arc;

use conga_core::algorithms::Placed;
use conga_core::choreography::Shape;
use conga_core::{Error, NodeId};
use rustc_hash::FxHashMap;

use conga_core::selection::Lane;
use conga_transport::PeerTable;

/// A group's name is a path through the groups that it was made from. A longer path than this keeps only its first step
/// and its last few.
const NAME_STEPS: usize = 8;

pub struct Members {
    /// The name in errors and logs. Several groups may have the same.
    pub name: String,
    /// This rank's place in `nodes`.
    pub me: usize,
    pub nodes: Arc<[NodeId]>,
    /// Each member's own number for the group. Empty for the first world, which all number 0.
    ids: Vec<u32>,
    ranks: FxHashMap<NodeId, usize>,
    /// Ranks count as one host only if they share memory.
    pub shape: Shape,
    pub(super) placed: Placed,
    /// `Some(n)` if the group holds all of the job's ranks below `n`, except those that are lost or have returned from
    /// main.
    pub all_of: Option<usize>,
}

impl Members {
    pub(super) fn new(name: String, me: NodeId, nodes: Arc<[NodeId]>, ids: Vec<u32>, directory: &PeerTable) -> Self {
        let all = || nodes.iter().map(|id| (id, &directory[id.index()]));
        let apart = |id: &NodeId| conga_core::limits::RANKS as u32 + id.0;
        let shape =
            Shape::on_hosts(all().map(|(id, member)| if member.allows(Lane::Shm) { member.host } else { apart(id) }));
        let sizes: Vec<_> = shape.hosts().iter().map(Vec::len).collect();
        // Ranks outside the group may well be idle.
        let crowding = all().map(|(_, member)| member.crowding.min(nodes.len() as u32 - 1)).max().unwrap_or(1);
        let placed = Placed {
            ranks: nodes.len(),
            hosts: sizes.len(),
            per_host: (sizes.iter().copied().min().unwrap_or(1), sizes.iter().copied().max().unwrap_or(1)),
            crowding,
            lanes: all().fold(u8::MAX, |lanes, (_, member)| lanes & member.lanes),
            one_gpu: all().all(|(_, member)| member.gpus <= 1),
        };
        let ranks: FxHashMap<_, _> = nodes.iter().copied().zip(0..ids.len()).collect();
        let me = ranks.get(&me).copied().unwrap_or(me.index());
        Self { name: abridge(name), me, nodes, ids, ranks, shape, placed, all_of: None }
    }

    pub(super) fn of_all(self, all_of: Option<usize>) -> Self {
        Self { all_of, ..self }
    }

    #[inline]
    pub fn rank_of(&self, node: NodeId) -> Option<usize> {
        if self.ids.is_empty() {
            Some(node.index()).filter(|rank| *rank < self.nodes.len())
        } else {
            self.ranks.get(&node).copied()
        }
    }

    /// The group's number in frames to this member.
    #[inline]
    pub fn id_at(&self, rank: usize) -> u32 {
        self.ids.get(rank).copied().unwrap_or(0)
    }

    /// Identifies the group within the job, alike on every member. It is made of the first member and that member's
    /// number for the group.
    pub fn identity(&self) -> u64 {
        u64::from(self.nodes[0].0) << 32 | u64::from(self.id_at(0))
    }

    /// The error for an all-to-all in which a sender's count differs from its receiver's.
    #[cold]
    pub fn miscount(&self, from: usize, sent: usize, expected: usize) -> Error {
        let (from, to) = (self.nodes[from].0, self.my_node());
        Error::invalid(format!("rank {from} sends {sent} elements to rank {to}, which expects {expected}"))
    }

    pub(super) fn title(&self) -> (u64, String) {
        (self.identity(), self.name.clone())
    }

    /// This rank's number in the job, by which errors name it.
    pub(super) fn my_node(&self) -> usize {
        self.nodes[self.me].index()
    }
}

fn abridge(name: String) -> String {
    let steps: Vec<_> = name.split('/').collect();
    if steps.len() <= NAME_STEPS {
        return name;
    }
    format!("{}/…/{}", steps[0], steps[steps.len() + 2 - NAME_STEPS..].join("/"))
}
