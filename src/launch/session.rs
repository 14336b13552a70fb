//! A rank's connection to the agent that started it, over a Unix socket.
//!
//! The rank waits for the answer to each message, so the launcher gets that message before the rank's later output and
//! its exit. A separate thread reads from the agent, since the rank's thread may be computing when another rank dies.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

use conga_actors::Node;
use conga_sys::net::unix;
use conga_transport::Key;
use conga_transport::Settings;
use conga_transport::WitnessAddress;
use rustix::process::{Signal, getpid, kill_process};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::protocol::{Framed, FromRank, ToRank, VERSION, receive_blocking};
use crate::config::variables::Variables;
use crate::{Departure, Error, Rank};

pub(super) const VARIABLE: &str = "CONGA_LAUNCHER";
/// How long a rank waits for its agent. There is a limit so that a suspended launcher does not hold up the job.
const AGENT_TIMEOUT: Duration = Duration::from_secs(10);

/// The name of an agent's socket. It includes the version, so that a program of another release does not connect.
pub(super) fn socket(name: &str) -> String {
    format!("conga-launcher-{VERSION}-{name}")
}

/// Waits while the agent's backlog is full, as it may be when many ranks start at once.
fn connect(name: &str) -> io::Result<UnixStream> {
    let start = Instant::now();
    loop {
        match unix::connect(&socket(name)) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && start.elapsed() < AGENT_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(5));
            }
            connected => return connected,
        }
    }
}

/// The value of [`VARIABLE`].
pub(super) fn locator(name: &str, process: u32) -> String {
    format!("{name}:{process}")
}

/// Does nothing for a rank that Conga's launcher did not start.
pub(crate) struct Session(Option<OpenSession>);

struct OpenSession {
    connection: Arc<AgentConnection>,
    answers: UnboundedReceiver<ToRank>,
    /// Gives the reading thread the rank, once there is one.
    node: mpsc::Sender<Weak<Node>>,
}

struct AgentConnection {
    stream: UnixStream,
    is_closed_here: AtomicBool,
}

impl Session {
    /// Also gives the rank its witness, if the agent is one.
    pub async fn open(settings: &mut Settings) -> Self {
        let Some((process, open)) = OpenSession::connect(settings) else { return Self(None) };
        let mut session = Self(Some(open));
        if let Some(ToRank::Witness { name, key }) = session.tell(FromRank::Hello(process)).await {
            settings.witness = Some(WitnessAddress { name, key: Key::new(&key) });
        }
        session
    }

    pub async fn joined(&mut self, rank: &Rank) {
        let (Some(open), node) = (&self.0, rank.node()) else { return };
        let _ = open.node.send(Arc::downgrade(node));
        let exit_watch = node.settings.witness.is_some().then(|| node.peers[rank.id()].exit_watch);
        self.tell(FromRank::Joined { id: rank.id() as u32, address: rank.address(), exit_watch }).await;
    }

    /// If main failed, `blamed` is the rank that failed first. The order of exits does not show that: a rank that
    /// hears of a failure can exit before the one that failed.
    pub async fn returned(&mut self, blamed: Option<usize>) {
        self.tell(FromRank::Returned { blamed: blamed.map(|rank| rank as u32) }).await;
    }

    pub async fn left(&mut self, rank: &Rank) {
        let may_live = |id: &usize| {
            let loss = rank.node().loss_of(*id);
            matches!(loss, Some(Error::RankLost { how: Departure::Silent(_) | Departure::Unreachable(_), .. }))
        };
        let lost: Vec<_> = (0..rank.size()).filter(may_live).map(|id| id as u32).collect();
        if !lost.is_empty() {
            self.tell(FromRank::Left { lost }).await;
        }
    }

    async fn tell(&mut self, note: FromRank) -> Option<ToRank> {
        let open = self.0.as_mut()?;
        (&open.connection.stream).write_all(&note.frame()).ok()?;
        tokio::time::timeout(AGENT_TIMEOUT, open.answers.recv()).await.ok()?
    }
}

impl OpenSession {
    /// Also gives the launcher's number for this process.
    fn connect(settings: &Settings) -> Option<(u32, Self)> {
        let variables = Variables::of_process();
        let get = |name| variables.get(name).ok().flatten();
        // A launched program may run other jobs too. Only the job that the launcher set up gets a session.
        get("CONGA_JOIN").or_else(|| get("CONGA_ROOT")).filter(|root| *root == settings.root && !settings.is_client)?;
        let locator = get(VARIABLE)?;
        let (name, process) = locator.split_once(':')?;
        let process = process.parse().ok()?;
        let stream = connect(name).ok().filter(|stream| unix::is_same_user(stream))?;
        stream.set_nonblocking(false).ok()?;
        stream.set_write_timeout(Some(AGENT_TIMEOUT)).ok()?;

        let connection = Arc::new(AgentConnection { stream, is_closed_here: AtomicBool::new(false) });
        let ((answer, answers), (node, nodes), shared) = (unbounded_channel(), mpsc::channel(), connection.clone());
        std::thread::Builder::new().name("conga-launcher".into()).spawn(move || shared.read(&answer, &nodes)).ok()?;
        Some((process, Self { connection, answers, node }))
    }
}

impl Drop for OpenSession {
    fn drop(&mut self) {
        self.connection.is_closed_here.store(true, SeqCst);
        let _ = self.connection.stream.shutdown(Shutdown::Both);
    }
}

impl AgentConnection {
    fn read(&self, answers: &UnboundedSender<ToRank>, nodes: &mpsc::Receiver<Weak<Node>>) {
        let node = std::cell::LazyCell::new(|| nodes.recv().unwrap_or_default());
        let error = loop {
            match receive_blocking(&mut &self.stream) {
                Ok(ToRank::Ended(death)) => {
                    if let Some(node) = node.upgrade() {
                        node.hear_witness(death.exit_watch, death.loss());
                    }
                }
                Ok(answer) => drop(answers.send(answer)),
                Err(error) => break error,
            }
        };
        // No rank outlives the launcher, not even one that has left its process group.
        let is_gone = matches!(error.kind(), io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset);
        if is_gone && !self.is_closed_here.load(SeqCst) {
            let _ = kill_process(getpid(), Signal::KILL);
        }
    }
}
