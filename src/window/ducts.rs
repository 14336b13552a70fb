//! Ducts: one-way channels that never wait, modelled on those of the Conduit library.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use conga_actors::window::{self, DuctShape, Keeps, Opened, PartSpec};
use conga_core::NodeId;
use conga_core::limits::{self, DUCT_VALUE_BYTES, NAME_BYTES};
use futures::TryFutureExt;
use futures::future::{BoxFuture, try_join_all};

use super::topology::Wiring;
use super::{Topology, element_name};
use crate::{Element, Error, Group, Result};

/// What a duct does with values that its reader has not taken yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DuctKind {
    /// Each replaces the one before.
    Latest,
    /// This many wait, and later ones are dropped. Between hosts, as many again may be on their way.
    Bounded(usize),
    /// They are added up, so none is lost.
    Accumulating,
}

/// This rank's ends of a set of ducts, in the order that their [`Topology`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ducts<T> {
    /// The ends that it writes to.
    pub inlets: Vec<Inlet<T>>,
    /// The ends that it reads from.
    pub outlets: Vec<Outlet<T>>,
}

/// The writing end of a duct. It works from any thread, and needs no runtime.
pub struct Inlet<T> {
    duct: window::Inlet,
    reader: usize,
    element: PhantomData<fn(T)>,
}

/// The reading end of a duct. It works from any thread, and needs no runtime.
pub struct Outlet<T> {
    duct: window::Outlet,
    writer: usize,
    element: PhantomData<fn() -> T>,
}

impl Group {
    /// Makes a duct for each edge of `topology`. Every rank calls it with the same arguments. The call opens this
    /// rank's window of that name, and the future waits until the ranks that it writes to have called.
    ///
    /// # Cancel safety
    /// Dropping the future closes this rank's ends.
    pub fn ducts<T: Element>(
        &self,
        name: &str,
        kind: DuctKind,
        topology: &Topology,
    ) -> impl Future<Output = Result<Ducts<T>>> + Send + use<T> {
        let nodes = self.members().nodes.clone();
        let (keeps, called) = match kind {
            DuctKind::Latest => (Keeps::Latest, "latest-value ducts".into()),
            DuctKind::Bounded(capacity) => (Keeps::Oldest(capacity as u64), format!("ducts for {capacity} values")),
            DuctKind::Accumulating => (Keeps::Sum, "accumulating ducts".into()),
        };
        let opened = topology.wiring(self.rank(), self.size()).and_then(|wiring| {
            limits::check("bytes in a window's name", NAME_BYTES, name.len())?;
            limits::check("bytes in a duct's value", DUCT_VALUE_BYTES, size_of::<T>())?;
            let description = format!("{called} of {} over {}", element_name::<T>(), wiring.name);
            let adds = T::LOCATED.is_none() && crate::ReduceOp::Sum.supports(T::DATA_TYPE);
            if kind == DuctKind::Bounded(0) || (kind == DuctKind::Accumulating && !adds) {
                return Err(Error::invalid(format!("there are no {description}")));
            }
            let shape = DuctShape { keeps, value_bytes: size_of::<T>(), data_type: T::DATA_TYPE };
            let bytes = shape.bytes().saturating_mul(wiring.writers.len() + wiring.readers.len()) as u64;
            let spec = PartSpec { kind: description, bytes, ducts: Some(shape), ..self.window::<T>(name, 0).spec() };
            Ok((Opened::open(&self.node().windows, spec)?, wiring))
        });
        let ends = connect(nodes, opened);
        async move {
            let (inlets, outlets) = ends.await?;
            let inlets = inlets.into_iter().map(|(duct, reader)| Inlet { duct, reader, element: PhantomData });
            let outlets = outlets.into_iter().map(|(duct, writer)| Outlet { duct, writer, element: PhantomData });
            Ok(Ducts { inlets: inlets.collect(), outlets: outlets.collect() })
        }
    }
}

/// Each end of a duct, with the rank at its other end.
type Ends = (Vec<(window::Inlet, usize)>, Vec<(window::Outlet, usize)>);

fn connect(nodes: Arc<[NodeId]>, opened: Result<(Arc<Opened>, Wiring)>) -> BoxFuture<'static, Result<Ends>> {
    Box::pin(async move {
        let (window, Wiring { writers, readers, .. }) = opened?;
        let outlets = writers.iter().enumerate().map(|(index, writer)| Ok((window.outlet(index)?, *writer)));
        let inlets = readers.into_iter().zip(writers.len()..).map(|((reader, outlet), spare)| {
            window.inlet(nodes[reader].index(), outlet, spare).map_ok(move |inlet| (inlet, reader))
        });
        let (outlets, inlets) = (outlets.collect::<Result<_>>()?, inlets.collect::<Vec<_>>());
        Ok((try_join_all(inlets).await?, outlets))
    })
}

impl<T: Element> Inlet<T> {
    /// The reader's rank in the group.
    pub fn reader(&self) -> usize {
        self.reader
    }

    /// Writes a value. It never waits, and fails only if the reader's rank is lost or this one has shut down.
    pub fn put(&mut self, value: &T) -> Result<()> {
        self.duct.put(bytemuck::bytes_of(value))
    }

    /// Waits until the reader's rank has all that was put, or knows that it was missed.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn flush(&mut self) -> Result<()> {
        self.duct.flush().await
    }
}

impl<T: Element> Outlet<T> {
    /// The writer's rank in the group.
    pub fn writer(&self) -> usize {
        self.writer
    }

    /// The latest value, the oldest one or the sum, if there is one that has not been taken. It never waits, and
    /// a value is always whole.
    pub fn take(&mut self) -> Option<T> {
        let mut value = T::zeroed();
        self.duct.reader.read(bytemuck::bytes_of_mut(&mut value)).then_some(value)
    }

    /// How many puts have been taken so far, alone or in sums.
    pub fn received(&self) -> u64 {
        self.duct.reader.received()
    }

    /// How many puts so far were replaced by one that has been taken, or dropped.
    pub fn missed(&self) -> u64 {
        self.duct.reader.missed()
    }
}

impl<T> fmt::Debug for Inlet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inlet").field("reader", &self.reader).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for Outlet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outlet").field("writer", &self.writer).finish_non_exhaustive()
    }
}
