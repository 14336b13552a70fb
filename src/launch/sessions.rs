//! An agent's side of its ranks' [sessions](super::session).

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use conga_actors::{Key, is_same_user};
use rustix::process::Pid;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::{JoinHandle, JoinSet};

use super::protocol::{Framed, Note, Notice, Report, receive};
use super::session;

/// After a failure to accept, such as for want of descriptors.
const RETRY: Duration = Duration::from_millis(50);

/// By process, while its session lasts.
type Pids = Rc<RefCell<HashMap<u32, Pid>>>;

pub(super) struct Sessions {
    name: String,
    pids: Pids,
    listening: JoinHandle<()>,
}

impl Sessions {
    pub fn listen(reports: UnboundedSender<Report>) -> io::Result<Self> {
        let (name, pids) = (Key::random_secret()[..32].to_owned(), Pids::default());
        let (listener, known) = (UnixListener::bind(session::socket(&name))?, pids.clone());
        let listening = tokio::task::spawn_local(async move {
            let mut sessions = JoinSet::new();
            loop {
                match listener.accept().await {
                    Ok((socket, _)) if is_same_user(&socket) => {
                        sessions.spawn_local(serve(socket, known.clone(), reports.clone()));
                    }
                    Ok(_) => tracing::warn!("another user called the launcher"),
                    Err(_) => tokio::time::sleep(RETRY).await,
                }
                while sessions.try_join_next().is_some() {}
            }
        });
        Ok(Self { name, pids, listening })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn pid(&self, process: u32) -> Option<Pid> {
        self.pids.borrow().get(&process).copied()
    }
}

impl Drop for Sessions {
    fn drop(&mut self) {
        self.listening.abort();
    }
}

async fn serve(mut socket: UnixStream, pids: Pids, reports: UnboundedSender<Report>) {
    let Ok(Note::Hello(process)) = receive(&mut socket).await else { return };
    let pid = socket.peer_cred().ok().and_then(|peer| Pid::from_raw(peer.pid()?));
    pids.borrow_mut().extend(pid.map(|pid| (process, pid)));
    while let Ok(note) = receive(&mut socket).await {
        let _ = reports.send(Report::Noted(process, note));
        let _ = socket.write_all(&Notice::Taken.frame()).await;
    }
    pids.borrow_mut().retain(|_, other| Some(*other) != pid);
}
