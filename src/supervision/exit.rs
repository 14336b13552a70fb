//! Monitors, which tell when an actor has ended and why.

use conga_core::wire::Refusal;
use futures::FutureExt;

use crate::{Departure, Error, Remote};

/// Why an actor is gone, from [`Remote::monitor`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It stopped itself.
    Stopped,
    /// It panicked, with this text.
    Panicked(String),
    /// Its rank shut down or drained in good order. A rank's actors serve until the job ends, even after its main has
    /// returned.
    RankLeft,
    /// Its rank failed, died or was cut off.
    RankLost(Departure),
}

impl<A> Remote<A> {
    /// Resolves once this instance of the actor is gone, at once if it already is. It keeps nothing alive. A rank
    /// remembers its latest 256 panics for monitors that come late.
    ///
    /// An actor can watch another with `context.spawn(other.monitor().into_actor(self).map(…))`.
    ///
    /// # Cancel safety
    /// Dropping the future removes the monitor.
    pub fn monitor(&self) -> impl Future<Output = Exit> + Send + use<A> {
        self.peer.monitor(self.address.id).map(|fate| match fate {
            Ok(Refusal::Panicked(text)) => Exit::Panicked(text),
            Ok(_) => Exit::Stopped,
            Err(Error::RankLost { how: Departure::Left | Departure::Drained, .. } | Error::ShutDown { .. }) => {
                Exit::RankLeft
            }
            Err(Error::RankLost { how, .. }) => Exit::RankLost(how),
            Err(error) => Exit::RankLost(Departure::Unreachable(error.to_string())),
        })
    }
}
