//! The scheduler: what goes out next. An uncontended send writes straight to its lane through the peer's
//! [`Outbox`]; the actor takes over whatever has to wait.

mod abandoned;
mod answers;
mod backlog;
mod flow;
mod flows;
mod outbox;
mod queues;
mod sends;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use abandoned::Detour;
use actix::prelude::*;
pub use answers::Answer;
use conga_core::NodeId;
pub(crate) use flow::FlowKey;
pub use flow::{Address, MessageType};
pub use outbox::Envelope;
pub(crate) use outbox::{Outbox, Ticket};
pub use sends::{Admission, Request, flushing};

use crate::Node;
use crate::poller::Poller;

const TICK: Duration = Duration::from_secs(1);

/// Ticks for which a free block keeps its pages.
const IDLE_TICKS: u8 = 2;

pub(crate) struct Scheduler {
    pub node: Arc<Node>,
    /// Opens the link to a peer.
    pub dial: Box<dyn Fn(NodeId)>,
    pub poller: Rc<Poller>,
}

impl Scheduler {
    fn tick(&mut self) {
        let node = &self.node;
        for peer in node.known_peers() {
            peer.drive_quietly(Outbox::tick);
        }
        node.publish_metrics();
        node.memory.arena.trim(IDLE_TICKS);
    }
}

impl Actor for Scheduler {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(TICK, |scheduler, _| scheduler.tick());
        // A task of its own, since every wake of an actor polls all its futures.
        actix::spawn(self.poller.clone().run());
    }
}

/// Frames wait for a link to this peer.
pub(crate) struct Open(pub NodeId);

messages!(Open);

impl Handler<Open> for Scheduler {
    type Result = ();

    fn handle(&mut self, Open(peer): Open, _: &mut Context<Self>) {
        (self.dial)(peer);
    }
}
