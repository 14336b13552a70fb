//! A process that uses a job's actors without being one of its ranks.

use std::fmt;

use crate::{Error, Pool, Rank, Remote, RemoteActor, Result};

/// A connection to a running job, from [`Config::connect`](crate::Config::connect). It is cheap to clone and works from
/// any thread.
///
/// A client is in no group, has no vote and takes no rank's number, so any number of them can come and go. The job
/// neither waits for it nor minds its death. It dials each rank that it uses, and needs no open port of its own.
///
/// A rank that it has lost stays lost to it, even if only the network had failed: connect anew to reach that one again.
#[derive(Clone)]
pub struct Client(pub(crate) Rank);

impl Client {
    /// How many ranks the job has had, as far as this client has heard.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// See [`Rank::lookup`].
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn lookup<A: RemoteActor>(&self, rank: usize, name: &str) -> Result<Remote<A>> {
        // A client has an internal number, which must not pass for a rank's.
        if rank == self.0.id() {
            return Err(Error::NoSuchRank { rank, size: self.size() });
        }
        self.0.lookup(rank, name).await
    }

    /// See [`Rank::pool`].
    pub fn pool<A: RemoteActor>(&self, name: &str) -> Pool<A> {
        self.0.pool(name)
    }

    /// Waits until what it has told is handled, and leaves. Fails if a tell was lost, and no call has said so. Dropping
    /// the last clone leaves too, and logs that error, if the process lives long enough.
    ///
    /// # Cancel safety
    /// The shutdown begins with the call, and goes on if the future is dropped.
    pub fn shutdown(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.0.shutdown()
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("size", &self.size()).finish()
    }
}
