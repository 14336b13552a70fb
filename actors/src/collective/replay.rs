//! Repeats a small call step by step, without the engine's bookkeeping, for as long as no step has to wait long.
//!
//! A replay sends the pieces that a run would, so the other ranks need not be replaying. Whatever is unexpected makes
//! it stop where it is and leave the rest to a run. That includes a mismatch, and a piece that also returns credit.

use conga_core::choreography::{self, Buffer};
use conga_core::memory::MemoryKind;
use conga_core::selection::{Protocol, Route};
use conga_core::wire::{Header, PieceId, TransferMode};
use conga_core::{Error, Signature};
use conga_kernels::cpu::Source;
use conga_kernels::{Reduction, Stage};
use conga_transport::RingReader;
use smallvec::SmallVec;

use super::OwnOp;
use super::exchange::{Exchange, Refund};
use super::layout::{Region, stage};
use super::on_host::{FoldBuffers, combine};
use super::run::Run;

/// The most that a replay's buffers, or its scratch, may hold.
pub const REPLAY_BYTES: usize = 64 << 10;

/// A longer call gains nothing by a replay on a network. It is pipelined instead.
pub(super) const NETWORK_BYTES: usize = 8 << 10;

enum FoldSource {
    Local(Region),
    Piece { from: usize, bytes: usize, stage: Stage, pair_count: u64 },
}

struct Send {
    to: usize,
    from: Region,
    route: Option<Route>,
    pair_count: u64,
}

enum Step {
    Send(Send),
    Fold { into: Region, sources: Vec<FoldSource>, reduction: Option<Reduction> },
}

pub(super) struct Replay {
    pub call: Signature,
    /// The header of every piece, apart from the group's and the call's numbers and the length.
    header: Header,
    steps: Vec<Step>,
    only_receives: bool,
    pub scratch_bytes: usize,
    /// The counts of the call that it repeats. Its key has only their hash.
    pub counts: [Vec<usize>; 2],
}

/// How far a replay got.
#[derive(Default)]
pub(super) struct Reached {
    pub sends: usize,
    pub folds: usize,
    /// A user's operation panicked in the next fold, which therefore cannot be made again.
    pub failure: Option<Box<Error>>,
}

/// The buffers and the progress of the call that is being replayed.
pub(super) struct ReplayContext<'a> {
    pub exchange: &'a mut Exchange,
    /// This rank's number for the group, and the call's.
    pub group: u32,
    pub number: u64,
    pub own: Option<&'a OwnOp>,
    pub input: &'a [u8],
    pub output: &'a mut [u8],
    pub scratch: &'a mut [u8],
    pub reached: Reached,
}

impl Replay {
    /// Records a run's steps. `None` if the run is traced, or if some piece is large or has a length that this rank
    /// cannot know beforehand. The run's links must be open.
    pub fn of(run: &Run, exchange: &mut Exchange, counts: [Vec<usize>; 2]) -> Option<Self> {
        let Run { plan, layout, call, .. } = run;
        let is_long = layout.slices() > 1 || layout.first_channel.is_some() || layout.scratch_bytes() > REPLAY_BYTES;
        if is_long || run.tracer.is_some() {
            return None;
        }
        let (mut steps, mut lens) = (Vec::new(), vec![0; plan.scratch_chunks]);
        let mut sends = plan.sends.iter().peekable();
        for done in 0..=plan.folds.len() {
            while let Some(send) = sends.next_if(|send| send.after_folds <= done) {
                let (from, peer) = (layout.region(send.from, 0, &lens), &exchange.pair(send.to).peer);
                let route = peer.route(send.operation, MemoryKind::Host, from.bytes.len())?;
                let route = match peer.shares_memory() {
                    true if route.protocol == Protocol::Inline => Some(route),
                    false if from.bytes.len() <= NETWORK_BYTES => None,
                    _ => return None,
                };
                steps.push(Step::Send(Send { to: send.to, from, route, pair_count: layout.pair_count(send.from) }));
            }
            let Some(fold) = plan.folds.get(done) else { break };
            let (len, mut converts) = (layout.fold_len(fold, &mut lens)?, false);
            let sources = fold.sources.iter().map(|source| {
                let (buffer, source) = match *source {
                    choreography::Source::Local(slot) => {
                        (slot.buffer, FoldSource::Local(layout.region(slot, 0, &lens)))
                    }
                    choreography::Source::Peer { rank, buffer } => {
                        let (bytes, pair_count) = (len * layout.element_bytes(buffer), layout.pair_count(fold.into));
                        (buffer, FoldSource::Piece { from: rank, bytes, stage: stage(buffer), pair_count })
                    }
                };
                converts |= layout.element_bytes(buffer) != layout.element_bytes(fold.into.buffer);
                source
            });
            let (into, sources) = (layout.region(fold.into, 0, &lens), sources.collect());
            steps.push(Step::Fold { into, sources, reduction: run.reduction(fold, converts) });
        }
        let header = run.piece_id(0).header(run.priority);
        Some(Self {
            call: *call,
            header,
            steps,
            only_receives: plan.sends.is_empty(),
            scratch_bytes: layout.scratch_bytes(),
            counts,
        })
    }

