//! A stand-in for a GPU whose operations take effect late, at random, and that checks how it is used.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize};
use std::sync::{Arc, Weak};

use conga_core::memory::{MemoryFailure, MemoryKind};
use conga_core::{Error, Result};
use conga_kernels::cpu::{self, Source};
use conga_kernels::device::{Driver, Handle, Memory, Op, Pinned, Span, Stream};
use parking_lot::Mutex;

/// What the ranks of one test share, as processes share a GPU.
#[derive(Default)]
pub struct Card {
    allocations: Mutex<HashMap<u64, Weak<Contents>>>,
    pub pins: AtomicUsize,
    pub maps: AtomicUsize,
    pub freed_while_mapped: AtomicBool,
}

impl Card {
    pub fn live_allocations(&self) -> usize {
        self.allocations.lock().values().filter(|contents| contents.strong_count() > 0).count()
    }
}

type Contents = Mutex<Vec<u8>>;

struct Fake {
    contents: Arc<Contents>,
    handle: Option<Handle>,
    card: Arc<Card>,
}

impl Memory for Fake {
    fn address(&self) -> u64 {
        0
    }

    fn handle(&self) -> Option<&Handle> {
        self.handle.as_ref()
    }
}

impl Drop for Fake {
    fn drop(&mut self) {
        if self.handle.is_some() && Arc::strong_count(&self.contents) > 1 {
            self.card.freed_while_mapped.store(true, SeqCst);
        }
    }
}

fn contents(span: &Span) -> &Contents {
    &(&**span.memory() as &dyn Any).downcast_ref::<Fake>().expect("the double's own memory").contents
}

pub fn read(span: &Span) -> bytes::Bytes {
    conga_core::wire::aligned_copy(&contents(span).lock()[span.bytes()])
}

pub fn write(span: &Span, bytes: &[u8]) {
    contents(span).lock()[span.bytes()].copy_from_slice(bytes);
}

/// Work on the user's stream, which happens only when one of Conga's streams waits for it.
pub struct UserWork(pub Span, pub Vec<u8>);

pub struct Double {
    card: Arc<Card>,
    /// Allocations and pins that succeed before one fails.
    pub allocations_left: AtomicIsize,
    pub broken: AtomicBool,
    pub stalled: AtomicBool,
    pub stalls_on_mapping: AtomicBool,
}

impl Double {
    pub fn new(card: &Arc<Card>) -> Arc<Self> {
        Arc::new(Self {
            card: card.clone(),
            allocations_left: isize::MAX.into(),
            broken: false.into(),
            stalled: false.into(),
            stalls_on_mapping: false.into(),
        })
    }

    /// Memory that cannot be mapped, like a cudarc slice.
    pub fn foreign(&self, bytes: usize) -> Span {
        self.span(Arc::new(Mutex::new(vec![0xee; bytes])), None)
    }

    fn span(&self, contents: Arc<Contents>, handle: Option<Handle>) -> Span {
        let len = contents.lock().len();
        Span::new(Arc::new(Fake { contents, handle, card: self.card.clone() }), len)
    }

    fn charge(&self, bytes: usize) -> Result<()> {
        if self.allocations_left.fetch_sub(1, SeqCst) > 0 {
            Ok(())
        } else {
            Err(MemoryFailure::physical(MemoryKind::Device, bytes, Some(0)).into())
        }
    }
}

impl Driver for Double {
    fn allocate(&self, bytes: usize) -> Result<Span> {
        self.charge(bytes)?;
        let (contents, mut allocations) = (Arc::new(Mutex::new(vec![0xee; bytes])), self.card.allocations.lock());
        let allocation = allocations.len() as u64;
        allocations.insert(allocation, Arc::downgrade(&contents));
        Ok(self.span(contents, Some(Handle { allocation, len: bytes as u64, ipc: [0; 64] })))
    }

    fn map(&self, handle: &Handle) -> Result<Span> {
        self.stalled.fetch_or(self.stalls_on_mapping.load(SeqCst), SeqCst);
        self.card.maps.fetch_add(1, SeqCst);
        Ok(self.span(self.card.allocations.lock()[&handle.allocation].upgrade().expect("it is not freed"), None))
    }

    fn pin(&self, bytes: usize) -> Result<Pinned> {
        self.card.pins.fetch_add(1, SeqCst);
        self.charge(bytes).map(|()| Box::new(vec![0xdd_u8; bytes]) as Pinned)
    }

    fn stream(self: Arc<Self>) -> Result<Box<dyn Stream>> {
        Ok(Box::new(Late { driver: self, batches: VecDeque::new(), random: fastrand::Rng::with_seed(1) }))
    }
}

struct Late {
    driver: Arc<Double>,
    batches: VecDeque<Vec<Op>>,
    random: fastrand::Rng,
}

impl Stream for Late {
    fn submit(&mut self, batch: Vec<Op>) {
        self.batches.push_back(batch);
    }

    fn poll(&mut self) -> Option<(Vec<Op>, Result<()>)> {
        let mut batch =
            (self.random.u8(..8) == 0 && !self.driver.stalled.load(SeqCst)).then(|| self.batches.pop_front())??;
        if self.driver.broken.load(SeqCst) {
            return Some((batch, Err(Error::Device { ordinal: 0, problem: "an illegal instruction".into() })));
        }
        batch.iter_mut().for_each(perform);
        Some((batch, Ok(())))
    }
}

/// What the double takes every [`Kernel`](conga_kernels::device::Kernel) to do. The order of its operands matters.
pub fn shift_and_add(totals: &mut [u8], next: &[u8]) {
    totals.iter_mut().zip(next).for_each(|(total, next)| *total = total.wrapping_mul(3).wrapping_add(*next));
}

fn perform(op: &mut Op) {
    match op {
        Op::After(fence) => fence.downcast_ref().into_iter().for_each(|UserWork(span, bytes)| write(span, bytes)),
        Op::Clear(span) => write(span, &vec![0; span.len()]),
        Op::Combine { totals, next, .. } => {
            let mut result = read(totals).to_vec();
            shift_and_add(&mut result, &read(next));
            write(totals, &result);
        }
        Op::Copy { from, into } => write(into, &read(from)),
        Op::Upload { from, into } => write(into, &from[..into.len()]),
        Op::Download { from, into } => into[..from.len()].copy_from_slice(&read(from)),
        Op::Fold { reduction, sources, into, stage, write_back } => {
            let values: Vec<_> = sources.iter().map(|(span, stage)| (read(span), *stage)).collect();
            let inputs: Vec<_> = values.iter().map(|(bytes, stage)| Source::Bytes(bytes, *stage)).collect();
            let mut words = vec![0u64; into.len().div_ceil(8)];
            let result = &mut bytemuck::cast_slice_mut(&mut words)[..into.len()];
            cpu::fold(*reduction, &inputs, result, *stage);
            let written = sources.iter().enumerate().filter(|(index, _)| *write_back >> index & 1 != 0);
            written.map(|(_, (span, _))| span).chain([&*into]).for_each(|span| write(span, result));
        }
    }
}
