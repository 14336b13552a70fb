//! Checks a collective's arguments, and starts it.
//!
//! A call goes one of two ways. A small one that the group has made before is *replayed* from recorded steps, on the
//! caller's thread: see `Group::attempt`. Any other, or a replay that cannot finish at once, is checked and handed to
//! the group's engine. A call with bad arguments is handed over too, so that the other ranks fail and do not wait.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use conga_actors::collective::{Attempt, Call, FollowUp, Operands, Options, REPLAY_BYTES, ReplayKey, Request};
use conga_actors::{Operand, locate_buffer};
use conga_core::choreography::{Blocks, Order, Placement};
use conga_core::memory::zeroed_vec;
use conga_core::{ElementCode, Signature, digest};
use conga_shm::View;
use conga_transport::turns::Turn;
use futures::FutureExt;

use super::Group;
use crate::op::Reducer;
use crate::{Buffer, Collective, DataType, Element, Error, Operator, ReduceOp, Result};

/// What ranks compare of a call, and either the work to do or the reason why its arguments are refused.
pub(super) type Prepared = (Signature, Result<Request>);

/// A call's arguments, but for its buffers.
pub(super) struct Arguments<'a> {
    pub collective: Collective,
    pub root: usize,
    pub reducer: Option<Result<Reducer, Box<Error>>>,
    /// The length of each rank's block, if they vary.
    pub counts: Option<&'a [usize]>,
    /// For an all-to-all, whose `counts` are then the input's.
    pub output_counts: Option<&'a [usize]>,
    /// How many blocks a custom collective's buffers have.
    pub blocks: Option<Result<[usize; 2], Box<Error>>>,
}

impl<'a> Arguments<'a> {
    #[inline]
    pub fn of(collective: Collective) -> Self {
        Self { collective, root: 0, reducer: None, counts: None, output_counts: None, blocks: None }
    }

    #[inline]
    pub fn reducing<T: Element>(collective: Collective, op: impl Operator<T>) -> Self {
        Self { reducer: Some(op.reducer().map_err(Box::new)), ..Self::of(collective) }
    }

    #[inline]
    pub fn root(self, root: usize) -> Self {
        Self { root, ..self }
    }

    pub fn counts(self, counts: &'a [usize]) -> Self {
        Self { counts: Some(counts), ..self }
    }
}

/// Checks a call's arguments. It holds the element's properties as values, so its code is not compiled for each type.
#[derive(Clone, Copy)]
pub(super) struct Validator {
    pub rank: usize,
    pub ranks: usize,
    reproducible: bool,
    element_bytes: usize,
    numbers: usize,
    located: bool,
    data_type: DataType,
    element: ElementCode,
}

fn varied(counts: &[usize], ranks: usize) -> Result<Blocks> {
    if counts.len() != ranks {
        return Err(Error::invalid(format!("there are {} counts for {ranks} ranks", counts.len())));
    }
    Blocks::varied(counts).ok_or_else(|| Error::invalid("the counts add up to more than any buffer holds"))
}

impl Validator {
    /// With no input, the output is the call's one buffer.
    pub fn prepare(
        self,
        arguments: Arguments<'_>,
        input: Option<Result<Operand>>,
        output: Result<Operand>,
    ) -> Prepared {
        let mut call = self.signature(arguments.collective);
        call.root = arguments.root as u16;
        let request = self.request(&mut call, arguments, input, output);
        (call, request)
    }

