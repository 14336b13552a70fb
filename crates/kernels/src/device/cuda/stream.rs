//! Batches of operations on a CUDA stream, each followed by an event.

use std::collections::VecDeque;
use std::sync::Arc;

use conga_core::{Error, Result};
use cudarc::driver::{CudaEvent, CudaStream, result};

use super::Cuda;
use crate::device::{Op, Stream};

impl Cuda {
    /// Queues one operation, whose memory the caller holds until the stream has passed it.
    pub fn enqueue(&self, stream: &CudaStream, op: &mut Op) -> Result<()> {
        let raw = stream.cu_stream();
        match op {
            Op::After(fence) => {
                let event = fence.downcast_ref::<CudaEvent>().ok_or_else(|| Error::invalid("not a CUDA buffer"))?;
                // SAFETY: both are alive. cudarc's own call refuses an event from another `CudaContext` value.
                self.attempt("wait for the user's stream", || unsafe {
                    cudarc::driver::sys::cuStreamWaitEvent(raw, event.cu_event(), 0).result()
                })
            }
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
        let queued = batch.iter_mut().try_for_each(|op| self.enqueue(&self.user_stream, op));
        self.attempt("finish an operation", || self.user_stream.synchronize()).and(queued).map(|()| batch)
    }
}

pub(super) struct Queue {
    cuda: Arc<Cuda>,
    stream: Arc<CudaStream>,
    batches: VecDeque<(Vec<Op>, Result<Option<CudaEvent>>)>,
    spare_events: Vec<CudaEvent>,
}

impl Queue {
    pub fn new(cuda: Arc<Cuda>) -> Result<Self> {
        let stream = cuda.attempt("create a stream", || cuda.context.new_stream())?;
        Ok(Self { cuda, stream, batches: VecDeque::new(), spare_events: Vec::new() })
    }

    fn mark(&mut self) -> Result<CudaEvent> {
        self.cuda.attempt("record an event", || {
            let event = self.spare_events.pop().map_or_else(|| self.cuda.context.new_event(None), Ok)?;
            event.record(&self.stream).map(|()| event)
        })
    }
}

impl Stream for Queue {
    fn submit(&mut self, mut batch: Vec<Op>) {
        // Even an event needs a turn on the GPU, which is dear when processes share it.
        let idle = batch.is_empty();
        let event = batch
            .iter_mut()
            .try_for_each(|op| self.cuda.enqueue(&self.stream, op))
            .and_then(|()| (!idle).then(|| self.mark()).transpose());
        if event.is_err() {
            // What was queued before the failure still uses the batch's memory.
            let _ = self.stream.synchronize();
        }
        self.batches.push_back((batch, event));
    }

    fn poll(&mut self) -> Option<(Vec<Op>, Result<()>)> {
        let finished = match &self.batches.front()?.1 {
            Ok(None) => Ok(true),
            Ok(Some(event)) => {
                let finished = self.cuda.attempt("finish an operation", || event.try_is_complete());
                // cudarc reports an unrelated earlier failure here too, while the batch may still be running.
                finished.inspect_err(|_| _ = event.synchronize())
            }
            Err(error) => Err(error.clone()),
        };
        let (batch, event) = (finished != Ok(false)).then(|| self.batches.pop_front())??;
        self.spare_events.extend(event.ok().flatten());
        Some((batch, finished.map(drop)))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}
