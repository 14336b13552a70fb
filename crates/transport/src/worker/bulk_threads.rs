//! Threads that encrypt and copy bulk on the CPUs that a rank has to spare. Each drives a worker of its own, and lives
//! for as long as it has a connection to serve.

use std::io;
use std::sync::{Arc, Weak};

use conga_core::wire::Member;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::Worker;
use crate::Settings;

/// This many threads are faster than any network card that TCP can fill.
const MOST_THREADS: usize = 7;
/// The file descriptors that one thread's worker and runtime need.
const DESCRIPTORS: u32 = 6;

pub(crate) struct BulkThreads {
    threads: Mutex<Vec<Weak<BulkThread>>>,
    settings: Settings,
    me: Member,
    descriptors: Arc<Semaphore>,
}

/// Dropping it ends the thread.
pub(crate) struct BulkThread {
    pub worker: Arc<Worker>,
    _stop: oneshot::Sender<()>,
}

impl BulkThreads {
    pub fn new(settings: &Settings, me: &Member, descriptors: Arc<Semaphore>) -> Self {
        Self { threads: Mutex::default(), settings: settings.clone(), me: me.clone(), descriptors }
    }

    pub fn most(&self) -> usize {
        MOST_THREADS.min(self.me.spare_cpus as usize)
    }

    /// `None` if the rank has no CPU to spare, or can start no thread.
    pub fn least_busy(&self) -> Option<Arc<BulkThread>> {
        let mut threads = self.threads.lock();
        threads.retain(|thread| thread.strong_count() > 0);
        if threads.len() < self.most()
            && let Ok(thread) = self.start()
        {
            threads.push(Arc::downgrade(&thread));
            return Some(thread);
        }
        threads.iter().min_by_key(|thread| thread.strong_count())?.upgrade()
    }

    fn start(&self) -> io::Result<Arc<BulkThread>> {
        let room = self.descriptors.clone().try_acquire_many_owned(DESCRIPTORS).map_err(io::Error::other)?;
        // No other thread drives this worker, so its thread needs no ticks, and sleeps as soon as it is idle.
        let worker = Worker::new(&Settings { polls: false, ..self.settings.clone() }, &self.me)?;
        let (runtime, (_stop, stopped)) =
            (tokio::runtime::Builder::new_current_thread().enable_io().build()?, oneshot::channel());
        let (own, runtime) = (worker.clone(), Background(Some(runtime)));
        std::thread::Builder::new().name("conga-bulk".into()).spawn(move || {
            runtime.block_on(async {
                let helping = own.clone().help().expect("only its ticks could fail");
                tokio::select! {
                    () = helping => {}
                    _ = stopped => {}
                }
            });
            own.stop();
            drop(room);
        })?;
        Ok(Arc::new(BulkThread { worker, _stop }))
    }
}

/// A runtime that may be dropped inside another runtime. That happens if its thread fails to start.
struct Background(Option<tokio::runtime::Runtime>);

impl Background {
    fn block_on(&self, future: impl Future<Output = ()>) {
        self.0.as_ref().expect("it is taken when it is dropped").block_on(future);
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