    #[inline(always)]
    fn request(
        self,
        call: &mut Signature,
        arguments: Arguments<'_>,
        input: Option<Result<Operand>>,
        output: Result<Operand>,
    ) -> Result<Request> {
        let (Self { rank, ranks, .. }, Arguments { collective, root, reducer, counts, output_counts, blocks }) =
            (self, arguments);
        let placement = match (collective.is_in_place(), input.is_some()) {
            (true, true) => Placement::Apart,
            (false, false) => Placement::InPlace,
            _ => Placement::AsWritten,
        };
        if root >= ranks {
            return Err(Error::NoSuchRank { rank: root, size: ranks });
        }
        let (mut blocks, one_buffer) =
            (blocks.unwrap_or(Ok(collective.blocks(ranks))).map_err(|error| *error)?, input.is_none());
        let operands = Operands { input: input.transpose()?.unwrap_or_default(), output: output? };
        let used = if one_buffer {
            blocks = [blocks[0].max(blocks[1]); 2];
            [false, true]
        } else {
            let only_the_roots = |kinds: [Collective; 2]| rank != root && kinds.contains(&collective);
            [
                !only_the_roots([Collective::Scatter, Collective::Broadcast]),
                !only_the_roots([Collective::Gather, Collective::Reduce]),
            ]
        };
        let (buffers, first) = ([&operands.input, &operands.output], usize::from(!used[0]));
        let (layout, longest) = match (counts, output_counts) {
            (Some(counts), Some(output_counts)) => {
                call.varied = true;
                let longest = counts.iter().chain(output_counts).copied().max().unwrap_or(0);
                ([varied(counts, ranks)?, varied(output_counts, ranks)?], longest)
            }
            (None, _) => {
                let each = buffers[first].bytes() / (self.element_bytes * blocks[first]);
                call.count = (each * self.numbers) as u64;
                ([Blocks::Even(each), Blocks::Even(each)], each)
            }
            (Some(counts), None) => {
                let all = varied(counts, ranks)?;
                call.vary(counts);
                let layout =
                    blocks.map(|blocks| if blocks == ranks { all.clone() } else { Blocks::Even(counts[rank]) });
                (layout, counts.iter().copied().max().unwrap_or(0))
            }
        };
        for side in (0..2).filter(|side| used[*side]) {
            self.check_length(buffers[side], if one_buffer { 2 } else { side }, &layout[side], blocks[side])?;
        }
        let operands = self.keep_used(call, operands, used)?;

        let (mut fold, mut order, mut own) = (None, Order::Any, None);
        if let Some(reducer) = reducer.transpose().map_err(|error| *error)? {
            (call.op, (fold, own)) = (reducer.op, reducer.own.unzip());
            order = if self.reproducible && !reducer.exact { Order::Serial } else { reducer.order };
        }
        if own.is_some() || self.numbers > 1 || self.data_type == DataType::Struct {
            let words = [own.unwrap_or(0), self.numbers as u64, self.located.into(), self.element.bits().into()];
            call.operator = Signature::shorten(digest(words.map(u64::to_le_bytes)));
        }
        let (element_bytes, is_by_pair) = (self.element_bytes, output_counts.is_some());
        Ok(Request { operands, placement, element_bytes, blocks: layout, longest, is_by_pair, fold, order })
    }

    /// `name` is 0 for the input, 1 for the output and 2 for a call's one buffer.
    #[inline(always)]
    fn check_length(self, buffer: &Operand, name: usize, layout: &Blocks, blocks: usize) -> Result<()> {
        let wanted = layout.range(blocks - 1).end;
        if wanted.checked_mul(self.element_bytes) == Some(buffer.bytes()) {
            return Ok(());
        }
        let (name, len) = (["input", "output", "buffer"][name], buffer.bytes() / self.element_bytes);
        Err(Error::invalid(match layout {
            Blocks::Even(each) if blocks > 1 => {
                format!("the {name} holds {len} elements, but {blocks} blocks of {each} make {wanted}")
            }
            Blocks::Even(_) => format!("the {name} holds {len} elements, but the call takes {wanted}"),
            Blocks::Varied(_) => format!("the {name} holds {len} elements, but the counts add up to {wanted}"),
        }))
    }

    /// Sets aside the buffers that only a root uses, and checks that the others are in one kind of memory.
    #[inline(always)]
    fn keep_used(self, call: &mut Signature, mut operands: Operands, used: [bool; 2]) -> Result<Operands> {
        let Operands { input, output } = &mut operands;
        if !used[0] {
            input.set_aside();
        }
        if !used[1] {
            output.set_aside();
        }
        if used == [true; 2] && input.ordinal() != output.ordinal() {
            return Err(Error::invalid("the input and the output must both be in host memory or on one GPU"));
        }
        call.on_device = input.ordinal().or(output.ordinal()).is_some();
        Ok(operands)
    }

