//! Sends whose futures were dropped. Their losses go to the actor's flow, so that a flush or shutdown reports them.

use std::sync::Arc;

use conga_core::Error;
use conga_core::outbox::Address;
use conga_core::wire::Priority;

use super::Peer;

/// A message that is on its way to an actor through other ranks. Later flushes of that actor wait until this is
/// dropped.
pub struct Detour {
    peer: Arc<Peer>,
    actor: u64,
    priority: Priority,
    number: u64,
}

impl Drop for Detour {
    fn drop(&mut self) {
        self.peer.outbox.lock().end_detour((self.actor, self.priority), self.number);
    }
}

impl Peer {
    pub fn note_loss(&self, to: &Address, priority: Priority, loss: Error) {
        self.outbox.lock().note_loss(to, priority, loss);
    }

    pub fn note_withdrawal(&self, to: &Address, priority: Priority) {
        self.outbox.lock().note_withdrawal(to, priority);
    }

    pub fn detour(self: &Arc<Self>, to: &Address, priority: Priority) -> Detour {
        let number = self.outbox.lock().begin_detour(to, priority);
        Detour { peer: self.clone(), actor: to.id, priority, number }
    }
}
