//! A rank's process: tasks that run only when it is neither stopped nor gone, and the sockets that close with it.

use std::cell::{Cell, OnceCell, RefCell};
use std::future::{pending, poll_fn};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use conga_core::NodeId;
use tokio::net::UnixStream;
use tokio::task::LocalSet;
use tokio::time::Instant;

thread_local! {
    static RUNNING: Cell<Option<NodeId>> = const { Cell::new(None) };
}

/// The rank whose turn it is.
pub(super) fn running_rank() -> Option<NodeId> {
    RUNNING.get()
}

/// Stands for the rank's own thread, or for the helper and that of membership.
pub(super) struct Thread {
    rank: NodeId,
    /// The task that runs them owns them, since they refer to their process.
    tasks: std::rc::Weak<LocalSet>,
    /// That task's.
    waker: OnceCell<Waker>,
    /// When it may run again, if ever.
    resumes: Cell<Option<Instant>>,
}

impl Thread {
    fn start(rank: NodeId, random: fastrand::Rng) -> Rc<Self> {
        let (tasks, resumes) = (Rc::new(LocalSet::new()), Some(Instant::now()).into());
        let thread = Rc::new(Self { rank, tasks: Rc::downgrade(&tasks), waker: OnceCell::new(), resumes });
        actix::spawn(thread.clone().run(tasks, random));
        thread
    }

    pub fn tasks(&self) -> Rc<LocalSet> {
        self.tasks.upgrade().expect("they last as long as the simulation")
    }

    /// It takes effect once the thread's turn is over.
    pub fn hold(&self, time: Duration) {
        self.resumes.set(self.resumes.get().map(|resumes| resumes.max(Instant::now() + time)));
    }

    /// Runs some of the tasks that are ready, even if the thread is held.
    pub fn take_turn(&self) {
        let Some(waker) = self.waker.get() else { return };
        let (tasks, interrupted) = (self.tasks(), RUNNING.replace(Some(self.rank)));
        let _ = pin!(tasks.run_until(pending::<()>())).poll(&mut Context::from_waker(waker));
        RUNNING.set(interrupted);
    }

    async fn run(self: Rc<Self>, _tasks: Rc<LocalSet>, mut random: fastrand::Rng) {
        poll_fn(|context| Poll::Ready(self.waker.get_or_init(|| context.waker().clone()))).await;
        loop {
            match self.resumes.get() {
                // Its tasks are kept, since a killed process runs no destructors.
                None => pending().await,
                Some(resumes) if resumes > Instant::now() => tokio::time::sleep_until(resumes).await,
                Some(_) => {
                    self.take_turn();
                    futures::pending!();
                    // Shared memory has no delays, so there only a thread that wakes late changes the order of events.
                    match random.u8(..) {
                        0 => self.hold(Duration::from_millis(random.u64(..15))),
                        1..16 => self.hold(Duration::from_millis(1)),
                        _ => {}
                    }
                }
            }
        }
    }
}

pub(super) struct Process {
    pub main: Rc<Thread>,
    pub background: Rc<Thread>,
    /// Its ends of shared-memory links, until it has exited.
    sockets: RefCell<Option<Vec<Weak<UnixStream>>>>,
}

impl Process {
    pub fn start(rank: NodeId, mut random: fastrand::Rng) -> Self {
        Self {
            main: Thread::start(rank, random.fork()),
            background: Thread::start(rank, random),
            sockets: Some(Vec::new()).into(),
        }
    }

    pub fn stop(&self, time: Duration) {
        self.main.hold(time);
        self.background.hold(time);
    }

    pub fn stop_for_good(&self) {
        self.main.resumes.set(None);
        self.background.resumes.set(None);
    }

    pub fn exit(&self) {
        self.stop_for_good();
        self.sockets
            .take()
            .into_iter()
            .flatten()
            .filter_map(|socket| socket.upgrade())
            .for_each(|socket| close(&socket));
    }

    pub fn is_gone(&self) -> bool {
        self.main.resumes.get().is_none()
    }

    pub fn has_exited(&self) -> bool {
        self.sockets.borrow().is_none()
    }

    pub fn own(&self, socket: &Arc<UnixStream>) {
        match &mut *self.sockets.borrow_mut() {
            Some(sockets) => sockets.push(Arc::downgrade(socket)),
            None => close(socket),
        }
    }
}

fn close(socket: &UnixStream) {
    rustix::net::shutdown(socket, rustix::net::Shutdown::Both).expect("a socket of a pair is connected");
}
