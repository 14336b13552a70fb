//! Holds a user's stream back until a call has ended.
//!
//! A *gate* is a stream's wait for a word in pinned memory to reach a number. The host opens it with a plain store,
//! which no state of the driver can prevent. While one is closed, a call that waits for all of the GPU's streams must not
//! be made by any thread that the gate waits for: freeing, unmapping, and loading a kernel are such calls.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use conga_core::{Error, Result};
use cudarc::driver::{CudaStream, DevicePtrMut, SyncOnDrop, sys};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use super::buffer::follow_default_stream;
use super::thread_state::{Guarded, ThreadStateGuard, check_uncaptured};
use super::{Cuda, DeviceMemory, Fence, Pinned, Span};

/// Counts one GPU's closed gates, for all ranks in the process.
#[derive(Default)]
struct GateCount {
    closed: AtomicUsize,
    /// Closing a gate takes this lock for writing.
    closing: RwLock<()>,
}

/// Proof that no gate of the GPU is closed. None closes while it lives.
pub struct AllGatesOpen {
    _closing: RwLockReadGuard<'static, ()>,
}

pub(super) struct GateWord {
    pinned: Pinned,
    on_device: u64,
}

impl GateWord {
    fn get(&self) -> &AtomicU32 {
        // SAFETY: pinned memory is aligned, and this is the only way to these four bytes.
        unsafe { AtomicU32::from_ptr(self.pinned.bytes.cast()) }
    }
}

impl Cuda {
    fn gate_count(&self) -> &'static GateCount {
        static ALL: Mutex<BTreeMap<usize, &GateCount>> = Mutex::new(BTreeMap::new());
        ALL.lock().entry(self.ordinal()).or_insert_with(|| Box::leak(Box::default()))
    }

    pub fn all_gates_open(&self) -> Option<AllGatesOpen> {
        let gate_count = self.gate_count();
        let _closing = gate_count.closing.read_recursive();
        (gate_count.closed.load(SeqCst) == 0).then_some(AllGatesOpen { _closing })
    }

    /// Words are used again and never freed, since a stream may look at one long after its last gate has opened.
    fn word(&self) -> Result<Arc<GateWord>> {
        let mut words = self.words.lock();
        if let Some(word) = words.iter().find(|word| Arc::strong_count(word) == 1) {
            return Ok(word.clone());
        }
        let (pinned, mut on_device) = (self.pin(size_of::<u32>())?, 0);
        // SAFETY: it is mapped, pinned memory.
        let find = || unsafe { sys::cuMemHostGetDevicePointer_v2(&mut on_device, pinned.bytes.cast(), 0) }.result();
        self.attempt("map pinned memory", find)?;
        words.push(Arc::new(GateWord { pinned, on_device }));
        Ok(words[words.len() - 1].clone())
    }
}

/// A stream's gates, which open in the order in which they closed.
pub struct Gates {
    word: Arc<GateWord>,
    numbers: Mutex<Numbers>,
    stream: Guarded<Arc<CudaStream>>,
    cuda: Arc<Cuda>,
}

struct Numbers {
    /// The number of the latest gate that closed.
    last: u64,
    /// The numbers of the gates that are still closed.
    closed: BTreeSet<u64>,
}

/// It opens when it is dropped.
pub struct Gate {
    gates: Arc<Gates>,
    /// Set once it has closed.
    number: Mutex<Option<u64>>,
}

impl Gates {
    pub fn new(cuda: Arc<Cuda>, stream: Arc<CudaStream>) -> Result<Arc<Self>> {
        let stream = Guarded::new(stream);
        if stream.context().cu_ctx() != cuda.context.cu_ctx() {
            return Err(Error::invalid(format!("the stream is not one of GPU {}'s primary context", cuda.ordinal())));
        }
        let word = cuda.word()?;
        let last = word.get().load(SeqCst).into();
        let gates = Self { word, numbers: Mutex::new(Numbers { last, closed: BTreeSet::new() }), stream, cuda };
        gates.check_uncaptured()?;
        // This wait is already satisfied. It checks that the driver supports such waits.
        gates.wait_for(last).map(|()| Arc::new(gates))
    }

    fn check_uncaptured(&self) -> Result<()> {
        // SAFETY: the stream is this context's.
        unsafe { check_uncaptured(&self.cuda.context, self.stream.cu_stream()) }
    }

    fn wait_for(&self, number: u64) -> Result<()> {
        let (stream, at_least) = (self.stream.cu_stream(), sys::CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ);
        // SAFETY: the word lives as long as the `Cuda`, whose end waits for the streams. The comparison wraps.
        let wait =
            || unsafe { sys::cuStreamWaitValue32_v2(stream, self.word.on_device, number as u32, at_least as u32) };
        self.cuda.attempt("make a stream wait", || wait().result())
    }

