//! The device actor: one GPU's streams and staging buffers. It has a thread of its own, since the driver's
//! calls may block.

mod actor;
#[cfg(test)]
mod double;
mod plan;
mod store;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod transfer_tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::JoinHandle;

use actix::{Addr, Context, System};
use actor::{Command, DeviceActor};
use bytemuck::{Pod, Zeroable};
use bytes::Bytes;
use conga_core::limits::CHANNELS;
use conga_core::memory::Domain;
use conga_core::{Error, NodeId, Result};
use conga_kernels::device::cuda::Cuda;
use conga_kernels::device::{Driver, Fence, Handle, Kernel, Span};
use conga_kernels::{Reduction, Stage};
use conga_transport::{Link, Transport};
use parking_lot::Mutex;
use store::{Borrowers, Owner};
use tokio::sync::oneshot;

/// After the collectives' channels: one for tagged sends and windows' origins, which wait for users' streams, and
/// one for windows' targets, which never do.
pub(crate) const TRANSFERS: usize = CHANNELS;
pub(crate) const SERVING: usize = CHANNELS + 1;

/// Device memory that a neighbour may read until it says that it has.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct DeviceLoan {
    pub handle: Handle,
    pub offset: u64,
    pub len: u64,
    /// 1 if the borrower may overwrite it with the result that the lender waits for.
    pub writable: u64,
    /// 0 for a window's operation, whose buffer is kept until the target has answered or died.
    pub ticket: u64,
}

pub(crate) enum Input {
    Local(Span),
    Lent(DeviceLoan),
    /// Staged through pinned memory.
    Host(Bytes),
}

impl Input {
    pub fn len(&self) -> usize {
        match self {
            Self::Local(span) => span.len(),
            Self::Lent(loan) => loan.len as usize,
            Self::Host(bytes) => bytes.len(),
        }
    }
}

pub(crate) struct Fold {
    pub inputs: Vec<(Input, Stage)>,
    pub into: Span,
    pub stage: Stage,
    /// `None` for a copy of the one input.
    pub reduction: Option<Reduction>,
    /// In place of the reduction's own.
    pub kernel: Option<Kernel>,
    /// A bit for each input that gets the result too.
    pub write_back: u32,
}

pub(crate) enum Work {
    /// Waits for the user's streams, and gives scratch memory if any is asked for.
    Prepare {
        fences: Vec<Fence>,
        scratch_bytes: usize,
    },
    /// `None` for a fold with nothing to do, which still finishes in its turn.
    Fold(Option<Fold>),
    /// Gives a copy of them, one after another, that can be lent.
    Snapshot(Vec<Span>),
    /// Gives their bytes.
    Download(Vec<Span>),
    /// Fills the spans one after another.
    Scatter(Input, Vec<Span>),
    /// Gives memory that can be lent.
    Room(usize),
    /// Gives what a neighbour has lent.
    Map(DeviceLoan),
    Clear(Span),
}

#[derive(Default)]
pub(crate) struct Product {
    pub span: Option<Span>,
    pub bytes: Bytes,
}

pub struct Device {
    ordinal: usize,
    actor: Addr<DeviceActor>,
    borrowers: Arc<Borrowers>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Device {
    /// Work on one channel finishes in the order in which it was submitted.
    pub(crate) fn submit(&self, channel: usize, work: Work, done: impl FnOnce(Result<Product>) + Send + 'static) {
        self.actor.do_send(Command::Run(channel, work, Box::new(done)));
    }

    /// As `submit`, with the result as a future.
    pub(crate) fn run(&self, channel: usize, work: Work) -> impl Future<Output = Result<Product>> + Send + use<> {
        self.ask(move |answer| Command::Run(channel, work, Box::new(|product| drop(answer.send(product)))))
    }

    /// Drops `memory` once the channel's work so far has finished.
    pub(crate) fn keep(&self, channel: usize, memory: impl Send + 'static) {
        self.submit(channel, Work::Fold(None), |_| drop(memory));
    }

    /// `None` if the memory is not Conga's, and so cannot be mapped.
    pub(crate) fn lend(&self, span: &Span, to: NodeId) -> Option<DeviceLoan> {
        let handle = *span.memory().handle()?;
        self.borrowers.add(handle.allocation, to).then_some(DeviceLoan {
            handle,
            offset: span.bytes().start as u64,
            len: span.len() as u64,
            writable: 0,
            ticket: 0,
        })
    }

    /// Waits until the device is open.
    pub async fn driver(&self) -> Result<Arc<dyn Driver>> {
        self.ask(Command::Driver).await
    }

    pub async fn allocate(&self, domain: &Domain, bytes: usize) -> Result<Span> {
        self.ask(|answer| Command::Allocate(domain.clone(), bytes, answer)).await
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
    open: Mutex<BTreeMap<usize, Arc<Device>>>,
}

impl Devices {
    pub(crate) fn new(transport: Arc<Transport>) -> Self {
        Self { transport, open: Mutex::default() }
    }

    pub fn get(&self, ordinal: usize) -> Result<Arc<Device>> {
        self.get_with(ordinal, move || Ok(Cuda::open(ordinal)?))
    }

    fn get_with(
        &self,
        ordinal: usize,
        open: impl FnOnce() -> Result<Arc<dyn Driver>> + Send + 'static,
    ) -> Result<Arc<Device>> {
        let mut devices = self.open.lock();
        self.transport.check_running()?;
        if let Some(device) = devices.get(&ordinal) {
            return Ok(device.clone());
        }
        let (address, mailbox) = actix::dev::channel::channel(0);
        let borrowers = Arc::<Borrowers>::default();
        let owner = Owner { ordinal, transport: self.transport.clone(), borrowers: borrowers.clone() };
        let serve = move || {
            let system = System::new();
            system.block_on(async { Context::with_receiver(mailbox).run(DeviceActor::new(open(), owner)) });
            let _ = system.run();
        };
        let thread = std::thread::Builder::new().name(format!("conga-gpu{ordinal}")).spawn(serve);
        let thread = Mutex::new(Some(thread.map_err(|error| Error::system("start a thread", error))?));
        let device = Arc::new(Device { ordinal, actor: Addr::new(address), borrowers, thread });
        Ok(devices.entry(ordinal).or_insert(device).clone())
    }

    /// The peer wants to free an allocation. It is told once every device here has let go of it.
    pub(crate) fn unmap(&self, peer: &Arc<Link>, allocation: u64) {
        let request = Arc::new(store::UnmapRequest { peer: peer.clone(), allocation });
        self.open.lock().values().for_each(|device| device.actor.do_send(Command::Unmap(request.clone())));
    }

    pub(crate) fn unmapped(&self, peer: NodeId, allocation: u64) {
        self.open.lock().values().for_each(|device| device.borrowers.remove(allocation, peer));
    }

    /// Returns once no device touches any buffer.
    pub(crate) fn stop(&self) {
        let devices = std::mem::take(&mut *self.open.lock());
        for device in devices.into_values() {
            device.actor.do_send(Command::Stop);
            device.thread.lock().take().map(JoinHandle::join);
        }
    }
}
