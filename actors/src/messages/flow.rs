//! The receiver's side of one peer's messages to one actor at one priority, and the pool that credits them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use conga_core::credit::{Credit, CreditRequest, Grant, Pool, message_cost};
use conga_core::mailbox::{Account, Budget, Source};
use conga_core::memory::MemoryKind;
use conga_core::wire::{Control, FlowName, Header, Kind, Priority};
use conga_core::{Error, NodeId, Result};
use conga_transport::{Body, Settings, TINY_BYTES};
use parking_lot::Mutex;

use super::deadlock::{self, Watch};
use super::{BriefLock, Mailbox, Messenger, Peer};

/// What all flows to a rank's actors share.
pub(crate) struct CreditPool {
    /// Locked before any grant.
    pool: Mutex<Pool<Weak<InFlow>>>,
    handlers: Arc<Budget>,
    /// How many searches for deadlocks this rank has begun.
    pub(super) searches: AtomicU64,
}

impl CreditPool {
    pub fn new(settings: &Settings) -> Self {
        let (queues, limits) = (settings.budgets.queues, &settings.limits);
        let pool = Mutex::new(Pool::new(queues, limits));
        Self { pool, handlers: Arc::new(Budget::new(queues, limits)), searches: AtomicU64::new(0) }
    }
}

pub(super) struct InFlow {
    pub peer: Arc<Peer>,
    sender: NodeId,
    pub mailbox: Arc<Mailbox>,
    pub priority: Priority,
    pub handlers: Account,
    pub watch: Watch,
    /// Counts the credits that were sent, and the async handlers that began or ended.
    pub events: AtomicU64,
    grant: BriefLock<Grant>,
}

impl InFlow {
    pub fn new(messenger: &Messenger, peer: Arc<Peer>, mailbox: Arc<Mailbox>, priority: Priority) -> Self {
        // What is still on its way to a stopped actor was sent on credit that its closed flow had given.
        let grant = if mailbox.fate().is_some() { Grant::closed() } else { Grant::default() };
        let (handlers, (watch, events)) = (Account::new(messenger.credit_pool.handlers.clone()), Default::default());
        Self { sender: peer.id, peer, mailbox, priority, handlers, watch, events, grant: BriefLock::new(grant) }
    }

    #[inline]
    pub fn source(&self) -> Source {
        (self.sender, self.priority)
    }

    pub fn name(&self, messenger: &Messenger) -> FlowName {
        FlowName {
            sender: self.peer.id.0,
            receiver: messenger.id().0,
            actor: self.mailbox.id,
            priority: self.priority as u8,
        }
    }

    /// Changes whenever the flow moves.
    pub fn progress(&self) -> (u64, usize) {
        (self.events.load(Relaxed), self.grant.lock().read())
    }

    pub fn is_short(&self) -> bool {
        self.grant.lock().is_short()
    }

    pub fn waits_for_pool(&self) -> bool {
        self.grant.lock().waits_for_pool()
    }

    /// Returns `false` if the pool cannot give that much.
    pub fn overdraw(self: &Arc<Self>, cost: usize) -> bool {
        let mut was_given = true;
        self.settle(|grant, pool| {
            // Settle first, or what was read earlier would count as repaying the overdraft.
            self.tell(grant.settle(pool, || Arc::downgrade(self)));
            match grant.overdraw(cost, pool) {
                Some(credit) => self.tell(credit),
                None => was_given = false,
            }
        });
        was_given
    }

    #[inline(always)]
    pub fn arrive(&self, bytes: usize, memory: MemoryKind) -> Result<(), Box<Error>> {
        if !self.grant.lock().arrive(message_cost(bytes)) {
            return Err(Error::malformed("a message came without credit").into());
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

    pub fn hear(self: &Arc<Self>, request: CreditRequest) {
        self.settle(|grant, pool| {
            grant.path_window = self.peer.window();
            grant.hear(request, pool);
        });
        if self.is_short() {
            deadlock::watch(self);
        }
    }

    /// The actor or the peer is gone.
    pub fn close(self: &Arc<Self>) {
        self.settle(Grant::close);
        if let Some(why) = self.mailbox.fate() {
            self.peer.control(self.priority, &Control::Gone { actor: self.mailbox.id, why });
        }
    }

    #[inline(never)]
    fn settle(self: &Arc<Self>, change: impl FnOnce(&mut Grant, &mut Pool<Weak<Self>>)) {
        let Some(messenger) = self.peer.messenger() else { return };
        let pool = &mut *messenger.credit_pool.pool.lock();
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
            self.events.fetch_add(1, Relaxed);
            let token = (credit.widened << 8) as u64 | self.priority as u64;
            let header = Header::new(Kind::Credit, Priority::Critical, self.mailbox.id, credit.read as u64, token);
            self.peer.send(header, Body::EMPTY);
        }
    }
}
