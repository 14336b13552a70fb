//! A process on a rank's host that is no rank, but can prove the rank's end to other hosts: its launcher's agent.
//!
//! It follows the rank's exit watch and takes its notes, just as a neighbour does. The rank is told of it before it
//! joins, so it takes part in no decision that the witness could be ignorant of.

use std::io;
use std::pin::pin;

use conga_core::NodeId;
use conga_core::wire::Loss;
use conga_transport::{Key, random};

use super::exit_watch;
use super::network::COLLECT_TIME;
use super::outvoted::Notes;

/// For one rank.
pub struct Witness(Notes);

impl Witness {
    /// Also gives the name for its address.
    pub fn open(key: Key) -> io::Result<(Self, u128)> {
        let name = random();
        Ok((Self(Notes::open(name, key)?), name))
    }

    /// Returns when the rank has gone. Poll it while the rank lives, or a goodbye will be taken for a death.
    pub async fn follow(mut self, id: NodeId, exit_watch: u128) -> Loss {
        let mut end = pin!(exit_watch::follow(exit_watch));
        loop {
            match tokio::time::timeout(COLLECT_TIME, &mut end).await {
                Ok((how, _)) => return Loss { id, how, proof: self.0.proof(id) },
                Err(_) => drop(self.0.collect()),
            }
        }
    }
}
