//! A membership actor's connections in the simulated network.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::Arc;

use actix::Addr;
use conga_core::wire::{Loss, Member, Membership as Wire};
use conga_core::{Departure, NodeId};
use futures::future::LocalBoxFuture;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;

use super::network::{Network, Packet};
use crate::membership::{Command, Joined, Lobby, MembershipActor, MembershipNetwork, Received};

#[derive(Clone)]
pub(super) struct SimulatedMembership {
    me: NodeId,
    network: Network,
    lobby: Arc<Lobby>,
    hosts: Rc<RefCell<Vec<u32>>>,
    contacts: Rc<RefCell<BTreeSet<NodeId>>>,
    dismissed: Rc<RefCell<BTreeMap<NodeId, Departure>>>,
}

impl SimulatedMembership {
    pub fn new(joined: &Joined, network: Network, lobby: Arc<Lobby>) -> Self {
        let hosts = Rc::new(RefCell::new(joined.members.iter().map(|member| member.host).collect()));
        Self { me: joined.me, network, lobby, hosts, contacts: Rc::default(), dismissed: Rc::default() }
    }

    pub async fn read(self, mut packets: UnboundedReceiver<(NodeId, Packet)>, actor: Addr<MembershipActor>) {
        while let Some((from, packet)) = packets.recv().await {
            match packet {
                Packet::Membership(message) if self.accepts(from) => actor.do_send(Received(from, message)),
                Packet::Closed(how, None) => actor.do_send(Command::Check(from, how)),
                Packet::Closed(how, proof) => actor.do_send(Command::Lost(Loss { id: from, how, proof })),
                Packet::Ended(how, culprit) => {
                    if let Some(culprit) = culprit {
                        actor.do_send(Received(from, Wire::Lost(culprit)));
                    }
                    let proof = Some(self.network.read_note(from, self.me));
                    actor.do_send(Command::Lost(Loss { id: from, how, proof }));
                }
                _ => {}
            }
        }
    }

    /// A rank that was given up on is told so in place of being heard.
    fn accepts(&self, from: NodeId) -> bool {
        let is_new = self.contacts.borrow_mut().insert(from);
        let Some(parting) = self.dismissed.borrow().get(&from).cloned() else { return true };
        if is_new {
            self.network.post(self.me, from, Packet::Closed(parting, None));
        }
        false
    }
}

impl MembershipNetwork for SimulatedMembership {
    fn send(&self, to: NodeId, message: Wire) {
        self.contacts.borrow_mut().insert(to);
        self.network.post(self.me, to, Packet::Membership(message));
    }

    fn route(&self, _: NodeId, answer: oneshot::Sender<IpAddr>) {
        let _ = answer.send(Ipv4Addr::UNSPECIFIED.into());
    }

    fn watch_exit(&self, id: NodeId) {
        self.network.watch_exit(self.me, id);
    }

    fn record(&self, outvoted: &BTreeSet<NodeId>) -> bool {
        let hosts = self.hosts.borrow();
        for (id, _) in (0..).zip(hosts.iter()).filter(|(_, host)| **host == hosts[self.me.index()]) {
            self.network.leave_note(self.me, NodeId(id), outvoted.iter().copied().collect());
        }
        true
    }

    fn admit(&self, member: Arc<Member>) {
        self.hosts.borrow_mut().push(member.host);
    }

    fn welcome(&self, id: NodeId, exit_watch: u128, welcome: &dyn Fn() -> Wire) {
        if self.lobby.remove(exit_watch).is_some() {
            self.send(id, welcome());
        }
    }

    fn dismiss(&self, id: NodeId, how: &Departure) {
        self.dismissed.borrow_mut().insert(id, Departure::dismissal(how));
        if self.contacts.borrow().contains(&id) {
            self.network.post(self.me, id, Packet::Closed(Departure::dismissal(how), None));
        }
    }

    fn close(&self, how: Departure, culprit: Option<Loss>, outvoted: Vec<NodeId>) -> LocalBoxFuture<'static, ()> {
        let proof = matches!(how, Departure::Failed(_)).then_some(outvoted);
        for id in self.contacts.take().into_iter().filter(|id| !self.dismissed.borrow().contains_key(id)) {
            self.network.post(self.me, id, Packet::Closed(how.clone(), proof.clone()));
        }
        self.network.end_exit_watch(self.me, &how, &culprit);
        Box::pin(async {})
    }
}
