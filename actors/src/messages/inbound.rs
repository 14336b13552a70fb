//! The receiver's accounts with one peer: credit for its messages, and for the replies sent to it.

use std::sync::Arc;
use std::task::Waker;

use conga_core::credit::{CreditRequest, message_cost};
use conga_core::limits::REPLY_CREDIT;
use conga_core::numbered::Numbered;
use conga_core::wire::{Control, Header, Kind, Priority};
use conga_core::{Error, Result};
use conga_transport::{Body, CreditCounter};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::flow::InFlow;
use super::{BriefLock, Demand, Letter, Messenger, Peer};

type Flows = [Option<Arc<InFlow>>; Priority::ALL.len()];

#[derive(Default)]
pub(crate) struct Inbound {
    /// By actor and priority. Locked before a mailbox.
    flows: BriefLock<Numbered<Flows>>,
    replies: CreditCounter<REPLY_CREDIT>,
    /// Mailboxes that hold the peer's asks back.
    held_back: Mutex<Vec<Waker>>,
    /// The unanswered asks that may be cancelled, by their tokens.
    demands: BriefLock<FxHashMap<u64, Arc<Demand>>>,
}

impl Inbound {
    #[inline]
    pub(super) fn sent_reply(&self, bytes: usize) {
        self.replies.spend_shared(message_cost(bytes));
    }

    #[inline]
    pub(super) fn is_congested(&self) -> bool {
        !self.replies.has_room()
    }

    /// Whether the peer can take more replies. If not, `waker` hears when it can.
    pub(super) fn poll_room(&self, waker: &Waker) -> bool {
        let mut held_back = self.held_back.lock();
        let congested = self.is_congested();
        if congested && !held_back.iter().any(|known| known.will_wake(waker)) {
            held_back.push(waker.clone());
        }
        !congested
    }

    pub fn replies_taken(&self, cost: u64) {
        self.replies.refund(cost);
        self.held_back.lock().drain(..).for_each(Waker::wake);
    }

    #[inline(never)]
    pub(super) fn open_demand(&self, token: u64) -> Arc<Demand> {
        let demand = Arc::<Demand>::default();
        self.demands.lock().insert(token, demand.clone());
        demand
    }

    pub(super) fn demand(&self, token: u64) -> Option<Arc<Demand>> {
        self.demands.lock().get(&token).cloned()
    }

    pub(super) fn close_demand(&self, token: u64) {
        self.demands.lock().remove(&token);
    }

    pub fn count_demands(&self) -> usize {
        self.demands.lock().len()
    }

    pub(super) fn flow(&self, actor: u64, priority: Priority) -> Option<Arc<InFlow>> {
        self.flows.lock().get(actor)?[priority as usize].clone()
    }

    pub(super) fn forget(&self, actor: u64) {
        let flows = self.flows.lock().remove(actor);
        flows.iter().flatten().flatten().for_each(InFlow::close);
    }

    pub fn count_flows(&self) -> usize {
        self.flows.lock().values().flatten().flatten().count()
    }

    pub fn close(&self) {
        let flows = std::mem::take(&mut *self.flows.lock());
        flows.values().flatten().flatten().for_each(InFlow::close);
        self.replies_taken(u64::MAX);
        let demands = std::mem::take(&mut *self.demands.lock());
        demands.values().for_each(|demand| demand.cancel());
    }
}

impl Peer {
    #[inline]
    pub(super) fn took_reply(&self, bytes: usize) {
        if let Some(refund) = self.inbound.replies.release(message_cost(bytes), false) {
            self.send(Header::new(Kind::ReplyCredit, Priority::Critical, 0, refund, 0), Body::EMPTY);
        }
    }
}

/// Fails if the sender went past its credit.
#[inline(always)]
pub(crate) fn deliver(
    messenger: &Messenger,
    peer: &Arc<Peer>,
    header: &Header,
    body: &mut Body<'_>,
) -> Result<(), Box<Error>> {
    let flows = peer.inbound.flows.lock();
    let returned = match flows.get(header.target).and_then(|flows| flows[header.priority as usize].as_ref()) {
        Some(flow) if header.kind != Kind::CreditRequest => Letter::post(flow, header, body)?,
        known => {
            let known = known.cloned();
            drop(flows);
            return deliver_rare(messenger, peer, known, header, body);
        }
    };
    drop(flows);
    if returned.is_some() {
        peer.inbound.forget(header.target);
    }
    Ok(())
}

/// A request for credit, or the first frame of a flow.
#[cold]
fn deliver_rare(
    messenger: &Messenger,
    peer: &Arc<Peer>,
    known: Option<Arc<InFlow>>,
    header: &Header,
    body: &mut Body<'_>,
) -> Result<(), Box<Error>> {
    let flow = known.or_else(|| {
        let flow =
            Arc::new(InFlow::new(messenger, peer.clone(), messenger.registry.mailbox(header.target)?, header.priority));
        peer.inbound.flows.lock().get_or_insert_with(header.target, Flows::default)[header.priority as usize] =
            Some(flow.clone());
        Some(flow)
    });
    match (flow, header.kind) {
        (Some(flow), Kind::CreditRequest) if flow.mailbox.fate().is_none() => {
            flow.hear(CreditRequest { wanted: header.tag as usize, given_up: header.token as usize });
        }
        (None, _) | (_, Kind::CreditRequest) => refuse_for_stopped_actor(messenger, peer, header),
        (Some(flow), _) => {
            if let Some(_returned) = Letter::post(&flow, header, body)? {
                peer.inbound.forget(header.target);
            }
        }
    }
    Ok(())
}

#[cold]
fn refuse_for_stopped_actor(messenger: &Messenger, peer: &Peer, header: &Header) {
    let (actor, why) = (header.target, messenger.registry.fate(header.target));
    let answer = match header.kind {
        Kind::Flush => {
            return peer
                .send(Header::new(Kind::Flushed, header.priority, actor, header.tag, header.token), Body::EMPTY);
        }
        Kind::CreditRequest => Control::Gone { actor, why },
        kind => Control::Refused {
            actor,
            token: (kind == Kind::Ask).then_some(header.token),
            fingerprint: 0,
            why,
            is_unopened: true,
        },
    };
    peer.control(header.priority, &answer);
}