    pub fn is_any_closed(&self) -> bool {
        !self.numbers.lock().closed.is_empty()
    }

    /// Opens one gate or all. The stream passes it once it has passed the earlier ones.
    pub fn open(&self, which: Option<u64>) {
        let Numbers { last, closed } = &mut *self.numbers.lock();
        let opened = match which {
            Some(number) => usize::from(closed.remove(&number)),
            None => std::mem::take(closed).len(),
        };
        self.word.get().store(closed.first().map_or(*last, |first| first - 1) as u32, SeqCst);
        self.cuda.gate_count().closed.fetch_sub(opened, SeqCst);
    }

    /// Gives `begin` the buffers as they will be once the stream has come this far, and a gate. Later work on the
    /// stream, and on the buffers, waits for that gate.
    pub fn around<T, R>(
        self: &Arc<Self>,
        buffers: &mut [&mut dyn DevicePtrMut<T>],
        begin: impl FnOnce(Vec<DeviceMemory>, &Arc<Gate>) -> R,
    ) -> Result<R> {
        let (stream, ordinal, mut untracked) = (&**self.stream, self.cuda.ordinal(), Vec::new());
        self.check_uncaptured()?;
        for own in buffers.iter().map(|buffer| buffer.stream()) {
            if own.context().cu_ctx() != self.cuda.context.cu_ctx() {
                return Err(Error::invalid(format!("a buffer is not on GPU {ordinal}, as the stream is")));
            }
            // SAFETY: the stream is this context's.
            unsafe { check_uncaptured(&self.cuda.context, own.cu_stream()) }?;
            if own.cu_stream() != stream.cu_stream() && !own.context().is_managing_stream_synchronization() {
                self.cuda.attempt("wait for a buffer's stream", || stream.join(own))?;
                untracked.push(own.clone());
            }
        }
        let guard = ThreadStateGuard::begin();
        let lens = Vec::from_iter(buffers.iter().map(|buffer| buffer.num_bytes()));
        let (addresses, uses): (Vec<_>, _) = buffers.iter_mut().map(|buffer| buffer.device_ptr_mut(stream)).unzip();
        let gate = Arc::new(Gate { gates: self.clone(), number: Mutex::new(None) });
        // The gate closes even if `begin` panics, since a call may have begun.
        let mut closing = CloseOnDrop { gate: Some(gate.clone()), _uses: Guarded::new(uses), untracked };
        drop(guard);
        let spans = Vec::from_iter(addresses.into_iter().zip(lens).map(|(address, len)| Span::at(address, len)));
        if spans.iter().any(|span| span.handle().is_some()) {
            follow_default_stream(stream)?;
        }
        // SAFETY: the stream is this context's.
        let ready = unsafe { Fence::record(&self.cuda.context, stream.cu_stream()) }?;
        let begun =
            begin(spans.into_iter().map(|span| DeviceMemory { ordinal, span, ready: ready.clone() }).collect(), &gate);
        closing.close().map(|()| begun)
    }
}

struct CloseOnDrop<'a> {
    gate: Option<Arc<Gate>>,
    /// Dropping them tells cudarc that the buffers are in use up to that point of the stream.
    _uses: Guarded<Vec<SyncOnDrop<'a>>>,
    /// The buffers' own streams, where cudarc does not order them.
    untracked: Vec<Arc<CudaStream>>,
}

impl CloseOnDrop<'_> {
    fn close(&mut self) -> Result<()> {
        let Some(gate) = self.gate.take() else { return Ok(()) };
        let Gates { numbers, stream, cuda, .. } = &*gate.gates;
        cuda.load_users_kernels();
        let closing = cuda.gate_count().closing.write();
        let number = {
            let Numbers { last, closed } = &mut *numbers.lock();
            cuda.gate_count().closed.fetch_add(1, SeqCst);
            *last += 1;
            closed.insert(*last);
            *last
        };
        drop(closing);
        *gate.number.lock() = Some(number);
        gate.gates.wait_for(number)?;
        self.untracked.iter().try_for_each(|own| cuda.attempt("hold a buffer's stream back", || own.join(stream)))
    }
}

impl Drop for CloseOnDrop<'_> {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

impl Gate {
    /// Opens it, whoever still holds it.
    pub fn open(&self) {
        if let Some(number) = self.number.lock().take() {
            self.gates.open(Some(number));
        }
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.open();
    }
}
