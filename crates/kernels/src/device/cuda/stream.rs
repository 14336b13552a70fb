//! Batches of operations on a CUDA stream, each followed by an event.

use std::collections::VecDeque;
use std::sync::Arc;

use conga_core::Result;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, result, sys};

use super::thread_state::{Guarded, check_uncaptured};
use super::{Cuda, Op, within};

/// A point in a user's stream. Conga's streams never wait for one, since other calls' work would queue behind it.
#[derive(Clone)]
pub struct Fence(Arc<Guarded<CudaEvent>>);

impl Fence {
    /// # Safety
    /// `stream` is a live stream of `context`.
    pub(super) unsafe fn record(context: &Arc<CudaContext>, stream: sys::CUstream) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { check_uncaptured(context, stream) }?;
        within(context, "record an event", || {
            let event = context.new_event(None)?;
            // SAFETY: as above.
            unsafe { result::event::record(event.cu_event(), stream) }?;
            Ok(Self(Arc::new(Guarded::new(event))))
        })
    }

    pub fn is_reached(&self) -> Result<bool> {
        within(self.0.context(), "wait for the user's stream", || self.0.try_is_complete())
    }
}

impl Cuda {
    /// Queues one operation.
    ///
    /// # Safety
    /// `op` stays alive and untouched until the stream has passed it.
    pub unsafe fn enqueue(&self, stream: &CudaStream, op: &mut Op) -> Result<()> {
        let raw = stream.cu_stream();
        match op {
            Op::Fold { reduction, sources, into, stage, write_back } => {
                self.fold(stream, *reduction, sources, into, *stage, *write_back)
            }
            Op::Combine { kernel, totals, next } => self.combine(stream, kernel, totals, next),
            Op::Clear(span) => self.attempt("clear memory", || {
                // SAFETY: the span is held until the batch's event.
                unsafe { result::memset_d8_async(span.address(), 0, span.len(), raw) }
            }),
            Op::Copy { from, into } => self.attempt("copy", || {
                assert_eq!(from.len(), into.len());
                // SAFETY: the spans are of one length, and are held until the batch's event.
                unsafe { result::memcpy_dtod_async(into.address(), from.address(), into.len(), raw) }
            }),
            // SAFETY: both sides are of one length, and are held until the batch's event.
            Op::Upload { from, into } => self.attempt("copy to the device", || unsafe {
                result::memcpy_htod_async(into.address(), &from[..into.len()], raw)
            }),
            // SAFETY: as for an upload.
            Op::Download { from, into } => self.attempt("copy from the device", || unsafe {
                result::memcpy_dtoh_async(&mut into[..from.len()], from.address(), raw)
            }),
        }
    }

    /// Runs a batch, and waits for it.
    pub fn run(&self, mut batch: Vec<Op>) -> Result<Vec<Op>> {
        // SAFETY: the batch is kept until the stream has finished.
        let queued = batch.iter_mut().try_for_each(|op| unsafe { self.enqueue(&self.user_stream, op) });
        self.attempt("finish an operation", || self.user_stream.synchronize()).and(queued).map(|()| batch)
    }
}

/// Runs batches of operations in order, and holds their memory until they have finished. Use it during a
/// [`ThreadStateGuard`](super::ThreadStateGuard).
pub struct Stream {
    cuda: Arc<Cuda>,
    stream: Arc<CudaStream>,
    batches: VecDeque<(Vec<Op>, Result<Option<CudaEvent>>)>,
    spare_events: Vec<CudaEvent>,
}

impl Stream {
    pub fn new(cuda: Arc<Cuda>) -> Result<Self> {
        // Peers wait for this work, so it goes before the user's. The driver clamps the priority to its highest.
        let stream = cuda.attempt("create a stream", || cuda.context.new_stream_with_priority(i32::MIN))?;
        Ok(Self { cuda, stream, batches: VecDeque::new(), spare_events: Vec::new() })
    }

    fn mark(&mut self) -> Result<CudaEvent> {
        self.cuda.attempt("record an event", || {
            let event = self.spare_events.pop().map_or_else(|| self.cuda.context.new_event(None), Ok)?;
            event.record(&self.stream).map(|()| event)
        })
    }

    pub fn submit(&mut self, mut batch: Vec<Op>) {
        // An empty batch gets no event, since even that needs a time slice on the GPU, which is slow when processes
        // share it.
        let idle = batch.is_empty();
        let event = batch
            .iter_mut()
            // SAFETY: the batch is kept until its event, or until the stream has finished.
            .try_for_each(|op| unsafe { self.cuda.enqueue(&self.stream, op) })
            .and_then(|()| (!idle).then(|| self.mark()).transpose());
        if event.is_err() {
            // What was queued before the failure still uses the batch's memory.
            let _ = self.stream.synchronize();
        }
        self.batches.push_back((batch, event));
    }

    pub fn finish(&self) {
        let _ = self.stream.synchronize();
    }

    /// The oldest batch, once the device has let go of it.
    pub fn poll(&mut self) -> Option<(Vec<Op>, Result<()>)> {
        let finished = match &self.batches.front()?.1 {
            Ok(None) => Ok(true),
            Ok(Some(event)) => self.cuda.attempt("finish an operation", || event.try_is_complete()),
            Err(error) => Err(error.clone()),
        };
        let (batch, event) = (finished != Ok(false)).then(|| self.batches.pop_front())??;
        self.spare_events.extend(event.ok().flatten());
        Some((batch, finished.map(drop)))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.finish();
    }
}
