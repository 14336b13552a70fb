//! Letting new processes into a running job.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use conga_actors::Node;
use conga_actors::collective::Growing;
use conga_core::wire::Round;
use futures::future::{Either, select};

use super::Group;
use crate::{Departure, Error, Result, Revocation};

/// Who joins if a step of [`Group::grow`] is committed.
pub(super) struct Growth {
    pub growing: Growing,
    /// From each member: its id for the new group, and the processes that have asked it to join.
    pub proposals: Vec<Vec<u8>>,
}

impl Group {
    /// Takes in the processes that wait to [join](crate::Config::join), as the last ranks of this handle, and returns
    /// how many there were. It does not wait for any. Each of them starts with the grown group as its world.
    ///
    /// It is a [`commit`](Self::commit) that every living member makes, so lost ranks are left out on the way. Only
    /// the world can grow, or the latest group that it has shrunk or grown into.
    ///
    /// # Cancel safety
    /// As for [`commit`](Self::commit). If the others have grown, this handle's next `commit` or `grow` follows them.
    pub async fn grow(&mut self) -> Result<usize> {
        let step = async |group: &Self| {
            let growing = Growing::begin(&group.node().groups, group.members())?;
            let proposals = group.plain().all_gather_messages(&growing.proposal()).await?;
            Ok((group.size(), Some(Growth { growing, proposals })))
        };
        let (before, _) = self.commit_growing(step, |(_, growth)| growth.take()).await?;
        Ok(self.size() - before)
    }

    /// Starts the task that lets newcomers in as they come, if the job does that. It grows a group of its own, whenever
    /// any rank calls for a round.
    pub(crate) fn start_admitting(node: &Arc<Node>) {
        if let Some(group) = node.groups.admitting.lock().take() {
            node.messenger.helper.spawn(Self::new(node.clone(), group).admit());
        }
    }

    async fn admit(mut self) {
        /// The pause after a round that let nobody in, so that a failure cannot keep the job busy.
        const PAUSE: Duration = Duration::from_millis(20);
        let (node, mut round) = (self.node().clone(), Round::default());
        loop {
            let size = self.members().all_of.unwrap_or(0) as u32;
            round = Round { size, number: if size == round.size { round.number + 1 } else { 1 } };
            if let Either::Right(_) =
                select(pin!(node.groups.until_round_announced(round)), pin!(self.until_unproven_loss())).await
            {
                node.groups.call_for(round);
            }
            match self.grow().await {
                Ok(1..) => {}
                Err(Error::ShutDown { .. }) => return,
                Err(error @ (Error::NoQuorum { .. } | Error::Evicted { .. } | Error::Limit { .. })) => {
                    return conga_transport::alert!("rank {} admits no more newcomers: {error}", node.id().0);
                }
                Ok(0) | Err(_) => tokio::time::sleep(PAUSE).await,
            }
        }
    }

    /// Resolves when a member is lost with no proof that it has ended, so that it still counts towards the quorum. Each
    /// such member is voted out at once, or they would add up until no quorum was left.
    async fn until_unproven_loss(&self) {
        for seen in 0.. {
            if let Some(Revocation::RankLost { how: Departure::Silent(_) | Departure::Unreachable(_), .. }) | None =
                self.inner().notice(seen).await
            {
                return;
            }
        }
    }
}
