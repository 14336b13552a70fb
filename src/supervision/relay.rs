//! The actor on every rank that passes a mesh's messages down their tree.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use actix::{Actor, Context, Handler, ResponseFuture};
use conga_actors::Node;
use conga_actors::messages::Registry;
use conga_core::NodeId;
use conga_core::credit::message_cost;
use conga_core::limits::FLOW_CREDIT;
use conga_core::outbox::{Address, Envelope, MessageType};
use conga_transport::Body;
use futures::FutureExt;
use futures::future::{join, join_all};

use super::branches::Branches;
use crate::message::hosting;
use crate::message::inbox::Inbox;
use crate::{Attachment, Error, Incoming, Priority, Remote, RemoteActor, Result};

/// Every rank's relayer has this actor id, so that it needs no look-up.
pub(crate) const ID: u64 = 1;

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

    pub fn address(&self) -> Address {
        Address { node: NodeId(self.rank), id: self.id, name: self.name.as_str().into() }
    }

    pub fn missed(&self, error: &Error) -> Miss {
        Miss { recipient: self.clone(), cause: error.to_string() }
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
    pub fn priority(&self) -> Priority {
        Priority::from_repr(self.priority).unwrap_or(Priority::Realtime)
    }
}

/// An actor that may not have handled the message.
#[conga::message]
pub(super) struct Miss {
    pub recipient: Recipient,
    pub cause: String,
}

pub(super) struct Relayer {
    node: Arc<Node>,
    /// For each mesh, the credit cost of its messages that are not yet handled everywhere below this rank. A mesh is
    /// known by its sender's rank and the id of its first actor here.
    unfinished: Rc<RefCell<HashMap<(u32, u64), usize>>>,
}

impl Actor for Relayer {
    type Context = Context<Self>;
}

conga::remote!(Relayer: Relay);

pub(crate) fn start(node: &Arc<Node>) {
    let (mailbox, its_node) = (Registry::register_as(&node.messenger, ID, Relayer::NAME), node.clone());
    let create = |_: &mut _| Relayer { node: its_node, unfinished: Rc::default() };
    hosting::start(node, Inbox::new(mailbox, true), create).expect("it needs no thread");
}

impl Handler<Incoming<Relay>> for Relayer {
    type Result = ResponseFuture<Vec<Miss>>;

    fn handle(&mut self, incoming: Incoming<Relay>, _: &mut Context<Self>) -> Self::Result {
        let (node, relay) = (&self.node, incoming.decode().expect("it is plain data"));
        let (own, others): (Vec<_>, Vec<_>) =
            relay.recipients.iter().cloned().partition(|each| each.rank == node.id().0);
        let passed = Branches::send(node, &relay, &others, None);
        let delivered = join_all(own.into_iter().map(|recipient| {
            let handled = deliver(node, &relay, &recipient);
            async move { async { handled?.await }.await.err().map(|error| recipient.missed(&error)) }
        }));

        // Keeping `incoming` keeps its sender's credit, which all meshes share. So that one slow mesh does not stall
        // the others at once, keep it only when this mesh has more than the largest usual credit unfinished.
        let mesh = (relay.origin, relay.recipients.first().map_or(0, |first| first.id));
        let (unfinished, cost) = (self.unfinished.clone(), message_cost(relay.archive.len()));
        let before = *unfinished.borrow_mut().entry(mesh).or_default();
        unfinished.borrow_mut().insert(mesh, before + cost);
        let credit = (before > 0 && before + cost > FLOW_CREDIT.1).then_some(incoming);
        Box::pin(join(passed, delivered).map(move |(far, near)| {
            drop(credit);
            let mut unfinished = unfinished.borrow_mut();
            if let Some(left) = unfinished.remove(&mesh).map(|all| all - cost).filter(|left| *left > 0) {
                unfinished.insert(mesh, left);
            }
            far.into_iter().chain(near.into_iter().flatten()).collect()
        }))
    }
}

fn deliver(node: &Arc<Node>, relay: &Relay, recipient: &Recipient) -> Result<impl Future<Output = Result<()>> + use<>> {
    let (own, to) = (node.peer(node.id().index())?, recipient.address());
    let (message, origin) =
        (MessageType { name: "message", fingerprint: relay.fingerprint }, Some(NodeId(relay.origin)));
    let envelope = Envelope { to: &to, priority: relay.priority(), message, origin, is_cancellable: false };
    let request = own.ask(envelope, &mut Body::Borrowed(&relay.archive)).map_err(|error| *error)?;
    let (handled, origin) = (request.map(|answer| answer.map(drop).map_err(|error| *error)), relay.origin);
    Ok(node.waits.watch(None, handled, move || format!("relaying rank {origin}'s `tell_all` to actor {:?}", to.name)))
}
