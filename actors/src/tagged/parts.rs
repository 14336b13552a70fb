//! A transfer's buffers, seen as one run of bytes.

use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, OnceLock};

use conga_core::selection::Route;
use conga_core::wire::Header;
use conga_core::{Error, Result};
use conga_kernels::device::Span;
use conga_shm::Recycled;
use conga_transport::loan::Lending;
use conga_transport::{Body, CallBuffer, Link, Place};
use smallvec::SmallVec;

use super::Contents;
use super::receiving::Envelope;
use crate::buffer::{Buffer, Operand, locate_buffer};
use crate::device::{Devices, Input, Sequence, TRANSFERS, Work};

pub struct Parts(Recycled<Buffers>);

#[derive(Default)]
pub struct Buffers {
    pub(super) loan: Lending,
    /// Each buffer, and where in the run it ends.
    buffers: SmallVec<[(Operand, usize); 1]>,
    /// Set by `bind` if the buffers are on a GPU.
    gpu: Option<Arc<Gpu>>,
    /// Set once the transfer has ended. Keeping it here makes a transfer's result one pointer, which is cheap to move.
    outcome: Option<Outcome>,
}

pub(super) enum Outcome {
    /// A send or a probe has ended.
    Seen(Contents),
    /// The send whose data is now only in these buffers. It is put back if nobody takes the result.
    Claimed(Envelope),
}

pub(super) struct Gpu {
    pub sequence: Arc<Sequence>,
    failure: OnceLock<Error>,
}

impl Gpu {
    fn submit(self: &Arc<Self>, work: Work) {
        let gpu = self.clone();
        self.sequence.submit(work, move |done| drop(done.map_err(|error| gpu.failure.set(error))));
    }

    /// Whether the work that has finished went well.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Parts {
    pub fn new<B: Buffer>(buffers: impl IntoIterator<Item = B>) -> Result<Self> {
        let mut parts = Self::default();
        buffers.into_iter().try_for_each(|buffer| parts.push(Operand::new(buffer)?)).map(|()| parts)
    }

    #[inline(always)]
    pub fn one<B: Buffer>(mut buffer: B) -> Result<Self, Box<Error>> {
        let (_, gpu) = locate_buffer(&mut buffer);
        Ok(if gpu.bytes().is_some() {
            Operand::seen(buffer, gpu)?.into()
        } else {
            Self::of(Recycled::uninit(), Operand::on_host(buffer))
        })
    }

    #[inline(always)]
    fn of(spare: Recycled<MaybeUninit<Buffers>>, operand: Operand) -> Self {
        let end = operand.bytes();
        Self(spare.fill(Buffers {
            loan: Lending::default(),
            buffers: SmallVec::from_buf([(operand, end)]),
            gpu: None,
            outcome: None,
        }))
    }

    #[inline(always)]
    pub(super) fn ended(mut self, outcome: Outcome) -> Self {
        self.outcome = Some(outcome);
        self
    }

    #[inline]
    pub(super) fn claim(&self) -> Option<&Envelope> {
        if let Some(Outcome::Claimed(envelope)) = &self.outcome { Some(envelope) } else { None }
    }

    /// Describes the send of the transfer that returned these parts.
    #[inline]
    pub fn contents(&self) -> Contents {
        match self.outcome.as_ref().expect("a transfer has given them") {
            Outcome::Seen(contents) => *contents,
            Outcome::Claimed(envelope) => envelope.contents(),
        }
    }

    pub fn into_buffers<B: Buffer>(mut self) -> impl Iterator<Item = B> {
        std::mem::take(&mut self.buffers).into_iter().map(|(mut operand, _)| operand.take())
    }

    /// Takes back the buffer, from parts that were made of only one.
    #[inline(always)]
    pub fn into_buffer<B: Buffer>(mut self) -> B {
        self.buffers[0].0.take()
    }
}

impl From<Operand> for Parts {
    #[inline]
    fn from(operand: Operand) -> Self {
        Self::of(Recycled::uninit(), operand)
    }
}

impl Default for Parts {
    fn default() -> Self {
        Self(Recycled::uninit().fill(Buffers::default()))
    }
}

impl Deref for Parts {
    type Target = Buffers;

    #[inline(always)]
    fn deref(&self) -> &Buffers {
        &self.0
    }
}

impl DerefMut for Parts {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Buffers {
        &mut self.0
    }
}

impl Buffers {
    pub(crate) fn push(&mut self, operand: Operand) -> Result<()> {
        if self.buffers.first().is_some_and(|(first, _)| first.ordinal() != operand.ordinal()) {
            return Err(Error::invalid("the buffers must all be in host memory or on one GPU"));
        }
        let end = self.len() + operand.bytes();
        self.buffers.push((operand, end));
        Ok(())
    }

    /// If the buffers are on a GPU, makes all later work on them wait for the user's streams.
    #[inline(always)]
    pub(super) fn bind(&mut self, devices: &Devices) -> Result<(), Box<Error>> {
        let ordinal = self.buffers.first().and_then(|(first, _)| first.ordinal()).filter(|_| self.len() > 0);
        ordinal.map_or(Ok(()), |ordinal| self.bind_to(devices, ordinal))
    }

