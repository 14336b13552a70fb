//! The device actor: one GPU's streams and staging buffers. It has a thread of its own, since the driver's
//! calls may block.
//!
//! Nothing on its streams ever waits: work that needs a user's stream, a neighbour's bytes or a kernel is parked in the
//! actor until it can run. So one call never holds up another.

mod actor;
mod lending;
mod plan;
mod queue;
mod relay;
mod store;
mod work;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use actix::{Addr, Context, System};
use actor::{Command, DeviceActor};
use conga_core::limits::CHANNELS;
use conga_core::memory::Domain;
use conga_core::{Error, NodeId, Result};
use conga_kernels::device::{Cuda, Fence, Span, ThreadStateGuard};
use conga_transport::{Link, Transport};
use lending::{Loans, UnmapRequest};
use parking_lot::Mutex;
pub use queue::Queue;
use relay::Relay;
use tokio::sync::{oneshot, watch};
pub(crate) use work::{DeviceLoan, Fold, Input, STAGING_BYTES, Work, WorkOutput};

/// The stream for tagged sends and for window operations that this rank makes. The streams before it are the
/// collectives' channels.
pub(crate) const TRANSFERS: usize = CHANNELS;
/// The stream for what peers ask of this GPU.
pub(crate) const SERVING: usize = CHANNELS + 1;

/// How long neighbours get to unmap memory that is needed again, or whose rank is closing.
const UNMAP_TIME: Duration = Duration::from_secs(1);

pub struct Device {
    ordinal: usize,
    actor: Addr<DeviceActor>,
    transport: Arc<Transport>,
    relay: Arc<Relay>,
    loans: Loans,
    thread: Mutex<Option<JoinHandle<()>>>,
    queues: Mutex<Vec<Arc<Queue>>>,
    /// The ticks since the actor was last idle or finished anything.
    stalled_ticks: AtomicU32,
    /// Counts the times that `stalled_ticks` has passed its limit. Each time, the calls that are queued on streams
    /// fail.
    stalls: watch::Sender<u64>,
}

/// Work that finishes in the order in which it was submitted, and begins only once the users' streams have come far
/// enough.
pub(crate) struct Sequence {
    pub device: Arc<Device>,
    channel: usize,
    /// The points in the users' streams that the work waits for, until they are seen to be reached.
    fences: Mutex<Vec<Fence>>,
    is_abandoned: AtomicBool,
}

impl Sequence {
    pub fn submit(self: &Arc<Self>, work: Work, done: impl FnOnce(Result<WorkOutput>) + Send + 'static) {
        self.device.actor.do_send(Command::Run(self.clone(), work, Box::new(done)));
    }

    /// As `submit`, with the result as a future.
    pub fn run(self: &Arc<Self>, work: Work) -> impl Future<Output = Result<WorkOutput>> + Send + use<> {
        let this = self.clone();
        self.device.ask(move |answer| Command::Run(this, work, Box::new(|product| drop(answer.send(product)))))
    }

    /// Work that has not begun fails, so that a call which has ended waits for no peer.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    /// Drops `memory` once the work so far has finished.
    pub fn keep(self: &Arc<Self>, memory: impl Send + 'static) {
        self.submit(Work::Fold(None), |_| drop(memory));
    }
}

impl Device {
    pub(crate) fn sequence(self: &Arc<Self>, channel: usize, fences: impl IntoIterator<Item = Fence>) -> Arc<Sequence> {
        Arc::new(Sequence {
            device: self.clone(),
            channel,
            fences: Mutex::new(fences.into_iter().collect()),
            is_abandoned: false.into(),
        })
    }

    pub(crate) fn can_lend(&self, span: &Span) -> bool {
        span.handle().is_some_and(|handle| self.loans.owns(handle.allocation))
    }

    /// `None` if the memory is not this rank's to lend.
    pub(crate) fn lend(&self, span: &Span, to: NodeId) -> Option<DeviceLoan> {
        let handle = *span.handle()?;
        self.loans.add_borrower(handle.allocation, to).then_some(DeviceLoan {
            handle,
            lender: self.transport.id().0.into(),
            offset: span.bytes().start as u64,
            len: span.len() as u64,
            writable: 0,
            ticket: 0,
        })
    }

    /// Whether this GPU is known to reach the memory itself.
    pub(crate) fn has_mapped(&self, loan: &DeviceLoan) -> bool {
        self.loans.mapped.lock().contains(&loan.handle.allocation)
    }

    /// Waits until the device is open.
    pub async fn cuda(&self) -> Result<Arc<Cuda>> {
        self.ask(Command::Cuda).await
    }

    pub async fn allocate(&self, domain: &Domain, bytes: usize) -> Result<Span> {
        self.ask(|answer| Command::Allocate(domain.clone(), bytes, answer)).await
    }