    /// Makes the sends that come before the first fold, for as long as their lanes take them at once.
    #[inline(always)]
    pub fn lead(&self, context: &mut ReplayContext<'_>) {
        for step in &self.steps {
            let Step::Send(send) = step else { return };
            if self.send(context, send) != Some(true) {
                return;
            }
        }
    }

    /// Makes the steps that `lead` has left. `None` if it stopped early.
    #[inline(always)]
    pub fn play(&self, context: &mut ReplayContext<'_>, ring_reader: &mut RingReader<'_>) -> Option<()> {
        for step in &self.steps[context.reached.sends..] {
            match step {
                Step::Send(send) => {
                    while !self.send(context, send)? {
                        ring_reader.wait()?;
                    }
                }
                Step::Fold { into, sources, reduction } => {
                    self.fold(context, ring_reader, into, sources, *reduction)?
                }
            }
        }
        Some(())
    }

    #[inline(always)]
    fn header(&self, group: u32, number: u64, len: usize, pair_count: u64) -> Header {
        let (target, tag) = (PieceId::target(group, number as u32), self.header.tag + pair_count);
        Header { target, tag, len: len as u32, ..self.header }
    }

    /// Returns whether the lane took the piece, or `None` if there is no credit.
    #[inline(always)]
    fn send(&self, context: &mut ReplayContext<'_>, &Send { to, ref from, route, pair_count }: &Send) -> Option<bool> {
        let buffer = match from.buffer {
            Buffer::Input => context.input,
            Buffer::Output => context.output,
            Buffer::Scratch => context.scratch,
        };
        let (pair, bytes) = (context.exchange.pair(to), &buffer[from.bytes.clone()]);
        pair.may_send(0).then_some(())?;
        let is_sent = pair.try_send(self.header(pair.group, context.number, bytes.len(), pair_count), bytes, route);
        context.reached.sends += usize::from(is_sent);
        Some(is_sent)
    }

    #[inline(always)]
    fn fold(
        &self,
        context: &mut ReplayContext<'_>,
        ring_reader: &mut RingReader<'_>,
        region: &Region,
        sources: &[FoldSource],
        reduction: Option<Reduction>,
    ) -> Option<()> {
        let ReplayContext { exchange, group, number, .. } = context;
        let (buffers, into) = FoldBuffers::split(context.input, [&mut *context.output, &mut *context.scratch], region);
        let mut inputs = SmallVec::<[Source<'_>; 4]>::new();
        for source in sources {
            inputs.push(match *source {
                FoldSource::Local(ref region) => buffers.source(region),
                FoldSource::Piece { from, bytes, stage, pair_count } => Source::Bytes(
                    match exchange.front(from, 0) {
                        None => ring_reader.watch_for(
                            &exchange.known(from)?.peer,
                            self.header(*group, *number, bytes, pair_count),
                            self.only_receives,
                        )?,
                        Some((_, piece)) => piece.body.as_deref().filter(|body| {
                            (piece.number, piece.call, piece.mode, body.len())
                                == (*number, self.call.plus(pair_count), TransferMode::Buffered, bytes)
                        })?,
                    },
                    stage,
                ),
            });
        }
        if !into.is_empty()
            && let Err(failure) = combine(reduction, context.own, &inputs, into, stage(region.buffer))
        {
            context.reached.failure = Some(failure);
            return None;
        }
        drop(inputs);
        for source in sources {
            let FoldSource::Piece { from, bytes, .. } = *source else { continue };
            let owed = match exchange.front(from, 0) {
                Some((peer, _)) => {
                    ring_reader.expect_more(peer, self.header.priority);
                    exchange.take(from, 0)
                }
                None => {
                    ring_reader.take(&exchange.pair(from).peer, &Header { len: bytes as u32, ..self.header });
                    Refund::new(from, bytes, false)
                }
            };
            exchange.settle(0, owed);
        }
        context.reached.folds += 1;
        Some(())
    }
}