    fn bind_to(&mut self, devices: &Devices, ordinal: usize) -> Result<(), Box<Error>> {
        let fences = self.buffers.iter().filter_map(|(operand, _)| Some(operand.device.as_ref()?.ready.clone()));
        let sequence = devices.get(ordinal)?.sequence(TRANSFERS, fences);
        self.gpu = Some(Arc::new(Gpu { sequence, failure: OnceLock::new() }));
        Ok(())
    }

    #[inline]
    pub(super) fn gpu(&self) -> Option<&Arc<Gpu>> {
        self.gpu.as_ref()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.buffers.last().map_or(0, |(_, end)| *end)
    }

    /// The buffers that `range` touches, and the part of each.
    #[inline]
    fn within(&mut self, range: Range<usize>) -> impl Iterator<Item = (&mut Operand, Range<usize>)> {
        let first = self.buffers.partition_point(|(_, end)| *end <= range.start);
        let touched = self.buffers[first..].iter_mut().map_while(move |(operand, end)| {
            let start = *end - operand.bytes();
            (start < range.end).then(|| (operand, range.start.saturating_sub(start)..range.end.min(*end) - start))
        });
        touched.filter(|(_, part)| !part.is_empty())
    }

    #[inline]
    pub(super) fn read(&mut self, range: Range<usize>) -> SmallVec<[&[u8]; 2]> {
        self.within(range).map(|(operand, part)| &operand.read()[part]).collect()
    }

    pub(super) fn place(&mut self, range: Range<usize>) -> Option<Place<'_>> {
        let (len, is_on_host) = (range.len(), self.gpu.is_none());
        let (operand, part) = self.within(range).next().filter(|(_, part)| is_on_host && part.len() == len)?;
        Some(operand.buffer.as_mut()?.place(part))
    }

    pub(super) fn send(&mut self, to: &Arc<Link>, header: Header, range: Range<usize>, route: Option<Route>) {
        let len = range.len();
        if let Some((Operand { buffer: Some(buffer), .. }, part)) = self.within(range.clone()).next()
            && part.len() == len
        {
            return buffer.send(to, header, &buffer.bytes()[part], route);
        }
        to.send_via(header, Body::Gathered(&self.read(range)), route.into());
    }

    /// See [`CallBuffer::acknowledge`].
    pub(super) fn acknowledge(&mut self) {
        self.buffers.iter_mut().flat_map(|(operand, _)| &mut operand.buffer).for_each(CallBuffer::acknowledge);
    }

    pub(super) fn spans(&mut self, range: Range<usize>) -> Vec<Span> {
        self.within(range).filter_map(|(operand, part)| Some(operand.device.as_ref()?.span.slice(part))).collect()
    }

    /// The rest of the buffer that holds byte `start`.
    pub(super) fn first_span(&mut self, start: usize) -> Option<Span> {
        let (operand, part) = self.within(start..self.len()).next()?;
        Some(operand.device.as_ref()?.span.slice(part))
    }

    /// Lets `fill` write each stretch of `range`, given its distance from the range's start. On a GPU the bytes
    /// arrive later.
    #[inline]
    pub(super) fn write(
        &mut self,
        range: Range<usize>,
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        if self.gpu.is_some() && !range.is_empty() {
            let mut bytes = vec![0; range.len()];
            return fill(0, &mut bytes).map(|()| self.copy_on_gpu(range.start, Input::Host(bytes.into())));
        }
        let mut done = 0;
        for (operand, part) in self.within(range) {
            fill(done, operand.write(part.clone()))?;
            done += part.len();
        }
        Ok(())
    }

    /// Writes `body` to the bytes from `start` on.
    #[inline(always)]
    pub(super) fn fill(&mut self, start: usize, body: &Body<'_>) {
        match (&mut self.buffers[..], &self.gpu, body) {
            ([(only, _)], None, Body::Borrowed(bytes)) => only.write(start..start + bytes.len()).copy_from_slice(bytes),
            _ => self.scatter(start, body),
        }
    }

    #[inline(never)]
    fn scatter(&mut self, start: usize, body: &Body<'_>) {
        let _ = self.write(start..start + body.len(), |skip, into| {
            body.copy_into(skip, into);
            Ok(())
        });
    }

    /// Has the GPU copy `input` to the bytes from `start` on.
    pub(super) fn copy_on_gpu(&mut self, start: usize, input: Input) {
        let into = self.spans(start..start + input.len());
        self.gpu.as_ref().expect("they are bound to a GPU").submit(Work::Scatter(input, into));
    }
}

impl Drop for Buffers {
    #[inline]
    fn drop(&mut self) {
        self.loan.revoke();
        if let Some(gpu) = &self.gpu
            && self.buffers.first().is_some_and(|(first, _)| first.buffer.is_some())
        {
            std::hint::cold_path();
            gpu.sequence.abandon();
            gpu.sequence.keep(std::mem::take(&mut self.buffers));
        }
    }
}
