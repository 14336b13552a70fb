//! An agent's side of its ranks' [sessions](super::session).
//!
//! In a job on several hosts, the agent is also each rank's [`Witness`]: it proves the rank's death to the other hosts.
//! It follows the rank's exit watch for that, since the process that it started may be only a wrapper.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use conga_actors::Witness;
use conga_core::wire::Loss;
use conga_core::{Departure, NodeId};
use conga_sys::net::unix::{Listener, is_same_user};
use conga_transport::Key;
use futures::FutureExt;
use rustix::process::Pid;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::{JoinHandle, JoinSet};

use super::protocol::{DeathNotice, Framed, FromAgent, FromRank, ToRank, receive};
use super::session;

/// The pause after `accept` has failed, as it does when no descriptor is left.
const RETRY: Duration = Duration::from_millis(50);

struct LiveSession {
    /// `None` in a process namespace that the agent cannot see into.
    pid: Option<Pid>,
    notices: UnboundedSender<ToRank>,
}

struct SessionTable {
    /// By process, while its session lasts.
    sessions: RefCell<HashMap<u32, LiveSession>>,
    reports: UnboundedSender<FromAgent>,
    is_witness: bool,
}

pub(super) struct Sessions {
    name: String,
    shared: Rc<SessionTable>,
    listening: JoinHandle<()>,
}

/// A live view of the ranks that have a session.
pub(super) struct ConnectedRanks(Rc<SessionTable>);

impl ConnectedRanks {
    pub fn pids(&self) -> Vec<Pid> {
        self.0.sessions.borrow().values().filter_map(|session| session.pid).collect()
    }
}

impl Sessions {
    pub fn listen(reports: UnboundedSender<FromAgent>, is_witness: bool) -> io::Result<Self> {
        let name = Key::random_secret()[..32].to_owned();
        let listener = Listener::bind(&session::socket(&name))?.into_tokio()?;
        let shared = Rc::new(SessionTable { sessions: RefCell::default(), reports, is_witness });
        let listening = tokio::task::spawn_local(shared.clone().accept(listener));
        Ok(Self { name, shared, listening })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn pid(&self, process: u32) -> Option<Pid> {
        self.shared.sessions.borrow().get(&process)?.pid
    }

    pub fn ranks(&self) -> ConnectedRanks {
        ConnectedRanks(self.shared.clone())
    }

    pub fn announce(&self, death: &DeathNotice) {
        for session in self.shared.sessions.borrow().values() {
            let _ = session.notices.send(ToRank::Ended(death.clone()));
        }
    }
}

impl Drop for Sessions {
    fn drop(&mut self) {
        self.listening.abort();
    }
}

impl SessionTable {
    async fn accept(self: Rc<Self>, listener: Listener<UnixListener>) {
        let mut sessions = JoinSet::new();
        loop {
            match listener.accept().await {
                Ok((socket, _)) if is_same_user(&socket) => drop(sessions.spawn_local(self.clone().serve(socket))),
                Ok(_) => tracing::warn!("another user called the launcher"),
                Err(_) => tokio::time::sleep(RETRY).await,
            }
            while sessions.try_join_next().is_some() {}
        }
    }

    async fn serve(self: Rc<Self>, mut socket: UnixStream) {
        let Ok(FromRank::Hello(process)) = receive(&mut socket).await else { return };
        let pid = socket.peer_cred().ok().and_then(|peer| Pid::from_raw(peer.pid()?));
        let ((notices, mut queued), (mut from, mut to)) = (unbounded_channel(), socket.split());
        let (mut witness, answer) = self.witness().unzip();
        let _ = notices.send(answer.unwrap_or(ToRank::Taken));
        self.sessions.borrow_mut().insert(process, LiveSession { pid, notices: notices.clone() });

        let read = async {
            while let Ok(note) = receive(&mut from).await {
                if let FromRank::Joined { id, exit_watch: Some(exit_watch), .. } = note
                    && let Some(witness) = witness.take()
                {
                    // The first poll connects to the exit watch. That must happen before the rank gets its answer
                    // and can exit, or the agent would miss its goodbye.
                    let mut watch = report_death(witness, id, exit_watch, self.reports.clone()).boxed_local();
                    if futures::poll!(&mut watch) == Poll::Pending {
                        tokio::task::spawn_local(watch);
                    }
                }
                let _ = self.reports.send(FromAgent::Noted(process, note));
                let _ = notices.send(ToRank::Taken);
            }
        };
        let write = async {
            while let Some(notice) = queued.recv().await {
                let _ = to.write_all(&notice.frame()).await;
            }
        };
        tokio::select! { () = read => {}, () = write => {} }
        // Only this session is removed. A script may already have started another program with the same number.
        self.sessions.borrow_mut().retain(|_, session| !session.notices.same_channel(&notices));
    }

    fn witness(&self) -> Option<(Witness, ToRank)> {
        let key = self.is_witness.then(Key::random_secret)?;
        match Witness::open(Key::new(&key)) {
            Ok((witness, name)) => Some((witness, ToRank::Witness { name, key })),
            Err(error) => {
                conga_transport::alert!("the launcher will not be able to prove a rank's death: {error}");
                None
            }
        }
    }
}

async fn report_death(witness: Witness, id: u32, exit_watch: u128, reports: UnboundedSender<FromAgent>) {
    let Loss { id, how, proof } = witness.follow(NodeId(id), exit_watch).await;
    // A rank that leaves normally does so when the whole job has ended, so nobody needs to be told.
    if let Some(outvoted) = proof.filter(|_| how != Departure::Left) {
        let _ = reports.send(FromAgent::Witnessed(DeathNotice { id, exit_watch, how, outvoted }));
    }
}
