//! One rank's part in `Mesh::tell_all`. It splits the recipients into at most four branches, and sends the message to
//! the first rank of each, whose relayer does the same for the rest of its branch.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use conga_actors::Node;
use conga_actors::messages::{Answer, Request};
use conga_core::NodeId;
use conga_transport::waits::Timer;

use super::relay::{ID, Miss, Recipient, Relay, Relayer};
use crate::{Error, Priority, Remote, RemoteActor, Reply, Result};

const BRANCHES: usize = 4;

struct Branch {
    request: Request,
    timer: Timer,
    recipients: Vec<Recipient>,
}

impl Branch {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Vec<Miss>>> {
        let describe = |NodeId(rank)| format!("telling a mesh's actors on rank {rank} and the ranks below it");
        self.request.poll_within(&mut self.timer, context, describe).map(|answer| {
            match answer.map_err(|error| *error)? {
                Answer::Reply(bytes, _) => Reply::<Vec<Miss>>::new(bytes, self.request.peer().clone())?.decode(),
                _ => Err(Error::malformed("an ask was answered with no reply")),
            }
        })
    }
}

/// Resolves to the actors that may not have handled the message, once all others have.
pub(super) struct Branches {
    node: Arc<Node>,
    priority: Priority,
    open: Vec<Branch>,
    misses: Vec<Miss>,
    /// Set to the message's name at the root of the tree, where a user holds this future. Dropping it there must not
    /// lose a copy in silence.
    pub report_on_drop: Option<&'static str>,
}

impl Branches {
    /// Leaves out the ranks that are known to be lost.
    pub fn send(node: &Arc<Node>, relay: &Relay, recipients: &[Recipient], deadline: Option<Duration>) -> Self {
        let (mut ranks, mut open, mut misses) = (Vec::new(), Vec::new(), Vec::new());
        for of_rank in recipients.chunk_by(|one, other| one.rank == other.rank) {
            match node.loss_of(of_rank[0].rank as usize) {
                Some(error) => misses.extend(of_rank.iter().map(|each| each.missed(&error))),
                None => ranks.push(of_rank),
            }
        }
        for branch in ranks.chunks(ranks.len().div_ceil(BRANCHES).max(1)) {
            let branch = Relay { archive: relay.archive.clone(), recipients: branch.concat(), ..*relay };
            match ask_relayer(node, &branch) {
                Ok(request) => {
                    open.push(Branch { request, timer: node.waits.timer(deadline), recipients: branch.recipients })
                }
                Err(error) => misses.extend(branch.recipients.iter().map(|each| each.missed(&error))),
            }
        }
        Self { node: node.clone(), priority: relay.priority(), open, misses, report_on_drop: None }
    }

    /// Treats the copies as dropped tells: those that wait for credit are taken back, the others go on, and a flush of
    /// each actor waits for its copy and reports its loss.
    fn abandon(&mut self, message: &'static str) {
        let (node, priority, mut detours, mut open) = (self.node.clone(), self.priority, Vec::new(), Vec::new());
        for mut branch in std::mem::take(&mut self.open) {
            let is_withdrawn = branch.request.withdraw();
            for to in branch.recipients.iter().map(Recipient::address) {
                match node.peer(to.node.index()) {
                    Ok(peer) if is_withdrawn => peer.note_withdrawal(&to, priority),
                    Ok(peer) => detours.push(peer.detour(&to, priority)),
                    Err(_) => {}
                }
            }
            if is_withdrawn {
                conga_transport::alert!("{}", branch.recipients[0].address().withdrawal());
            } else {
                open.push(Branch { timer: Timer::default(), ..branch });
            }
        }
        report(&node, priority, message, std::mem::take(&mut self.misses));
        if open.is_empty() {
            return;
        }
        let rest = Self { node: node.clone(), priority, open, misses: Vec::new(), report_on_drop: None };
        self.node.messenger.arbiter.spawn(async move {
            report(&node, priority, message, rest.await);
            drop(detours);
        });
    }
}

fn ask_relayer(node: &Arc<Node>, branch: &Relay) -> Result<Request> {
    let mut relayer = Remote::<Relayer>::at(node, branch.recipients[0].rank as usize, ID, Relayer::NAME)?;
    relayer.priority = branch.priority();
    relayer.send_ask(branch).map_err(|error| *error)
}

fn report(node: &Arc<Node>, priority: Priority, message: &'static str, misses: Vec<Miss>) {
    for Miss { recipient, cause } in misses {
        let rank = recipient.rank as usize;
        if let Ok(peer) = node.peer(rank) {
            peer.note_loss(&recipient.address(), priority, Error::Undelivered { message, ranks: vec![rank], cause });
        }
    }
}

impl Future for Branches {
    type Output = Vec<Miss>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Vec<Miss>> {
        let Self { open, misses, .. } = self.get_mut();
        open.retain_mut(|branch| {
            match branch.poll(context) {
                Poll::Pending => return true,
                Poll::Ready(Ok(missed)) => misses.extend(missed),
                // It is not sent again, since some of the branch may have it.
                Poll::Ready(Err(error)) => misses.extend(branch.recipients.iter().map(|each| each.missed(&error))),
            }
            false
        });
        if open.is_empty() { Poll::Ready(std::mem::take(misses)) } else { Poll::Pending }
    }
}

impl Drop for Branches {
    fn drop(&mut self) {
        if let Some(message) = self.report_on_drop.filter(|_| !self.open.is_empty() || !self.misses.is_empty()) {
            self.abandon(message);
        }
    }
}
