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

/// The transport, the GPUs and membership of one rank. Nothing here depends on a protocol.
pub struct Services {
    pub transport: Arc<Transport>,
    pub devices: Devices,
    pub tracer: Option<Arc<Tracer>>,
    pub(crate) journal: Arc<Journal>,
    pub(crate) membership: Membership,
    /// The costs that rank 0 measured, by which algorithms are chosen. `None` if it was lost before every survivor had
    /// them.
    pub(crate) agreed_costs: Mutex<Option<Costs>>,
}

impl Services {
    /// Takes a [`Witness`](crate::Witness)'s report that a rank has ended. It counts only if that rank has this exit
    /// watch, which shows that the report is about this job.
    pub fn hear_witness(&self, exit_watch: u128, loss: Loss) {
        self.membership.command(Command::Witnessed(exit_watch, loss));
    }

    /// Declares a peer lost, because it has broken a protocol or this rank cannot go on with it.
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
