//! A membership actor's connections in the simulated network.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;

use conga_core::wire::{Loss, Member, Membership as Wire};
use conga_core::{Departure, NodeId};
use futures::future::LocalBoxFuture;
use tokio::sync::oneshot;

use super::network::{Network, Packet};
use crate::membership::Wires;

#[derive(Clone)]
pub(super) struct Wiring {
    me: NodeId,
    network: Network,
    contacts: Rc<RefCell<BTreeSet<NodeId>>>,
    dismissed: Rc<RefCell<BTreeMap<NodeId, Departure>>>,
}

impl Wiring {
    pub fn new(me: NodeId, network: Network) -> Self {
        Self { me, network, contacts: Rc::default(), dismissed: Rc::default() }
    }

    /// A rank that was given up on is told so in place of being heard.
    pub fn accepts(&self, from: NodeId) -> bool {
        let (is_new, parting) = (self.contacts.borrow_mut().insert(from), self.dismissed.borrow().get(&from).cloned());
        parting
            .clone()
            .filter(|_| is_new)
            .into_iter()
            .for_each(|how| self.network.post(self.me, from, Packet::Closed(how)));
        parting.is_none()
    }
}

impl Wires for Wiring {
    fn send(&self, to: NodeId, message: Wire) {
        self.contacts.borrow_mut().insert(to);
        self.network.post(self.me, to, Packet::Word(message));
    }

    fn route(&self, _: NodeId, answer: oneshot::Sender<IpAddr>) {
        let _ = answer.send(Ipv4Addr::UNSPECIFIED.into());
    }

    fn attend(&self, id: NodeId) {
        self.network.attend(self.me, id);
    }

    fn record(&self, outvoted: &BTreeSet<NodeId>) -> bool {
        self.network.record(self.me, outvoted.iter().copied().collect());
        true
    }

    fn admit(&self, _: Arc<Member>) {
        unreachable!("no process applies to a simulated job");
    }

    fn welcome(&self, _: NodeId, _: u128, _: &dyn Fn() -> Wire) {
        unreachable!("no process applies to a simulated job");
    }

    fn dismiss(&self, id: NodeId, how: &Departure) {
        self.dismissed.borrow_mut().insert(id, Departure::dismissal(how));
        if self.contacts.borrow().contains(&id) {
            self.network.post(self.me, id, Packet::Closed(Departure::dismissal(how)));
        }
    }

    fn close(&self, how: Departure, _: Option<Loss>, _: Vec<NodeId>) -> LocalBoxFuture<'static, ()> {
        let dismissed = self.dismissed.borrow();
        self.network.depart(
            self.me,
            Some(how),
            self.contacts.take().into_iter().filter(|id| !dismissed.contains_key(id)),
        );
        Box::pin(async {})
    }
}
