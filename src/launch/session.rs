//! A rank's connection to the agent that started it, over a Unix socket.
//!
//! The rank waits until each note is taken, so the launcher has it before the rank's later output and its exit.

use std::time::Duration;

use conga_actors::{Settings, is_same_user};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::protocol::{Framed, Note, Notice, VERSION, receive};
use crate::Rank;
use crate::config::variables::Variables;

pub(super) const VARIABLE: &str = "CONGA_LAUNCHER";
/// A launcher that is stopped must not stop the job.
const PATIENCE: Duration = Duration::from_secs(10);

/// In the abstract namespace, which leaves no file behind. A program of another release does not find it.
pub(super) fn socket(name: &str) -> String {
    format!("\0conga-launcher-{VERSION}-{name}")
}

/// The value of [`VARIABLE`].
pub(super) fn locator(name: &str, process: u32) -> String {
    format!("{name}:{process}")
}

/// Does nothing for a rank that Conga's launcher did not start.
pub(crate) struct Session(Option<UnixStream>);

impl Session {
    pub async fn open(settings: &Settings) -> Self {
        let connect = async {
            let variables = Variables::of_process();
            let get = |name| variables.get(name).ok().flatten();
            // A launched program may run other jobs too.
            get("CONGA_JOIN").or_else(|| get("CONGA_ROOT")).filter(|root| *root == settings.root)?;
            let locator = get(VARIABLE)?;
            let (name, process) = locator.split_once(':')?;
            let mut stream = UnixStream::connect(socket(name)).await.ok().filter(|stream| is_same_user(stream))?;
            stream.write_all(&Note::Hello(process.parse().ok()?).frame()).await.ok()?;
            Some(stream)
        };
        Self(connect.await)
    }

    pub async fn joined(&mut self, rank: &Rank) {
        self.tell(Note::Joined { id: rank.id() as u32, address: rank.address() }).await;
    }

    /// If main failed, `blamed` is the rank that failed first. The order of exits does not show that: a rank that
    /// hears of a failure can exit before the one that failed.
    pub async fn returned(&mut self, blamed: Option<usize>) {
        self.tell(Note::Returned { blamed: blamed.map(|rank| rank as u32) }).await;
    }

    pub async fn left(&mut self, rank: &Rank) {
        let is_lost = |id: &usize| match rank.node().loss_of(*id) {
            Some(crate::Error::RankLost { how, .. }) => !how.is_proven(),
            _ => false,
        };
        let lost: Vec<_> = (0..rank.size()).filter(is_lost).map(|id| id as u32).collect();
        if !lost.is_empty() {
            self.tell(Note::Left { lost }).await;
        }
    }

    async fn tell(&mut self, note: Note) {
        let Some(stream) = &mut self.0 else { return };
        let exchange = async {
            stream.write_all(&note.frame()).await?;
            receive::<Notice>(stream).await
        };
        let _ = tokio::time::timeout(PATIENCE, exchange).await;
    }
}
