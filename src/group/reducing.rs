//! Collectives that combine elements.

use conga_actors::Operand;
use futures::future::try_join_all;

use super::Group;
use super::call::Arguments;
use crate::{Algorithm, Buffer, Collective, Element, Error, Operator, ReduceOp, Result, SharedBuffer};

impl Group {
    /// Replaces `buffer` with the reduction of all ranks' buffers, element by element. All get the same bits.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn all_reduce<B: Buffer, R: Operator<B::Element>>(
        &self,
        buffer: B,
        op: R,
    ) -> impl Future<Output = Result<B>> + Send + use<B, R> {
        self.on_one(Arguments::reducing(Collective::AllReduce, op), buffer)
    }

    /// As [`all_reduce`](Self::all_reduce), from `input` into `output`. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn all_reduce_into<I: Buffer, O: Buffer<Element = I::Element>, R: Operator<I::Element>>(
        &self,
        input: I,
        output: O,
        op: R,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O, R> {
        self.on_two(Arguments::reducing(Collective::AllReduce, op), input, output)
    }

    /// As [`all_reduce`](Self::all_reduce), of several buffers in one call. On a GPU each takes a call of its own.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn all_reduce_many<B: Buffer, R: Operator<B::Element> + Clone>(
        &self,
        buffers: Vec<B>,
        op: R,
    ) -> impl Future<Output = Result<Vec<B>>> + Send + use<B, R> {
        let (validator, count) = (self.validator::<B::Element>(), buffers.len());
        let prepare = |buffer| validator.prepare(Arguments::reducing(Collective::AllReduce, op.clone()), None, buffer);
        let start = |buffer| self.start(prepare(buffer), None);
        let (operands, calls): (Vec<_>, Vec<_>) =
            match buffers.into_iter().map(Operand::new).collect::<Result<Vec<_>>>() {
                Err(error) => (Vec::new(), vec![start(Err(error))]),
                Ok(operands) if operands.iter().any(|each| each.ordinal().is_some()) => {
                    (Vec::new(), operands.into_iter().map(Ok).map(start).collect())
                }
                Ok(mut operands) => {
                    let (mut call, request) = prepare(self.pack::<B::Element>(&mut operands));
                    call.vary(&operands.iter().map(Operand::bytes).collect::<Vec<_>>());
                    (operands, vec![self.start((call, request), None)])
                }
            };
        let on_device = operands.len() < count;
        async move {
            let mut done = try_join_all(calls.into_iter().map(async |call| call?.await)).await?;
            if on_device {
                return Ok(done.iter_mut().map(|done| done.operands().output.take()).collect());
            }
            let mut fused = done[0].operands().output.read();
            let unpack = |mut operand: Operand| {
                let part = fused.split_off(..operand.bytes()).expect("it was packed from these");
                operand.host().copy_from_slice(part);
                operand.take()
            };
            Ok(operands.into_iter().map(unpack).collect())
        }
    }

    /// Packs the buffers into shared memory, so that ranks on this host can read them with no further copy.
    fn pack<T: Element>(&self, operands: &mut [Operand]) -> Result<Operand> {
        let (memory, bytes) = (&self.node().memory, operands.iter().map(Operand::bytes).sum());
        let mut block = memory.block(&memory.scratch, bytes)?;
        let mut room = &mut block[..];
        for operand in operands {
            room.split_off_mut(..operand.bytes()).expect("it has room for all").copy_from_slice(operand.read());
        }
        Operand::new(SharedBuffer::<T>::of(block))
    }

    /// Replaces the `buffer` of rank `root` with the reduction of all ranks' buffers. The others' stay as they are.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn reduce<B: Buffer, R: Operator<B::Element>>(
        &self,
        buffer: B,
        op: R,
        root: usize,
    ) -> impl Future<Output = Result<B>> + Send + use<B, R> {
        self.on_one(Arguments::reducing(Collective::Reduce, op).root(root), buffer)
    }

    /// As [`reduce`](Self::reduce), from `input` into `output`, which only the root uses. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn reduce_into<I: Buffer, O: Buffer<Element = I::Element>, R: Operator<I::Element>>(
        &self,
        input: I,
        output: O,
        op: R,
        root: usize,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O, R> {
        self.on_two(Arguments::reducing(Collective::Reduce, op).root(root), input, output)
    }

    /// Replaces rank r's `buffer` with the reduction of those of ranks 0 to r.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn scan<B: Buffer, R: Operator<B::Element>>(
        &self,
        buffer: B,
        op: R,
    ) -> impl Future<Output = Result<B>> + Send + use<B, R> {
        self.on_one(Arguments::reducing(Collective::Scan, op), buffer)
    }

    /// As [`scan`](Self::scan), from `input` into `output`. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn scan_into<I: Buffer, O: Buffer<Element = I::Element>, R: Operator<I::Element>>(
        &self,
        input: I,
        output: O,
        op: R,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O, R> {
        self.on_two(Arguments::reducing(Collective::Scan, op), input, output)
    }

    /// Replaces rank r's `buffer` with the reduction of those of the ranks before it. Rank 0 gets its own back.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn exclusive_scan<B: Buffer, R: Operator<B::Element>>(
        &self,
        buffer: B,
        op: R,
    ) -> impl Future<Output = Result<B>> + Send + use<B, R> {
        self.on_one(Arguments::reducing(Collective::ExclusiveScan, op), buffer)
    }

    /// As [`exclusive_scan`](Self::exclusive_scan), from `input` into `output`. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn exclusive_scan_into<I: Buffer, O: Buffer<Element = I::Element>, R: Operator<I::Element>>(
        &self,
        input: I,
        output: O,
        op: R,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O, R> {
        self.on_two(Arguments::reducing(Collective::ExclusiveScan, op), input, output)
    }

    /// Gives rank r the reduction of block r of every rank's `input`, in host memory.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn reduce_scatter<B: Buffer, R: Operator<B::Element>>(
        &self,
        input: B,
        op: R,
    ) -> impl Future<Output = Result<Vec<B::Element>>> + Send + use<B, R> {
        self.to_vec(Arguments::reducing(Collective::ReduceScatter, op), input, &|len| len / self.size())
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), into `output`, which holds one block. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn reduce_scatter_into<I: Buffer, O: Buffer<Element = I::Element>, R: Operator<I::Element>>(
        &self,
        input: I,
        output: O,
        op: R,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O, R> {
        self.on_two(Arguments::reducing(Collective::ReduceScatter, op), input, output)
    }

    /// As [`reduce_scatter`](Self::reduce_scatter), into this rank's own block of `buffer`.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn reduce_scatter_in_place<B: Buffer, R: Operator<B::Element>>(
        &self,
        buffer: B,
        op: R,
    ) -> impl Future<Output = Result<B>> + Send + use<B, R> {
        self.on_one(Arguments::reducing(Collective::ReduceScatter, op), buffer)
    }

    /// As [`reduce_scatter_into`](Self::reduce_scatter_into), where block r has `counts[r]` elements. All pass the
    /// same counts.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn reduce_scatter_varied<I: Buffer, O: Buffer<Element = I::Element>, R: Operator<I::Element>>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        op: R,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O, R> {
        self.on_two(Arguments::reducing(Collective::ReduceScatter, op).counts(counts), input, output)
    }

    /// Runs a [`Collective::Custom`], whose choreography says how many blocks the buffers hold and what they
    /// become. Returns both. There is no average, since blocks may reduce different numbers of inputs. Where the order
    /// of a reduction matters, inputs count by block, and within a block by rank.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn custom<I: Buffer, O: Buffer<Element = I::Element>, R: Operator<I::Element>>(
        &self,
        algorithm: &Algorithm,
        input: I,
        output: O,
        op: R,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O, R> {
        let mut arguments = Arguments::reducing(Collective::Custom, op);
        arguments.blocks = Some(match &arguments.reducer {
            Some(Ok(reducer)) if reducer.op == ReduceOp::Average => {
                Err(Error::invalid("a custom collective has no average").into())
            }
            _ => algorithm.proof(&self.members().shape).map(|proof| proof.blocks).map_err(Box::new),
        });
        self.with_algorithm(algorithm).on_two(arguments, input, output)
    }

    /// Reduces `input` into `output`. The group must have one rank, and `Algorithm::accumulate` as its algorithm.
    pub(crate) fn accumulate<I: Buffer, O: Buffer<Element = I::Element>, R: Operator<I::Element>>(
        &self,
        input: I,
        output: O,
        op: R,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O, R> {
        self.on_two(Arguments::reducing(Collective::Custom, op), input, output)
    }
}
