//! The actor on every rank that passes a mesh's messages down their tree.

use std::sync::Arc;
use std::time::Duration;

use actix::{Actor, Context, Handler, ResponseFuture};
use conga_actors::Node;
use conga_actors::lanes::Body;
use conga_actors::messages::Registry;
use conga_actors::scheduler::{Address, Envelope, MessageType};
use conga_core::NodeId;
use futures::FutureExt;
use futures::future::join_all;

use crate::message::inbox::{self, Inbox};
use crate::{Attachment, Error, Incoming, Priority, Remote, RemoteActor, Result};

/// Every rank's relayer has this id, so none is looked up.
const ID: u64 = 1;
const BRANCHES: usize = 4;

#[conga::message]
#[derive(Clone)]
pub(super) struct Recipient {
    pub rank: u32,
    id: u64,
    name: String,
}

impl Recipient {
    pub fn of<A>(Remote { address, .. }: &Remote<A>) -> Self {
        Self { rank: address.node.0, id: address.id, name: address.name.to_string() }
    }

    fn missed(&self, error: &Error) -> Miss {
        Miss { rank: self.rank, cause: error.to_string() }
    }
}

#[conga::message(reply = Vec<Miss>)]
pub(super) struct Relay {
    pub origin: u32,
    pub priority: u8,
    pub fingerprint: u64,
    pub archive: Attachment,
    /// Sorted by rank.
    pub recipients: Vec<Recipient>,
}

impl Relay {
    fn priority(&self) -> Priority {
        Priority::from_repr(self.priority).unwrap_or(Priority::Realtime)
    }
}

/// An actor that may not have handled the message.
#[conga::message]
pub(super) struct Miss {
    pub rank: u32,
    pub cause: String,
}

struct Relayer(Arc<Node>);

impl Actor for Relayer {
    type Context = Context<Self>;
}

conga::remote!(Relayer: Relay);

pub(crate) fn start(node: &Arc<Node>) {
    let (mailbox, relayer) = (Registry::register_as(node, ID, Relayer::NAME), Relayer(node.clone()));
    inbox::start(node, Inbox { mailbox, owns_actor: true }, |_| relayer);
}

impl Handler<Incoming<Relay>> for Relayer {
    type Result = ResponseFuture<Vec<Miss>>;

    /// The credit goes back at once: trees cross each other, so holding it could leave ranks waiting in a circle.
    fn handle(&mut self, relay: Incoming<Relay>, _: &mut Context<Self>) -> Self::Result {
        let (node, relay) = (&self.0, relay.decode().expect("it is plain data"));
        let (own, others): (Vec<_>, Vec<_>) =
            relay.recipients.iter().cloned().partition(|each| each.rank == node.id().0);
        let passed = pass_on(node, &relay, &others, None);
        let delivered = join_all(own.into_iter().map(|recipient| {
            let handled = deliver(node, &relay, &recipient);
            async move { async { handled?.await }.await.err().map(|error| recipient.missed(&error)) }
        }));
        Box::pin(
            futures::future::join(passed, delivered)
                .map(|(far, near)| far.into_iter().chain(near.into_iter().flatten()).collect()),
        )
    }
}

fn deliver(node: &Arc<Node>, relay: &Relay, recipient: &Recipient) -> Result<impl Future<Output = Result<()>> + use<>> {
    let (own, to) = (
        node.peer(node.id().index())?,
        Address { node: node.id(), id: recipient.id, name: recipient.name.as_str().into() },
    );
    let (message, origin) =
        (MessageType { name: "message", fingerprint: relay.fingerprint }, Some(NodeId(relay.origin)));
    let envelope = Envelope { to: &to, priority: relay.priority(), message, origin };
    let admitted = own.tell(envelope, Body::Borrowed(&relay.archive));
    let (flushed, own, priority) = (own.flush(&to, relay.priority()), own.clone(), relay.priority());
    // A flush reports a loss once, and another relay's may have been first.
    let outcomes = futures::future::join(admitted, flushed);
    Ok(outcomes.map(move |(admitted, handled)| admitted.and(handled).and(own.final_loss(&to, priority))))
}

/// Gives each branch of `recipients` to its first rank, leaving out the ranks that are known to be lost.
pub(super) fn pass_on(
    node: &Arc<Node>,
    relay: &Relay,
    recipients: &[Recipient],
    deadline: Option<Duration>,
) -> impl Future<Output = Vec<Miss>> + Send + use<> {
    let (mut ranks, mut misses) = (Vec::new(), Vec::new());
    for of_rank in recipients.chunk_by(|one, other| one.rank == other.rank) {
        match node.loss_of(of_rank[0].rank as usize) {
            Some(error) => misses.push(of_rank[0].missed(&error)),
            None => ranks.push(of_rank),
        }
    }
    let branches = ranks.chunks(ranks.len().div_ceil(BRANCHES).max(1)).map(|branch| {
        let branch = Relay { archive: relay.archive.clone(), recipients: branch.concat(), ..*relay };
        let relayer = Remote::<Relayer>::at(node, branch.recipients[0].rank as usize, ID, Relayer::NAME);
        let asked = relayer.map(|mut relayer| {
            (relayer.priority, relayer.deadline) = (relay.priority(), deadline);
            relayer.ask(&branch)
        });
        // It is not sent again, since some of the branch may have it.
        async { asked?.await }.map(move |answer| {
            answer.unwrap_or_else(|error| branch.recipients.iter().map(|each| each.missed(&error)).collect())
        })
    });
    join_all(branches).map(|answers| misses.into_iter().chain(answers.into_iter().flatten()).collect())
}
