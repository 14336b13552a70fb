//! A rank's clients. Each keeps a membership connection to it, which carries news of the job and shows that both are
//! alive.
//!
//! No other rank hears of a client, and each rank numbers its own. A number is never used again, so a late call from a
//! client that was given up on is dropped.

use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use actix::Recipient;
use conga_core::wire::{Loss, Membership as Wire};
use conga_core::{Departure, NodeId};
use quinn::Connection;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::Command;
use super::channel::{Channel, close};

#[derive(Default)]
pub(super) struct Clients {
    connected: HashMap<NodeId, (Connection, UnboundedSender<Wire>)>,
    so_far: u32,
}

impl Clients {
    /// `None` if the numbers have run out.
    pub fn serve(
        &mut self,
        channel: Channel,
        welcome: impl FnOnce(NodeId) -> Wire,
        (silence, actor): (Option<Duration>, Recipient<Command>),
    ) -> Option<NodeId> {
        let (id, (outbox, queued)) = (NodeId(NodeId::CLIENT.0.checked_add(self.so_far + 1)?), unbounded_channel());
        self.so_far += 1;
        let _ = outbox.send(welcome(id));
        self.connected.insert(id, (channel.connection.clone(), outbox.clone()));
        actix::spawn(async move {
            let how = channel.converse((outbox, queued), (silence, &Cell::new(0)), drop).await;
            actor.do_send(Command::Lost(Loss::unproven(id, how)));
        });
        Some(id)
    }

    pub fn inform(&self, news: impl Fn() -> Wire) {
        self.connected.values().for_each(|(_, outbox)| drop(outbox.send(news())));
    }

    /// Returns whether it was still connected.
    pub fn dismiss(&mut self, id: NodeId, how: &Departure) -> bool {
        let Some((connection, _)) = self.connected.remove(&id) else { return false };
        close(&connection, &Departure::dismissal(how));
        true
    }
}
