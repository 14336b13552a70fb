//! Groups and their collectives.

mod tagged;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::Zeroable;
use conga_actors::collective::{Call, Operands};
use conga_actors::{Node, Operand};
use conga_core::{Collective, DataType, NodeId, Signature};
pub use tagged::Status;

use crate::{Buffer, Element, Error, Priority, ReduceOp, Result};

/// Ranks that make collective calls together. All must make the same calls in the same order.
///
/// A call takes its place in that order when it is made, not when its future is first polled, so several
/// can be outstanding. If ranks disagree on a call, or one has died or left, the call fails and names them;
/// so does every later call on the group.
///
/// # Cancel safety
/// Dropping an unfinished call's future makes that call and all later ones fail on every rank.
#[derive(Clone)]
pub struct Group {
    pub(crate) node: Arc<Node>,
    members: Arc<[NodeId]>,
    priority: Option<Priority>,
    deadline: Option<Duration>,
}

impl Group {
    pub(crate) fn world(node: Arc<Node>) -> Self {
        Self { members: (0..node.size() as u32).map(NodeId).collect(), node, priority: None, deadline: None }
    }

    /// The same group, with the calls made through this handle sent at `priority`. By default a barrier is
    /// `Critical`, up to 64 KiB is `Realtime`, and more is `Bulk`.
    pub fn with_priority(&self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self.clone() }
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.node.id().index()
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.node.size()
    }

    /// Waits until every rank has called it. It does not wait for messages: [`Remote::flush`](crate::Remote::flush) does.
    #[inline]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let call = self.start(Signature::new(Collective::Barrier, DataType::U8, 0), Ok(Operands::default()));
        async { call?.await.map(drop) }
    }

    /// Replaces `buffer` with the reduction of all ranks' buffers, element by element. All get the same bits.
    #[inline]
    pub fn all_reduce<B: Buffer>(&self, buffer: B, op: ReduceOp) -> impl Future<Output = Result<B>> + Send + use<B> {
        let call = self.in_place(Collective::AllReduce, buffer, |call| {
            call.op = op;
            let undefined = || Error::invalid(format!("{op} is not defined on {}", call.data_type));
            op.supports(call.data_type).then_some(()).ok_or_else(undefined)
        });
        async { Ok(call?.await?.operands().output.take()) }
    }

    /// Replaces `buffer` with that of rank `root`, which must be as long.
    #[inline]
    pub fn broadcast<B: Buffer>(&self, buffer: B, root: usize) -> impl Future<Output = Result<B>> + Send + use<B> {
        let call = self.in_place(Collective::Broadcast, buffer, |call| {
            call.root = root as u16;
            if root < self.size() { Ok(()) } else { Err(Error::NoSuchRank { rank: root, size: self.size() }) }
        });
        async { Ok(call?.await?.operands().output.take()) }
    }

    /// Every rank's `input`, one after another in rank order. All must be of one length, in host memory.
    pub fn all_gather<B: Buffer>(&self, input: B) -> impl Future<Output = Result<Vec<B::Element>>> + Send + use<B> {
        let call = self.gather::<B, _>(input, |count| vec![B::Element::zeroed(); count]);
        async { Ok(call?.await?.operands().output.take()) }
    }

    /// As [`all_gather`](Self::all_gather), into a buffer that is [`size`](Self::size) times as long as `input`
    /// and on the same device. Returns both.
    #[inline]
    pub fn all_gather_into<I, O>(&self, input: I, output: O) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O>
    where
        I: Buffer,
        O: Buffer<Element = I::Element>,
    {
        let call = self.gather(input, |_| output);
        async { call?.await.map(|mut done| (done.operands().input.take(), done.operands().output.take())) }
    }

    #[inline]
    fn start(&self, call: Signature, operands: Result<Operands>) -> Result<Call> {
        self.node.world.call(&self.node, call, self.priority, operands)
    }

    #[inline]
    fn in_place<B: Buffer, F>(&self, collective: Collective, buffer: B, complete: F) -> Result<Call>
    where
        F: FnOnce(&mut Signature) -> Result<()>,
    {
        let output = Operand::new(buffer);
        let mut call = signature::<B::Element>(collective, &output);
        let operands = complete(&mut call).and(output).map(|output| Operands { output, input: Operand::default() });
        self.start(call, operands)
    }

    #[inline]
    fn gather<I: Buffer, O: Buffer>(&self, input: I, output: impl FnOnce(usize) -> O) -> Result<Call> {
        let input = Operand::new(input);
        let call = signature::<I::Element>(Collective::AllGather, &input);
        let (each, ranks) = (call.count as usize, self.size());
        let operands = input.and_then(|input| {
            let output = Operand::new(output(each * ranks))?;
            let room = output.bytes() / size_of::<I::Element>();
            if room != each * ranks {
                Err(Error::invalid(format!("the output holds {room} elements, but {ranks} ranks give {each} each")))
            } else if input.ordinal() != output.ordinal() {
                Err(Error::invalid("an allgather's input and output must both be in host memory or on one GPU"))
            } else {
                Ok(Operands { input, output })
            }
        });
        self.start(call, operands)
    }
}

#[inline]
fn signature<T: Element>(collective: Collective, operand: &Result<Operand>) -> Signature {
    let operand = operand.as_ref().ok();
    let mut call = Signature::new(collective, T::DATA_TYPE, operand.map_or(0, Operand::bytes) / size_of::<T>());
    call.on_device = operand.and_then(Operand::ordinal).is_some();
    call
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