    /// The key under which a call's replay is cached, or `None` if it is too large, custom or invalid.
    #[inline(always)]
    fn replay_key<'a>(
        self,
        arguments: &'a Arguments<'_>,
        options: &Options,
        input: Option<usize>,
        output: usize,
    ) -> Option<ReplayKey<'a>> {
        let &Arguments { collective, root, ref reducer, counts, output_counts, blocks: None } = arguments else {
            return None;
        };
        let (op, own) = match reducer {
            None => (ReduceOp::Sum, None),
            Some(reducer) => reducer.as_ref().ok().map(|reducer| (reducer.op, reducer.own.as_ref()))?,
        };
        // An empty list of counts is an error, but would have the same key as a call that takes no counts.
        if counts.is_some_and(<[_]>::is_empty) || output_counts.is_some_and(<[_]>::is_empty) {
            return None;
        }
        let flags = self.located as u8 | u8::from(input.is_some()) << 1 | u8::from(own.is_some()) << 2;
        let kinds = u32::from_le_bytes([collective as u8, self.data_type as u8, op as u8, flags]);
        let sizes = u64::from(u16::try_from(root).ok()?) << 16 | u64::from(u16::try_from(self.element_bytes).ok()?);
        let input = input.unwrap_or(0);
        if input.max(output) > REPLAY_BYTES {
            return None;
        }
        let words = [
            sizes << 32 | u64::from(kinds),
            (input as u64) << 32 | output as u64,
            own.map_or(0, |(_, digest)| *digest) ^ u64::from(self.element.bits()),
        ];
        let counts = [counts.unwrap_or_default(), output_counts.unwrap_or_default()];
        Some(ReplayKey::new(words, counts, own.map(|(own, _)| &**own), options))
    }

    pub fn signature(self, collective: Collective) -> Signature {
        Signature::new(collective, self.data_type, 0)
    }
}

impl Group {
    #[inline]
    pub(super) fn validator<T: Element>(&self) -> Validator {
        Validator {
            rank: self.rank(),
            ranks: self.size(),
            reproducible: self.options.reproducible,
            element_bytes: size_of::<T>(),
            numbers: size_of::<T>() / T::DATA_TYPE.size(),
            located: T::LOCATED.is_some(),
            data_type: T::DATA_TYPE,
            element: T::CODE,
        }
    }

    pub(super) fn start(&self, prepared: Prepared, follow_up: Option<FollowUp>) -> Result<Call> {
        self.inner().call(prepared, &self.options, follow_up)
    }

    /// Tries to replay the call. `views` are of the input, if there is one, and of the output. They are `None` if the
    /// input is on a GPU.
    #[inline(always)]
    pub(super) fn attempt<T: Element>(
        &self,
        arguments: &Arguments<'_>,
        views: Option<(Option<&[u8]>, View<'_>)>,
    ) -> Attempt<'_> {
        if let Some((input, View::Writable(output))) = views
            && let Some(replay_key) =
                self.validator::<T>().replay_key(arguments, &self.options, input.map(<[u8]>::len), output.len())
        {
            return self.inner().attempt(&replay_key, input.unwrap_or_default(), output);
        }
        Attempt::Unfinished(self.inner().without_replay())
    }

    /// Starts a call that works in place.
    #[inline]
    pub(super) fn on_one<B: Buffer>(
        &self,
        arguments: Arguments<'_>,
        mut buffer: B,
    ) -> impl Future<Output = Result<B>> + Send + use<B> {
        let (view, gpu) = locate_buffer(&mut buffer);
        let started = match self.attempt::<B::Element>(&arguments, Some((None, view))) {
            Attempt::Finished(turn) => Started::Finished(buffer, turn),
            Attempt::Unfinished(rest) => {
                let prepared = self.validator::<B::Element>().prepare(arguments, None, Operand::seen(buffer, gpu));
                rest.run(prepared, &self.options).into()
            }
        };
        started.finish(|operands| operands.output.take())
    }

