//! Calls that are queued on a user's CUDA stream.
//!
//! A *gate* makes the stream wait for such a call, and opens when Conga has let go of the call's buffers. Each call is
//! a task of the worker, so it ends whether or not anybody awaits it.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use conga_core::{Error, Result};
use conga_kernels::device::{Gate, Gates};
use futures::FutureExt;
use futures::future::{BoxFuture, Either, select};
use parking_lot::Mutex;
use tokio::sync::{oneshot, watch};

use super::{Device, Devices};

/// If a device finishes nothing for this many times `CONGA_TIMEOUT` while a gate is closed, the driver is assumed to
/// have queued its work behind the gate.
const PATIENCE: u32 = 6;
const TICK: Duration = Duration::from_millis(100);

pub struct Queue {
    pub gates: Arc<Gates>,
    calls: Mutex<Calls>,
    running: watch::Sender<usize>,
}

#[derive(Default)]
struct Calls {
    latest: u64,
    /// The failures that nobody has been told of, by their calls' numbers.
    unreported: BTreeMap<u64, Error>,
}

impl Queue {
    /// Returns the oldest failure that no call's future has reported, and forgets the others.
    pub fn check(&self) -> Result<()> {
        std::mem::take(&mut self.calls.lock().unreported).into_values().next().map_or(Ok(()), Err)
    }
}

impl Device {
    pub fn add_queue(&self, gates: Arc<Gates>) -> Arc<Queue> {
        let queue = Arc::new(Queue { gates, calls: Mutex::default(), running: watch::Sender::new(0) });
        let mut queues = self.queues.lock();
        queues.retain(|queue| {
            Arc::strong_count(queue) > 1 || queue.gates.is_any_closed() || !queue.calls.lock().unreported.is_empty()
        });
        queues.push(queue.clone());
        queue
    }

    /// Runs `call`, whose buffers hold `gate`. The future only reports its outcome.
    pub fn follow(
        &self,
        queue: &Arc<Queue>,
        gate: &Arc<Gate>,
        call: BoxFuture<'static, Result<()>>,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let number = {
            let Calls { latest, .. } = &mut *queue.calls.lock();
            *latest += 1;
            *latest
        };
        let (gate, mut stalls, ordinal) = (Arc::downgrade(gate), self.stalls.subscribe(), self.ordinal);
        let ((outcome, ended), running) = (oneshot::channel(), queue.clone());
        queue.running.send_modify(|running| *running += 1);
        self.transport.worker.spawn(async move {
            let panicked =
                |panic: Box<_>| Error::invalid(format!("a queued call panicked: {}", crate::panic_text(&*panic)));
            let call = AssertUnwindSafe(call).catch_unwind().map(|ended| ended.map_err(panicked)?);
            let ended = match select(call, pin!(stalls.changed())).await {
                Either::Left((ended, _)) => ended,
                Either::Right((_, call)) => {
                    // Its loans are revoked before later kernels may overwrite them.
                    drop(call);
                    if let Some(gate) = gate.upgrade() {
                        gate.open();
                    }
                    let problem = "the driver runs none of Conga's work while the stream waits for it".into();
                    Err(Error::Device { ordinal, problem })
                }
            };
            running.calls.lock().unreported.extend(ended.clone().err().map(|error| (number, error)));
            running.running.send_modify(|running| *running -= 1);
            let _ = outcome.send(ended);
        });
        let (queue, rank) = (queue.clone(), self.transport.id().index());
        async move {
            let outcome = ended.await.unwrap_or(Err(Error::ShutDown { rank }));
            queue.calls.lock().unreported.remove(&number);
            outcome
        }
    }

    pub(super) fn is_gating(&self) -> bool {
        self.queues.lock().iter().any(|queue| queue.gates.is_any_closed())
    }

    pub(super) fn open_gates(&self) {
        self.queues.lock().iter().for_each(|queue| queue.gates.open(None));
    }

    pub(super) fn patience(&self) -> Option<Duration> {
        self.transport.settings.silence.map(|silence| silence.saturating_mul(PATIENCE))
    }

    /// Fails the requests to lost lenders, and the queued calls of a device that has stalled. CUDA does not promise
    /// that other streams run while one waits at a gate.
    pub(super) fn watch(&self) {
        self.relay.fail_lost(|rank| self.transport.link(rank.index()).ok()?.loss());
        let Some(patience) = self.patience().filter(|_| self.is_gating()) else {
            return self.stalled_ticks.store(0, Relaxed);
        };
        if TICK * self.stalled_ticks.fetch_add(1, Relaxed) > patience {
            self.stalled_ticks.store(0, Relaxed);
            self.stalls.send_modify(|stalls| *stalls += 1);
        }
    }
}

impl Devices {
    /// Waits for the calls that are queued on streams, and reports a failure that nobody has been told of.
    pub(crate) async fn settle(&self) -> Result<()> {
        let mut outcome = Ok(());
        for queue in Vec::from_iter(self.all().iter().flat_map(|device| device.queues.lock().clone())) {
            let _ = queue.running.subscribe().wait_for(|running| *running == 0).await;
            outcome = outcome.and(queue.check());
        }
        outcome
    }
}
