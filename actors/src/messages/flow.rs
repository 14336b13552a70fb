//! The receiver's side of one peer's messages to one actor at one priority, and the pool that credits them.

use std::sync::{Arc, Weak};

use conga_core::credit::{Appeal, Credit, Grant, Pool, message_cost};
use conga_core::memory::MemoryKind;
use conga_core::wire::{Control, Header, Kind, Priority};
use conga_core::{Error, Result};
use parking_lot::Mutex;

use super::{BriefLock, Mailbox};
use crate::lanes::{Body, TINY_BYTES};
use crate::{Peer, Settings};

/// Locked before any grant.
pub(crate) struct CreditPool(Mutex<Pool<Weak<InFlow>>>);

impl CreditPool {
    pub fn new(settings: &Settings) -> Self {
        Self(Mutex::new(Pool::new(settings.budgets.queues, settings.limits.message_bytes)))
    }
}

pub(super) struct InFlow {
    pub peer: Arc<Peer>,
    pub mailbox: Arc<Mailbox>,
    pub priority: Priority,
    grant: BriefLock<Grant>,
}

impl InFlow {
    pub fn new(peer: Arc<Peer>, mailbox: Arc<Mailbox>, priority: Priority) -> Self {
        // What is still on its way to a stopped actor was sent on credit that its closed flow had given.
        let grant = if mailbox.fate().is_some() { Grant::closed() } else { Grant::default() };
        Self { peer, mailbox, priority, grant: BriefLock::new(grant) }
    }

    #[inline(always)]
    pub fn arrive(&self, bytes: usize, memory: MemoryKind) -> Result<()> {
        if !self.grant.lock().arrive(message_cost(bytes)) {
            return Err(Error::malformed("a message came without credit"));
        }
        if bytes > TINY_BYTES {
            self.peer.memory.queues.add(memory, memory.aligned(bytes));
        }
        Ok(())
    }

    #[inline]
    pub fn release(self: &Arc<Self>, bytes: usize, memory: MemoryKind) {
        if bytes > TINY_BYTES {
            self.peer.memory.queues.subtract(memory, memory.aligned(bytes));
        }
        if self.grant.lock().release(message_cost(bytes)) {
            self.settle(|_, _| {});
        }
    }

    pub fn hear(self: &Arc<Self>, appeal: Appeal) {
        self.settle(|grant, pool| grant.hear(appeal, pool));
    }

    /// The actor or the peer is gone.
    pub fn close(self: &Arc<Self>) {
        self.settle(Grant::close);
        if let Some(why) = self.mailbox.fate() {
            self.peer.control(self.priority, &Control::Gone { actor: self.mailbox.id, why });
        }
    }

    fn settle(self: &Arc<Self>, change: impl FnOnce(&mut Grant, &mut Pool<Weak<Self>>)) {
        let Some(node) = self.peer.node() else { return };
        let pool = &mut *node.credit_pool.0.lock();
        let mut grant = self.grant.lock();
        change(&mut grant, pool);
        self.tell(grant.settle(pool, || Arc::downgrade(self)));
        drop(grant);
        while let Some((waiter, bytes)) = pool.serve() {
            let Some(flow) = waiter.upgrade() else {
                Grant::default().receive(bytes, pool);
                continue;
            };
            let mut grant = flow.grant.lock();
            flow.tell(grant.receive(bytes, pool));
            flow.tell(grant.settle(pool, || waiter));
        }
    }

    fn tell(&self, credit: Credit) {
        if credit != Credit::default() {
            let token = (credit.widened << 8) as u64 | self.priority as u64;
            let header = Header::new(Kind::Credit, Priority::Critical, self.mailbox.id, credit.read as u64, token);
            self.peer.send(header, Body::EMPTY);
        }
    }
}