    /// Lends another library's memory from now on, and keeps it until nobody uses or maps it.
    pub fn register(&self, span: &Span) {
        if span.handle().is_some() {
            self.loans.add_allocation(span);
            self.actor.do_send(Command::Register(span.clone()));
        }
    }

    fn ask<T, C>(&self, command: C) -> impl Future<Output = Result<T>> + use<T, C>
    where
        C: FnOnce(oneshot::Sender<Result<T>>) -> Command,
    {
        let ((answer, answered), ordinal) = (oneshot::channel(), self.ordinal);
        self.actor.do_send(command(answer));
        async move {
            answered.await.unwrap_or_else(|_| Err(Error::Device { ordinal, problem: "its rank has shut down".into() }))
        }
    }
}

/// The GPUs that a rank has used.
pub struct Devices {
    transport: Arc<Transport>,
    relay: Arc<Relay>,
    open: Mutex<BTreeMap<usize, Arc<Device>>>,
}

impl Devices {
    pub(crate) fn new(transport: Arc<Transport>) -> Self {
        Self { transport, relay: Arc::default(), open: Mutex::default() }
    }

    pub fn get(&self, ordinal: usize) -> Result<Arc<Device>> {
        let mut devices = self.open.lock();
        self.transport.check_running()?;
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device.clone());
        }
        let (address, mailbox) = actix::dev::channel::channel(0);
        let device = Arc::new(Device {
            ordinal,
            actor: Addr::new(address),
            transport: self.transport.clone(),
            relay: self.relay.clone(),
            loans: Loans::default(),
            thread: Mutex::default(),
            queues: Mutex::default(),
            stalled_ticks: 0.into(),
            stalls: watch::Sender::new(0),
        });
        let served = device.clone();
        let serve = move || {
            let cuda = Cuda::open(ordinal);
            let (_guard, system) = (cuda.is_ok().then(ThreadStateGuard::begin), System::new());
            system.block_on(async { Context::with_receiver(mailbox).run(DeviceActor::new(cuda, served)) });
            let _ = system.run();
        };
        let thread = std::thread::Builder::new().name(format!("conga-gpu{ordinal}")).spawn(serve);
        *device.thread.lock() = Some(thread.map_err(|error| Error::system("start a thread", error))?);
        Ok(devices.entry(ordinal).or_insert(device).clone())
    }

    fn all(&self) -> Vec<Arc<Device>> {
        self.open.lock().values().cloned().collect()
    }

    /// The peer wants to free an allocation. It is told once every device here has let go of it.
    pub(crate) fn unmap(&self, peer: &Arc<Link>, allocation: u64) {
        let request = Arc::new(UnmapRequest { peer: peer.clone(), allocation });
        self.open.lock().values().for_each(|device| device.actor.do_send(Command::Unmap(request.clone())));
    }

    pub(crate) fn unmapped(&self, peer: NodeId, allocation: u64) {
        self.open.lock().values().for_each(|device| device.loans.remove_borrower(allocation, peer));
    }

    /// Call it every 100 ms, on a thread that no GPU can block.
    pub(crate) fn tick(&self) {
        self.all().iter().for_each(|device| device.watch());
    }

    /// Asks neighbours to unmap the memory that this rank is about to free, and waits a short while for that. `is_all`
    /// may be set only if no loan stands. Otherwise only unused memory is recalled.
    pub(crate) async fn recall(&self, is_all: bool) {
        let recalled = Vec::from_iter(self.all().iter().map(|device| device.ask(|done| Command::Recall(is_all, done))));
        if !recalled.is_empty() {
            let _ = tokio::time::timeout(UNMAP_TIME, futures::future::join_all(recalled)).await;
        }
    }

    /// Waits until no device touches any buffer, calls `end_calls`, and then frees the devices' memory.
    pub(crate) fn stop(&self, end_calls: impl FnOnce()) {
        let devices = std::mem::take(&mut *self.open.lock());
        let mut go_on = Vec::new();
        for device in devices.values() {
            let ((halted, has_halted), (ended, have_ended)) = (mpsc::channel::<()>(), mpsc::channel::<()>());
            device.actor.do_send(Command::Stop(halted, have_ended));
            go_on.push(ended);
            // The driver may block the actor while a user's stream waits for a call. Only `end_calls` ends that, so
            // stop waiting in that case.
            let patience = device.patience().unwrap_or(Duration::MAX);
            while has_halted.recv_timeout(patience) == Err(mpsc::RecvTimeoutError::Timeout) && !device.is_gating() {}
        }
        end_calls();
        devices.values().for_each(|device| device.open_gates());
        drop(go_on);
        devices.values().for_each(|device| drop(device.thread.lock().take().map(JoinHandle::join)));
    }
}
