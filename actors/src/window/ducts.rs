//! Ducts, which lie in their reader's part of a window.
//!
//! A neighbour writes there directly. Any other writer fills a duct of the same kind in its own part, which its
//! worker empties over the link, one batch at a time. So a put never waits, and nothing queues without bound.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use conga_core::wire::window::Verb;
use conga_core::{DataType, Error, ReduceOp, Result};
use conga_kernels::cpu::{self, Source};
use conga_kernels::{Reduction, Stage};
use conga_shm::window::duct::{Keeps, Reader, Writer};
use conga_shm::window::{DuctCells, WindowMemory};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::queue::OperationQueue;
use super::{Opened, Part};

#[derive(Clone, Copy, Debug)]
pub struct DuctShape {
    pub keeps: Keeps,
    pub value_bytes: usize,
    pub data_type: DataType,
}

impl DuctShape {
    /// The memory that one duct takes.
    pub fn bytes(self) -> usize {
        DuctCells::place(self.value_bytes, self.keeps.cells())
    }

    fn cells(self, memory: &Arc<WindowMemory>, index: usize) -> Result<DuctCells> {
        if index >= memory.extent.bytes as usize / self.bytes() {
            return Err(Error::malformed("a duct lies outside its window"));
        }
        Ok(DuctCells { memory: memory.clone(), start: index * self.bytes(), value_bytes: self.value_bytes })
    }

    fn write(self, writer: &mut Writer<DuctCells>, puts: u64, value: Option<&[u8]>) {
        let reduction = Reduction { data_type: self.data_type, op: ReduceOp::Sum, ranks: 1 };
        writer.write(puts, value, |sum, next| {
            cpu::fold(reduction, &[Source::Destination, Source::Bytes(next, Stage::Final)], sum, Stage::Final);
        });
    }
}

/// The writers that this rank's worker runs for other ranks.
pub(super) struct Feeds {
    shape: DuctShape,
    writers: Mutex<HashMap<usize, Writer<DuctCells>>>,
}

impl Feeds {
    pub fn new(shape: DuctShape) -> Self {
        Self { shape, writers: Mutex::default() }
    }
}

impl Part {
    fn feeds(&self) -> Result<&Feeds> {
        self.feeds.as_ref().ok_or_else(|| Error::malformed("a window has no ducts"))
    }

    pub(super) fn feed(&self, index: usize, puts: u64, value: &[u8]) -> Result<()> {
        let Feeds { shape, writers } = self.feeds()?;
        if ![0, shape.value_bytes].contains(&value.len()) {
            return Err(Error::malformed("a duct's value has the wrong length"));
        }
        let (cells, mut writers) = (shape.cells(&self.memory, index)?, writers.lock());
        let writer = writers.entry(index).or_insert_with(|| Writer::new(cells, shape.keeps));
        shape.write(writer, puts, Some(value).filter(|value| !value.is_empty()));
        Ok(())
    }
}

#[derive(Default)]
struct Signal {
    put: Notify,
    dropped: AtomicBool,
}

pub struct Inlet {
    writer: Writer<DuctCells>,
    shape: DuctShape,
    puts: u64,
    queue: Arc<OperationQueue>,
    /// Set if the reader is on another host. It wakes the relaying task, which reports how many puts have reached the
    /// reader's rank.
    relay: Option<(Arc<Signal>, watch::Receiver<u64>)>,
    window: Arc<Opened>,
}

pub struct Outlet {
    pub reader: Reader<DuctCells>,
    _window: Arc<Opened>,
}

impl Opened {
    pub fn outlet(self: &Arc<Self>, index: usize) -> Result<Outlet> {
        let shape = self.part.feeds()?.shape;
        Ok(Outlet { reader: Reader::new(shape.cells(&self.part.memory, index)?, shape.keeps), _window: self.clone() })
    }

    /// Opens the writing end of duct `index` on `rank`. If that rank is no neighbour, values are relayed through this
    /// rank's unused duct `spare`.
    pub async fn inlet(self: &Arc<Self>, rank: usize, index: usize, spare: usize) -> Result<Inlet> {
        let (attached, shape, queue) =
            (self.attach(rank).await?, self.part.feeds()?.shape, self.target(rank)?.queue.clone());
        let (cells, relay) = match &attached.memory {
            Some(memory) => (shape.cells(memory, index)?, None),
            None => {
                let (signal, (relayed, heard)) = (Arc::<Signal>::default(), watch::channel(0));
                let (outlet, queue, told) = (self.outlet(spare)?, queue.clone(), signal.clone());
                self.windows.spawn(async move { drop(relay(outlet, shape, &queue, index, &told, &relayed).await) });
                (shape.cells(&self.part.memory, spare)?, Some((signal, heard)))
            }
        };
        Ok(Inlet { writer: Writer::new(cells, shape.keeps), shape, puts: 0, queue, relay, window: self.clone() })
    }
}

async fn relay(
    outlet: Outlet,
    shape: DuctShape,
    queue: &Arc<OperationQueue>,
    index: usize,
    signal: &Signal,
    relayed: &watch::Sender<u64>,
) -> Result<()> {
    let (Outlet { mut reader, _window: window }, mut value, mut told) = (outlet, vec![0; shape.value_bytes], 0);
    loop {
        let (is_last, mut ticket) = (signal.dropped.load(Acquire), None);
        for _ in 0..if let Keeps::Oldest(capacity) = shape.keeps { capacity } else { 1 } {
            let (has_value, puts) = (reader.read(&mut value), reader.received() + reader.missed());
            if std::mem::replace(&mut told, puts) == puts {
                break;
            }
            let request = window.part.request(Verb::Feed, index as u64, puts);
            ticket = Some(queue.ask(&window.part, request, if has_value { &value } else { &[] })?);
        }
        match ticket {
            Some(ticket) => ticket.await.map(|_| _ = relayed.send_replace(told))?,
            None if is_last => return Ok(()),
            None => signal.put.notified().await,
        }
    }
}

impl Inlet {
    pub fn put(&mut self, value: &[u8]) -> Result<()> {
        self.queue.check()?;
        self.puts += 1;
        self.shape.write(&mut self.writer, self.puts, Some(value));
        if let Some((signal, _)) = &self.relay {
            signal.put.notify_one();
            self.window.windows.services.worker.leave_sending();
        }
        Ok(())
    }

    pub async fn flush(&mut self) -> Result<()> {
        let Some((_, relayed)) = &mut self.relay else { return Ok(()) };
        let (Part { name, deadline, waits, .. }, puts, queue) = (&*self.window.part, self.puts, &self.queue);
        if *relayed.borrow() >= puts {
            return Ok(());
        }
        let flushed = async {
            if relayed.wait_for(|relayed| *relayed >= puts).await.is_ok() {
                return Ok(());
            }
            queue.check().and(Err(self.window.problem("a duct's values no longer reach their reader")))
        };
        waits.watch(*deadline, flushed, || format!("flushing duct {name:?} to rank {}", queue.to.0)).await
    }
}

impl Drop for Inlet {
    fn drop(&mut self) {
        if let Some((signal, _)) = &self.relay {
            signal.dropped.store(true, Release);
            signal.put.notify_one();
        }
    }
}
