//! Takes newcomers into a group. Only a group that holds every living rank may grow, so that no rank number is given
//! out twice.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use conga_core::limits::{self, RANKS};
use conga_core::wire::{Member, Profile, Round, decode, encode};
use conga_core::{Error, NodeId, Result};
use conga_transport::Transport;

use super::groups::ADMITTING;
use super::{Forming, Group, Groups, Members};
use crate::membership::Command;

/// A call that takes in newcomers. A rank runs only one at a time.
pub struct Growing {
    groups: Arc<Groups>,
    forming: Option<Forming>,
}

impl Growing {
    pub fn begin(groups: &Arc<Groups>, group: &Members) -> Result<Self> {
        if group.all_of != Some(groups.services.size()) {
            let rule = match groups.services.peers[0].admits {
                true => "the job admits newcomers by itself (CONGA_ADMIT)",
                false => "only the world can, or the group that it has since shrunk or grown into",
            };
            return Err(Error::invalid(format!("group {:?} cannot grow: {rule}", group.name)));
        }
        let forming = Some(groups.reserve()?);
        match groups.is_growing.swap(true, SeqCst) {
            false => Ok(Self { groups: groups.clone(), forming }),
            true => Err(Error::invalid("another group is growing")),
        }
    }

    /// Encodes this rank's contribution: its number for the new group, and the processes that have asked it to join.
    pub fn proposal(&self) -> Vec<u8> {
        encode(&(
            self.forming.as_ref().map_or(0, |forming| forming.id),
            self.groups.services.membership.lobby.waiting(),
        ))
    }

    /// Forms the larger group from every member's `proposal`. All survivors must pass the same proposals. `None` if no process
    /// is waiting to join.
    pub fn finish(mut self, group: &Members, proposals: &[Vec<u8>]) -> Result<Option<Arc<Group>>> {
        let proposals =
            proposals.iter().map(|proposal| decode::<(u32, Vec<Profile>)>(proposal)).collect::<Result<Vec<_>>>()?;
        let mut members: Vec<_> = group.nodes.iter().copied().zip(proposals.iter().map(|(id, _)| *id)).collect();
        // The newcomers of the previous call may still be listed as waiting.
        let existing = || self.groups.services.peers.members().take(group.all_of.unwrap_or(0));
        let is_new = |applicant: &Profile| existing().all(|member| member.exit_watch != applicant.member.exit_watch);
        let applicants: Vec<_> = proposals.into_iter().flat_map(|(_, applicants)| applicants).filter(is_new).collect();
        let (services, Some(first)) = (&self.groups.services, group.all_of.filter(|_| !applicants.is_empty())) else {
            return Ok(None);
        };
        limits::check("ranks in a job", RANKS, first + applicants.len())?;
        for (id, applicant) in (first as u32..).map(NodeId).zip(applicants) {
            services.peers.add(id, Arc::new(place_newcomer(services, &members, id, applicant)));
            // To a newcomer, this is its world or its admitting group.
            members.push((id, if services.peers[0].admits { ADMITTING } else { 0 }));
        }
        let (name, size) = (format!("world/grown{first}"), first + members.len() - group.nodes.len());
        let newcomers = (first..size).map(|rank| services.peers[rank].clone()).collect();
        let costs = services.agreed_costs.lock().clone().unwrap_or_default().into();
        services.membership.command(Command::Admit(
            NodeId(first as u32),
            newcomers,
            (name.clone(), members.clone()),
            costs,
        ));
        self.forming.take().expect("it is taken once").of_all(Some(size)).form(name, members).map(Some)
    }
}

impl Groups {
    /// Waits until some rank announces this round of admissions. This rank does so itself once a process asks it to
    /// join.
    pub async fn until_round_announced(&self, round: Round) {
        if !self.services.membership.lobby.until_knock_or_applicant(round).await {
            self.call_for(round);
        }
    }

    pub fn call_for(&self, round: Round) {
        self.services.membership.command(Command::AdmissionRound(round));
    }
}

/// Gives a newcomer the lowest free local rank on its host, so that it gets the GPU of the rank that it replaces.
fn place_newcomer(
    transport: &Transport,
    members: &[(NodeId, u32)],
    id: NodeId,
    Profile { member, cpus, quota, .. }: Profile,
) -> Member {
    let is_near = |other: &&Member| other.machine == member.machine;
    let taken: Vec<_> = members.iter().map(|(id, _)| transport.member(*id)).filter(is_near).collect();
    let local_rank = (0..).find(|place| taken.iter().all(|other| other.local_rank != *place)).unwrap_or(0);
    let share = quota.map_or(u32::MAX, |quota| quota.cpus).min(cpus.len() as u32) / (taken.len() as u32 + 1);
    Member {
        spare_cpus: share.saturating_sub(1),
        host: transport.peers.members().take(id.index()).find(is_near).map_or(id.0, |other| other.host),
        crowding: (taken.len() + 1).div_ceil(cpus.len().max(1)) as u32,
        local_rank,
        ..member
    }
}

impl Drop for Growing {
    fn drop(&mut self) {
        self.groups.is_growing.store(false, SeqCst);
    }
}
