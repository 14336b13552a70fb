//! What all of a rank's protocols use.

use std::ops::Deref;
use std::sync::Arc;

use conga_core::journal::Journal;
use conga_core::selection::Costs;
use conga_core::wire::Loss;
use conga_core::{Departure, NodeId};
use conga_transport::{Link, Transport};
use parking_lot::Mutex;

use crate::device::Devices;
use crate::membership::{Command, Membership};
use crate::trace::Tracer;

/// It knows none of the protocols.
pub struct Services {
    pub transport: Arc<Transport>,
    pub devices: Devices,
    pub tracer: Option<Arc<Tracer>>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) membership: Membership,
    /// What rank 0 published, unless it was lost before every survivor had that.
    pub(crate) agreed_costs: Mutex<Option<Costs>>,
}

impl Services {
    /// A [witness's](crate::Witness) word. It counts only if that member has this exit watch, and so is of the same
    /// job.
    pub fn hear_witness(&self, exit_watch: u128, loss: Loss) {
        self.membership.command(Command::Witnessed(exit_watch, loss));
    }

    /// For a peer that has broken a protocol, or that this rank cannot go on with.
    pub(crate) fn give_up_on(&self, peer: NodeId, how: Departure) {
        self.membership.command(Command::Lost(Loss::unproven(peer, how)));
    }
}

impl Deref for Services {
    type Target = Transport;

    #[inline]
    fn deref(&self) -> &Transport {
        &self.transport
    }
}

/// What the protocols' actors hear of a peer.
#[derive(Clone)]
pub(crate) struct News(pub Arc<Link>, pub PeerEvent);

#[derive(Clone)]
pub(crate) enum PeerEvent {
    /// Its link has opened.
    Opened,
    /// Its link has closed. It comes once.
    Lost(Departure),
    /// It was lost with no proof, and has since been seen to end.
    Ended,
    /// It is lost, and can no longer touch this rank's memory.
    Released,
}

messages!(News);
