//! The receiver's accounts with one peer: credit for its messages, and for the replies sent to it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use bytes::Bytes;
use conga_core::credit::{Grant, message_cost};
use conga_core::limits::REPLY_CREDIT;
use conga_core::wire::{Control, Header, Kind, Priority};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Letter, Mailbox};
use crate::lanes::Body;
use crate::{Node, Peer};

/// One peer's messages to one actor at one priority.
pub(super) struct InFlow {
    pub peer: Arc<Peer>,
    pub mailbox: Arc<Mailbox>,
    pub priority: Priority,
    pub grant: Grant,
}

impl InFlow {
    pub fn give_credit(&self, bytes: usize) {
        let header = Header::new(Kind::Credit, Priority::Critical, self.mailbox.id, bytes as u64, self.priority as u64);
        self.peer.send(header, Body::EMPTY);
    }
}

impl Drop for InFlow {
    fn drop(&mut self) {
        if let Some(node) = self.peer.node.upgrade() {
            self.grant.close(&node.credit_pool);
        }
    }
}

#[derive(Default)]
pub(crate) struct Inbound {
    flows: Mutex<FxHashMap<(u64, Priority), Arc<InFlow>>>,
    /// The cost of replies sent to the peer that it has not taken in.
    replies_out: AtomicUsize,
    /// The cost of the peer's replies that it has not been told were taken in.
    replies_in: AtomicUsize,
    /// Mailboxes that hold the peer's asks back.
    held_back: Mutex<Vec<Waker>>,
}

impl Inbound {
    #[inline]
    pub(super) fn sent_reply(&self, bytes: usize) {
        self.replies_out.fetch_add(message_cost(bytes), Relaxed);
    }

    #[inline]
    pub(super) fn is_congested(&self) -> bool {
        self.replies_out.load(Relaxed) > REPLY_CREDIT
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
        let _ = self.replies_out.fetch_update(Relaxed, Relaxed, |out| Some(out.saturating_sub(cost as usize)));
        self.held_back.lock().drain(..).for_each(Waker::wake);
    }

    pub(super) fn forget(&self, actor: u64) {
        self.flows.lock().retain(|(id, _), _| *id != actor);
    }

    pub fn close(&self) {
        self.flows.lock().clear();
        self.replies_taken(u64::MAX);
    }
}

impl Peer {
    /// Runs only on the rank's thread.
    #[inline]
    pub(crate) fn took_reply(&self, bytes: usize) {
        let owed = self.inbound.replies_in.load(Relaxed) + message_cost(bytes);
        let due = owed >= REPLY_CREDIT / 4;
        self.inbound.replies_in.store(if due { 0 } else { owed }, Relaxed);
        if due {
            self.send(Header::new(Kind::ReplyCredit, Priority::Critical, 0, owed as u64, 0), Body::EMPTY);
        }
    }
}

#[inline]
pub(crate) fn deliver(node: &Node, peer: &Arc<Peer>, header: &Header, body: Bytes) {
    let key = (header.target, header.priority);
    let known = peer.inbound.flows.lock().get(&key).cloned();
    let flow = known.or_else(|| {
        let (mailbox, grant) = (node.registry.mailbox(header.target)?, Grant::default());
        let flow = Arc::new(InFlow { peer: peer.clone(), mailbox, priority: header.priority, grant });
        peer.inbound.flows.lock().insert(key, flow.clone());
        Some(flow)
    });
    let Some(flow) = flow else {
        let (actor, why) = (header.target, node.registry.fate(header.target));
        let answer = match header.kind {
            Kind::Flush => Control::Flushed { actor, tells: header.tag, token: header.token },
            kind => Control::Refused { actor, token: (kind == Kind::Ask).then_some(header.token), fingerprint: 0, why },
        };
        return peer.control(header.priority, &answer);
    };
    if header.kind != Kind::Flush
        && let Some(more) = flow.grant.arrive(message_cost(body.len()), &node.credit_pool)
    {
        flow.give_credit(more);
    }
    flow.mailbox.push(Letter::new(flow.clone(), header, body));
}
