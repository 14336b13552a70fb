//! The window actor, which acts on the loss of a rank: it fails the operations on it, and repairs the locks that it
//! held.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use actix::prelude::*;
use conga_core::openings::Owner;
use conga_core::{Departure, Error, NodeId};
use conga_transport::Link;

use super::Windows;
use super::queue::OperationQueue;
use crate::services::{News, PeerEvent};

/// How long a neighbour that is lost may keep its locks before their waiters fail.
const DYING_TIME: Duration = Duration::from_secs(1);

pub(super) struct WindowActor {
    windows: Arc<Windows>,
    /// The queues of lost ranks that may be alive, and so may still act on what was sent to them.
    unproven: HashMap<NodeId, Arc<OperationQueue>>,
}

impl Actor for WindowActor {
    type Context = Context<Self>;
}

impl WindowActor {
    pub fn new(windows: Arc<Windows>) -> Self {
        Self { windows, unproven: HashMap::new() }
    }

    fn lose(&mut self, link: &Link, how: Departure, context: &mut Context<Self>) {
        let (windows, id) = (&self.windows, link.id);
        let mut table = windows.table.lock();
        table.lost.insert(id, how.clone());
        table.openings.forget(Owner::Pair(id));
        let (queue, inbox) = (table.queues.remove(&id), table.inboxes.remove(&id));
        drop(table);
        if let Some(inbox) = inbox {
            windows.services.worker.exclusively(|| inbox.close());
        }
        // Only a neighbour can still touch the locks if it resumes. Any other lost rank's locks are released at once.
        if link.maps_our_memory() {
            context.run_later(DYING_TIME, move |actor, _| actor.windows.mark_stuck(id));
        }
        let has_ended = how.is_orderly() || matches!(how, Departure::Failed(_) | Departure::Died);
        if let Some(queue) = queue {
            windows.cut(&queue, &Error::RankLost { rank: id.index(), how });
            self.unproven.insert(id, queue);
        }
        windows.close_without(id);
        if has_ended {
            self.ended(id);
        }
    }

    fn ended(&mut self, id: NodeId) {
        if let Some(queue) = self.unproven.remove(&id) {
            queue.release_kept();
        }
    }
}

impl Handler<News> for WindowActor {
    type Result = ();

    fn handle(&mut self, News(link, event): News, context: &mut Context<Self>) {
        match event {
            PeerEvent::Opened => {}
            PeerEvent::Lost(how) => self.lose(&link, how, context),
            PeerEvent::Ended => self.ended(link.id),
            PeerEvent::Released => self.windows.reap(link.id),
        }
    }
}