    /// Starts a call from one buffer into another.
    #[inline]
    pub(super) fn on_two<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        arguments: Arguments<'_>,
        input: I,
        output: O,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.start_two(arguments, input, |_| Ok(output))
            .finish(|operands| (operands.input.take(), operands.output.take()))
    }

    /// Starts a call into a new `Vec`. `len` gives its length from the input's.
    pub(super) fn to_vec<B: Buffer>(
        &self,
        arguments: Arguments<'_>,
        input: B,
        len: &dyn Fn(usize) -> usize,
    ) -> impl Future<Output = Result<Vec<B::Element>>> + Send + use<B> {
        let started = match self.start_two(arguments, input, |bytes| zeroed_vec(len(bytes / size_of::<B::Element>()))) {
            Started::Finished((_, output), turn) => Started::Finished(output, turn),
            Started::Running(call) => Started::Running(call),
        };
        started.finish(|operands| operands.output.take())
    }

    /// `output` makes the output buffer, given the input's size in bytes.
    #[inline]
    fn start_two<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        arguments: Arguments<'_>,
        mut input: I,
        output: impl FnOnce(usize) -> Result<O>,
    ) -> Started<(I, O)> {
        let (validator, (from, input_gpu)) = (self.validator::<I::Element>(), locate_buffer(&mut input));
        let (rest, output) = match output(input_gpu.bytes().unwrap_or(from.bytes().len())) {
            Err(error) => (self.inner().without_replay(), Err(error)),
            Ok(mut output) => {
                let (into, gpu) = locate_buffer(&mut output);
                let views = input_gpu.bytes().is_none().then(|| (Some(from.bytes()), into));
                match self.attempt::<I::Element>(&arguments, views) {
                    Attempt::Finished(turn) => return Started::Finished((input, output), turn),
                    Attempt::Unfinished(rest) => (rest, Operand::seen(output, gpu)),
                }
            }
        };
        let prepared = validator.prepare(arguments, Some(Operand::seen(input, input_gpu)), output);
        rest.run(prepared, &self.options).into()
    }
}

/// A call that has its place in the group's order.
pub(super) enum Started<T> {
    /// It was replayed to its end. Giving the `Turn` lets other tasks run, so a loop of such calls cannot starve them.
    Finished(T, Turn),
    Running(Result<Call, Box<Error>>),
}

impl<T> From<Result<Call>> for Started<T> {
    #[inline]
    fn from(call: Result<Call>) -> Self {
        Self::Running(call.map_err(Box::new))
    }
}

impl<T> Started<T> {
    #[inline]
    pub fn finish(self, buffers: fn(&mut Operands) -> T) -> Finishing<T> {
        Finishing { started: Some(self), buffers }
    }
}

/// Resolves to a call's buffers. An `async fn` would be several times as large, and be copied twice in each call.
pub(super) struct Finishing<T> {
    started: Option<Started<T>>,
    buffers: fn(&mut Operands) -> T,
}

// The buffers are never pinned.
impl<T> Unpin for Finishing<T> {}

impl<T> Future for Finishing<T> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        if let Some(Started::Finished(_, Turn::Nobody)) = self.started
            && let Some(Started::Finished(buffers, _)) = self.started.take()
        {
            return Poll::Ready(Ok(buffers));
        }
        self.wait(context)
    }
}

impl<T> Finishing<T> {
    #[inline(never)]
    fn wait(&mut self, context: &mut Context<'_>) -> Poll<Result<T>> {
        match self.started.as_mut().expect("a call is not polled after its result") {
            Started::Finished(_, turn) => ready!(turn.poll(context)),
            Started::Running(Ok(call)) => {
                let ended = ready!(call.poll_unpin(context));
                self.started = None;
                return Poll::Ready(ended.map(|mut call| (self.buffers)(call.operands())));
            }
            Started::Running(Err(_)) => {}
        }
        Poll::Ready(match self.started.take() {
            Some(Started::Finished(buffers, _)) => Ok(buffers),
            Some(Started::Running(Err(error))) => Err(*error),
            _ => unreachable!("it was just looked at"),
        })
    }
}

#[inline]
pub(super) async fn both<I: Buffer, O: Buffer>(call: Result<Call>) -> Result<(I, O)> {
    call?.await.map(|mut done| (done.operands().input.take(), done.operands().output.take()))
}

pub(super) fn zeros<T: Element>(len: usize) -> Result<Operand> {
    Operand::new(zeroed_vec::<T>(len)?)
}
