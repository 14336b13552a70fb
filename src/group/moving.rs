//! Collectives that only move elements.

use conga_actors::Operand;
use conga_actors::collective::{Attempt, Call, Operands, Request};
use conga_core::choreography::Choreography;
use conga_shm::View;
use futures::FutureExt;

use super::Group;
use super::call::{Arguments, Prepared, Started, both, zeros};
use crate::{Buffer, Collective, DataType, Result, Signature};

/// The largest group in which `all_to_all_varied` always sends each block straight to its rank. In a larger one, it
/// can be quicker to relay short blocks.
const MOST_DIRECT: usize = 32;

impl Group {
    /// Waits until every rank has called it. It does not wait for messages:
    /// [`Remote::flush`](crate::Remote::flush) does.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline(always)]
    pub fn barrier(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let views = Some((None, View::Writable(&mut [])));
        let started = match self.attempt::<u8>(&Arguments::of(Collective::Barrier), views) {
            Attempt::Finished(turn) => Started::Finished((), turn),
            Attempt::Unfinished(rest) => {
                let call = Signature::new(Collective::Barrier, DataType::U8, 0);
                rest.run((call, Ok(Request::in_place(Operand::default(), 1))), &self.options).into()
            }
        };
        started.finish(|_| ())
    }

    /// Replaces `buffer` with that of rank `root`, which must be as long.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn broadcast<B: Buffer>(&self, buffer: B, root: usize) -> impl Future<Output = Result<B>> + Send + use<B> {
        self.on_one(Arguments::of(Collective::Broadcast).root(root), buffer)
    }

    /// As [`broadcast`](Self::broadcast), from `input`, which only the root uses, into `output`. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn broadcast_into<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.on_two(Arguments::of(Collective::Broadcast).root(root), input, output)
    }

    /// Gives rank `root` every rank's `input` as a block, in host memory. The others get nothing.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn gather<B: Buffer>(
        &self,
        input: B,
        root: usize,
    ) -> impl Future<Output = Result<Vec<B::Element>>> + Send + use<B> {
        self.to_vec(Arguments::of(Collective::Gather).root(root), input, &|len| {
            if self.rank() == root { len * self.size() } else { 0 }
        })
    }

    /// As [`gather`](Self::gather), into `output`, which only the root uses. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn gather_into<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.on_two(Arguments::of(Collective::Gather).root(root), input, output)
    }

    /// As [`gather`](Self::gather), from each rank's own block of `buffer` into the root's `buffer`.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn gather_in_place<B: Buffer>(
        &self,
        buffer: B,
        root: usize,
    ) -> impl Future<Output = Result<B>> + Send + use<B> {
        self.on_one(Arguments::of(Collective::Gather).root(root), buffer)
    }

    /// As [`gather_into`](Self::gather_into), where block r has `counts[r]` elements. All pass the same counts.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn gather_varied<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        root: usize,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.on_two(Arguments::of(Collective::Gather).root(root).counts(counts), input, output)
    }

    /// Gives every rank each rank's `input` as a block, in host memory.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn all_gather<B: Buffer>(&self, input: B) -> impl Future<Output = Result<Vec<B::Element>>> + Send + use<B> {
        self.to_vec(Arguments::of(Collective::AllGather), input, &|len| len * self.size())
    }

    /// As [`all_gather`](Self::all_gather), into `output`. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn all_gather_into<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.on_two(Arguments::of(Collective::AllGather), input, output)
    }

    /// As [`all_gather`](Self::all_gather), from each rank's own block of `buffer` into the others.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn all_gather_in_place<B: Buffer>(&self, buffer: B) -> impl Future<Output = Result<B>> + Send + use<B> {
        self.on_one(Arguments::of(Collective::AllGather), buffer)
    }

    /// As [`all_gather_into`](Self::all_gather_into), where block r has `counts[r]` elements. All pass the same counts.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn all_gather_varied<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.on_two(Arguments::of(Collective::AllGather).counts(counts), input, output)
    }

    /// Gives rank r block r of the root's `input`, in host memory. Blocks have `len` elements.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn scatter<B: Buffer>(
        &self,
        input: B,
        len: usize,
        root: usize,
    ) -> impl Future<Output = Result<Vec<B::Element>>> + Send + use<B> {
        self.to_vec(Arguments::of(Collective::Scatter).root(root), input, &|_| len)
    }

    /// As [`scatter`](Self::scatter), from `input`, which only the root uses, into `output`. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn scatter_into<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.on_two(Arguments::of(Collective::Scatter).root(root), input, output)
    }

    /// As [`scatter`](Self::scatter), from the root's `buffer` into each rank's own block of `buffer`.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn scatter_in_place<B: Buffer>(
        &self,
        buffer: B,
        root: usize,
    ) -> impl Future<Output = Result<B>> + Send + use<B> {
        self.on_one(Arguments::of(Collective::Scatter).root(root), buffer)
    }

    /// As [`scatter_into`](Self::scatter_into), where block r has `counts[r]` elements. All pass the same counts.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn scatter_varied<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        root: usize,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.on_two(Arguments::of(Collective::Scatter).root(root).counts(counts), input, output)
    }

    /// Gives rank r block r of every rank's `input`, in host memory.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn all_to_all<B: Buffer>(&self, input: B) -> impl Future<Output = Result<Vec<B::Element>>> + Send + use<B> {
        self.to_vec(Arguments::of(Collective::AllToAll), input, &|len| len)
    }

    /// As [`all_to_all`](Self::all_to_all), into `output`. Returns both.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn all_to_all_into<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        self.on_two(Arguments::of(Collective::AllToAll), input, output)
    }

    /// As [`all_to_all`](Self::all_to_all), replacing the blocks of `buffer`.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    #[inline]
    pub fn all_to_all_in_place<B: Buffer>(&self, buffer: B) -> impl Future<Output = Result<B>> + Send + use<B> {
        self.on_one(Arguments::of(Collective::AllToAll), buffer)
    }

    /// As [`all_to_all_into`](Self::all_to_all_into), with `input_counts[r]` elements for rank r and
    /// `output_counts[r]` from it. A rank that is sent another number than it expects fails the call.
    ///
    /// Each block goes straight to its rank. With an algorithm of your choice, or over 32 ranks, they first compare
    /// their counts, which takes another of the group's call numbers.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn all_to_all_varied<I: Buffer, O: Buffer<Element = I::Element>>(
        &self,
        input: I,
        output: O,
        input_counts: &[usize],
        output_counts: &[usize],
    ) -> impl Future<Output = Result<(I, O)>> + Send + use<I, O> {
        let arguments = Arguments { output_counts: Some(output_counts), ..Arguments::of(Collective::AllToAll) };
        let arguments = arguments.counts(input_counts);
        let mut preferred = self.node().settings.algorithms.iter();
        let is_chosen =
            self.options.algorithm.is_some() || preferred.any(|each| each.collective() == Collective::AllToAll);
        if !is_chosen && self.size() <= MOST_DIRECT {
            return self.on_two(arguments, input, output).left_future();
        }
        let second = self.validator::<I::Element>().prepare(arguments, Some(Operand::new(input)), Operand::new(output));
        both(self.start_after_counts(second, input_counts, output_counts)).right_future()
    }

    /// Exchanges the counts first, since an algorithm that relays blocks needs every rank to know the longest one.
    fn start_after_counts(&self, (call, request): Prepared, sent: &[usize], expected: &[usize]) -> Result<Call> {
        let longest = sent.iter().copied().max().unwrap_or(0) as u64;
        let announced: Vec<_> = sent.iter().map(|count| [*count as u64, longest]).collect();
        let first = |input| {
            let arguments = Arguments::of(Collective::AllToAll);
            self.validator::<[u64; 2]>().prepare(arguments, Some(input), zeros::<[u64; 2]>(self.size()))
        };
        let (request, members, expected) = match request {
            Ok(request) => (request, self.members().clone(), expected.to_vec()),
            Err(error) => return self.start(first(Err(error)), None),
        };
        let follow_up = move |first: &mut Operands| {
            let announced: Vec<[u64; 2]> = first.output.take();
            let longest = announced.iter().map(|[_, longest]| *longest).max().unwrap_or(0) as usize;
            let request = match (0..announced.len()).find(|rank| announced[*rank][0] != expected[*rank] as u64) {
                None => Ok(Request { longest, is_by_pair: false, ..request }),
                Some(rank) => Err(members.miscount(rank, announced[rank][0] as usize, expected[rank])),
            };
            (call, request)
        };
        self.start(first(Operand::new(announced)), Some(Box::new(follow_up)))
    }
}
