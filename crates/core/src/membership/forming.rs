//! The directory of a job that is forming, which says how to reach each rank, and how it is distributed.
//!
//! It grows with the job, so the root sends it to only a few ranks. It refers each of the others to a lower rank, its
//! source, so the directory flows down a tree. A rank whose source fails it asks the root after all.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::NodeId;
use crate::wire::{Directory, Member, Membership as Wire, Profile, encode};

/// The tree follows the digits of the ranks' numbers, in base 32.
const DIGIT_BITS: u32 = 5;

/// What the ranks of one host have between them.
struct HostTotals {
    first_rank: u32,
    ranks: usize,
    cpus: BTreeSet<u32>,
}

/// `profiles` are in the order of the ranks.
pub fn directory(mut profiles: Vec<Profile>, is_traced: bool) -> Directory {
    let mut hosts = HashMap::<u64, HostTotals>::new();
    let mut cgroups = HashMap::<(u32, u64), u32>::new();
    for (rank, profile) in (0..).zip(&mut profiles) {
        let HostTotals { first_rank, ranks, cpus } = hosts.entry(profile.member.machine).or_insert(HostTotals {
            first_rank: rank,
            ranks: 0,
            cpus: BTreeSet::new(),
        });
        (profile.member.host, profile.member.local_rank) = (*first_rank, *ranks as u32);
        *ranks += 1;
        cpus.extend(&profile.cpus);
        if let Some(quota) = profile.quota {
            *cgroups.entry((*first_rank, quota.cgroup)).or_default() += 1;
        }
    }
    let members = profiles.into_iter().map(|Profile { member, quota, .. }| {
        let HostTotals { ranks, cpus, .. } = &hosts[&member.machine];
        let by_quota = quota.map_or(1, |quota| cgroups[&(member.host, quota.cgroup)].div_ceil(quota.cpus.max(1)));
        let allowed = quota.map_or(u32::MAX, |quota| quota.cpus / cgroups[&(member.host, quota.cgroup)]);
        let spare_cpus = allowed.min((cpus.len() / ranks) as u32).saturating_sub(1);
        Member { crowding: by_quota.max(ranks.div_ceil(cpus.len().max(1)) as u32), spare_cpus, ..member }
    });
    Directory { members: members.collect(), is_traced }
}

/// The rank's number without its last digit that is not 0, or `None` if that is the root. So 65 to 95 fetch from 64,
/// and 1,056 from 1,024. Sources are thus spread over the hosts, and often share one with those that they serve.
fn source(NodeId(rank): NodeId) -> Option<NodeId> {
    let dropped = (rank.trailing_zeros() / DIGIT_BITS + 1) * DIGIT_BITS;
    let source = rank.checked_shr(dropped)? << dropped;
    (source != 0).then_some(NodeId(source))
}

/// What the root sends to `id` in place of the directory, if anything.
pub fn referral(Directory { members, .. }: &Directory, id: NodeId) -> Option<Wire> {
    let source = source(id)?;
    let member = &members[source.index()];
    let addresses = member.addresses_for(&members[id.index()], None);
    let addresses = addresses.into_iter().map(|ip| SocketAddr::new(ip, member.membership_port)).collect();
    Some(Wire::Refer { source, addresses, job: members[0].exit_watch })
}

/// The encoded answer to `Fetch`.
pub fn welcome(founders: &[Arc<Member>], is_traced: bool) -> Vec<u8> {
    let members = founders.iter().map(|member| Member::clone(member)).collect();
    encode(&Wire::Welcome(Directory { members, is_traced }, None))
}

/// How long `id` waits for its source before it asks the root too. The ranks that have started are already counting its
/// `silence`, so this is well short of that. A rank waits longer than its source does, so that a death sends only one
/// level of the tree to the root.
pub fn patience(id: NodeId, silence: Option<Duration>) -> Duration {
    const MOST_FOR_A_LEVEL: Duration = Duration::from_secs(1);
    let levels = std::iter::successors(source(id), |id| source(*id)).count() as u32;
    levels * silence.map_or(MOST_FOR_A_LEVEL, |silence| MOST_FOR_A_LEVEL.min(silence / 5))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::RANKS;

    #[test]
    fn a_rank_outwaits_its_source_and_still_starts_before_it_is_given_up_on() {
        let silence = Duration::from_millis(600);
        for (id, source) in (0..RANKS as u32).map(NodeId).filter_map(|id| Some((id, source(id)?))) {
            let [own, of_source] = [id, source].map(|id| patience(id, Some(silence)));
            assert!(source < id && of_source < own && own <= silence * 3 / 5, "rank {}", id.0);
        }
    }
}
