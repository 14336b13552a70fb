//! Faults for your own tests, in a job from [`local`](crate::local) or
//! [`Config::start_local`](crate::Config::start_local).
//!
//! ```
//! use conga::prelude::*;
//!
//! let sums = conga::local(3, async |rank| {
//!     let mut group = rank.world().clone();
//!     if rank.id() == 0 {
//!         conga::testing::kill(&rank, 2).await?;
//!     } else if rank.id() == 2 {
//!         std::future::pending::<()>().await;
//!     }
//!     group.commit(async |group| group.all_reduce([1u32], Sum).await).await
//! })?;
//! assert_eq!(sums, [[2], [2]]);
//! # Ok::<(), conga::Error>(())
//! ```

use std::sync::Arc;

use conga_actors::Node;
use futures::future::join_all;

use crate::local_job::LocalJob;
use crate::supervision::relay;
use crate::{Error, Rank, Result};

fn job_of(rank: &Rank) -> Result<&LocalJob> {
    rank.local_job.as_deref().ok_or_else(|| Error::invalid("faults need a rank from `conga::local` or `start_local`"))
}

/// Gives the rank with this `id`, unless it is gone, and the other living ranks.
async fn victim_and_others(job: &LocalJob, id: usize) -> Result<(Option<Arc<Node>>, Vec<Arc<Node>>)> {
    let mut nodes = job.nodes().await;
    let size = nodes.len();
    let victim = nodes.get_mut(id).ok_or(Error::NoSuchRank { rank: id, size })?.take();
    Ok((victim, nodes.into_iter().flatten().collect()))
}

async fn until_lost(node: &Node, lost: &Node) {
    // Every rank has a relayer that lives as long as it does, so this monitors the rank.
    if let Ok(peer) = node.peer(lost.id().index()) {
        let _ = peer.monitor(relay::ID).await;
    }
}

/// Ends the rank with this `id` as if its process were killed, and returns once the others have seen it die. It may be
/// the caller's own.
///
/// Its main is dropped, and `local` leaves its result out unless it had returned. A handler that is running goes on to
/// its end, but nobody hears of that.
///
/// # Cancel safety
/// If the future is dropped, the rank may or may not be killed.
pub async fn kill(rank: &Rank, id: usize) -> Result<()> {
    let job = job_of(rank)?;
    let (Some(victim), others) = victim_and_others(job, id).await? else { return Ok(()) };
    job.kill(&victim);
    join_all(others.iter().map(|other| until_lost(other, &victim))).await;
    Ok(())
}

/// Disconnects the rank with this `id` from all others for good, as if the network had failed and `CONGA_TIMEOUT` had
/// passed. It returns once both sides have given up on each other.
///
/// The rank lives on, and keeps its vote. Its calls fail, and if its main returns such an error, so does `local`.
///
/// # Cancel safety
/// If the future is dropped, the rank may or may not be cut off.
pub async fn cut_off(rank: &Rank, id: usize) -> Result<()> {
    let (Some(victim), others) = victim_and_others(job_of(rank)?, id).await? else { return Ok(()) };
    // The others go first. Otherwise the victim could report the ranks that it has lost to one that still listens.
    for other in &others {
        other.give_up_for_test(victim.id());
    }
    for other in &others {
        victim.give_up_for_test(other.id());
    }
    join_all(others.iter().flat_map(|other| [until_lost(other, &victim), until_lost(&victim, other)])).await;
    Ok(())
}
