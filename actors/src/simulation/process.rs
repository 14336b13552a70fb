//! A rank's process: tasks that run only when it is neither stopped nor gone, and the sockets that close with it.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::task::LocalSet;
use tokio::time::Instant;

/// Stands for the rank's own thread, or for those of membership and windows.
pub(super) struct Thread {
    /// The task that runs them owns them, since they refer to their process.
    tasks: std::rc::Weak<LocalSet>,
    /// When it may run again, if ever.
    resumes: Cell<Option<Instant>>,
    unfinished: Cell<Option<Box<dyn FnOnce()>>>,
}

impl Thread {
    fn start(random: fastrand::Rng) -> Rc<Self> {
        let tasks = Rc::new(LocalSet::new());
        let thread = Rc::new(Self {
            tasks: Rc::downgrade(&tasks),
            resumes: Some(Instant::now()).into(),
            unfinished: None.into(),
        });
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

    pub fn before_next_turn(&self, work: impl FnOnce() + 'static) {
        self.unfinished.set(Some(Box::new(work)));
    }

    async fn run(self: Rc<Self>, tasks: Rc<LocalSet>, mut random: fastrand::Rng) {
        let mut tasks = pin!(tasks.run_until(std::future::pending::<()>()));
        loop {
            match self.resumes.get() {
                // Its tasks are kept, since a killed process runs no destructors.
                None => std::future::pending().await,
                Some(resumes) if resumes > Instant::now() => tokio::time::sleep_until(resumes).await,
                Some(_) => {
                    if let Some(work) = self.unfinished.take() {
                        work();
                    }
                    let _ = futures::poll!(&mut tasks);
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
    pub fn start(mut random: fastrand::Rng) -> Self {
        Self { main: Thread::start(random.fork()), background: Thread::start(random), sockets: Some(Vec::new()).into() }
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
