//! The operations on a window's elements.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::{bytes_of_mut, cast_slice, cast_slice_mut};
use conga_actors::Operand;
use conga_actors::window::{Action, Opened, Piece, Ticket};
use conga_core::memory::zeroed_vec;
use conga_core::wire::window::Verb;

use super::{GlobalPtr, Operation};
use crate::{Buffer, Element, Error, Priority, ReduceOp, Result};

/// The operations of an atomic [`Window`](super::Window) and of an [`ExclusiveGuard`](super::ExclusiveGuard), which
/// both deref to this.
///
/// Each begins when it is called, and copies what it borrows. One rank's operations on one target apply in the
/// order of the calls, across all windows. Values go to the front of their pointer. A call whose pointer is too short,
/// or is not for this opening of this window, fails and touches nothing.
pub struct Access<T> {
    pub(super) window: Arc<Opened>,
    pub(super) priority: Priority,
    /// For a guard, the rank whose lock is held. Pointers to any other are refused.
    pub(super) only: Option<usize>,
    pub(super) element: PhantomData<fn() -> T>,
}

impl<T> Access<T> {
    /// The same window, with another priority or lock.
    pub(super) fn like(&self, priority: Priority, only: Option<usize>) -> Self {
        Self { window: self.window.clone(), priority, only, element: PhantomData }
    }
}

fn nothing((): &mut ()) -> &mut [u8] {
    &mut []
}

impl<T: Element> Access<T> {
    #[inline]
    fn action(&self, verb: Verb, op: ReduceOp) -> Result<Action> {
        let data_type = T::DATA_TYPE.component();
        // A complex product changes both halves together, which no single atomic instruction can do.
        let mixes = op == ReduceOp::Product && data_type != T::DATA_TYPE;
        if matches!(verb, Verb::Accumulate | Verb::GetAccumulate)
            && (T::LOCATED.is_some() || !op.supports(T::DATA_TYPE) || mixes)
        {
            return Err(self.window.problem(format!("it cannot accumulate {} by {op}", super::element_name::<T>())));
        }
        Ok(Action { verb, op, data_type })
    }

    #[inline]
    fn reaches(&self, pointer: GlobalPtr<T>) -> bool {
        pointer.window_id() == self.window.part.id && self.only.is_none_or(|rank| rank == pointer.rank())
    }

    /// The first `len` elements of the pointer.
    #[inline]
    fn piece<'a>(&self, pointer: GlobalPtr<T>, len: usize, operands: &'a [T]) -> Result<Piece<'a>> {
        if !self.reaches(pointer) {
            return Err(self.wrong_pointer(pointer));
        }
        let [offset, bytes] = pointer.slice(..len)?.bytes();
        Ok(Piece { offset, bytes, operands: cast_slice(operands) })
    }

    #[cold]
    fn wrong_pointer(&self, pointer: GlobalPtr<T>) -> Error {
        let (ours, theirs) = (self.window.part.id, pointer.window_id());
        match self.only {
            Some(rank) if ours == theirs => {
                self.window.problem(format!("the guard is for rank {rank}, but not {pointer}"))
            }
            _ if ours.name == theirs.name && !self.window.is_open_here(theirs) => {
                Error::WindowClosed { window: self.window.part.name.clone(), generation: theirs.generation }
            }
            _ => self.window.problem(format!("it is not the window that has {pointer}")),
        }
    }

    #[inline]
    fn start(
        &self,
        (verb, op): (Verb, ReduceOp),
        pointer: GlobalPtr<T>,
        len: usize,
        operands: &[T],
        fetched: &mut [u8],
    ) -> Result<Option<Ticket>> {
        let (action, piece) = (self.action(verb, op)?, self.piece(pointer, len, operands)?);
        self.window.access(pointer.rank(), action, &[piece], fetched, self.priority)
    }

    #[inline(never)]
    fn write(&self, how: (Verb, ReduceOp), to: GlobalPtr<T>, values: &[T]) -> Operation<()> {
        let started = self.start(how, to, values.len(), values, &mut []);
        Operation::new(&self.window.part, started.map(|ticket| (ticket, ())), nothing)
    }

    fn fetch(&self, how: (Verb, ReduceOp), at: GlobalPtr<T>, len: usize, values: &[T]) -> Operation<Vec<T>> {
        let started =
            zeroed_vec(len).and_then(|mut old| Ok((self.start(how, at, len, values, cast_slice_mut(&mut old))?, old)));
        Operation::new(&self.window.part, started, |old| cast_slice_mut(old))
    }

    #[inline]
    fn fetch_one(&self, how: (Verb, ReduceOp), at: GlobalPtr<T>, operands: &[T]) -> Operation<T> {
        let mut old = T::zeroed();
        let started = self.start(how, at, 1, operands, bytes_of_mut(&mut old));
        Operation::new(&self.window.part, started.map(|ticket| (ticket, old)), bytes_of_mut)
    }

    fn vectored<'a>(
        &self,
        verb: Verb,
        pieces: impl Iterator<Item = (GlobalPtr<T>, usize, &'a [T])> + Clone,
        fetched: &mut [u8],
    ) -> Result<Option<Ticket>> {
        let mut ranks = pieces.clone().map(|(pointer, ..)| pointer.rank());
        let Some(rank) = ranks.next() else { return self.window.check_open().map(|()| None) };
        if let Some(other) = ranks.find(|other| *other != rank) {
            return Err(self.window.problem(format!("one operation cannot reach both rank {rank} and rank {other}")));
        }
        let pieces: Vec<_> =
            pieces.map(|(pointer, len, values)| self.piece(pointer, len, values)).collect::<Result<_>>()?;
        self.window.access(rank, self.action(verb, UNUSED_OP)?, &pieces, fetched, self.priority)
    }

    fn with_buffer<B: Buffer<Element = T>>(
        &self,
        (verb, op): (Verb, ReduceOp),
        at: GlobalPtr<T>,
        buffer: B,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        use futures::future::Either::{Left, Right};

        let started = Operand::new(buffer).and_then(|mut operand| {
            let (action, piece) = (self.action(verb, op)?, self.piece(at, operand.bytes() / size_of::<T>(), &[])?);
            if operand.ordinal().is_some() && piece.bytes > 0 {
                return self
                    .window
                    .access_from_device(at.rank(), action, (piece.offset, at.on_device), operand)
                    .map(Right);
            }
            let (operands, fetched) =
                if verb == Verb::Get { (&[][..], operand.host()) } else { (operand.read(), &mut [][..]) };
            let ticket =
                self.window.access(at.rank(), action, &[Piece { operands, ..piece }], fetched, self.priority)?;
            let view = if verb == Verb::Get { Operand::host } else { |_: &mut Operand| &mut [][..] };
            Ok(Left(Operation::new(&self.window.part, Ok((ticket, operand)), view)))
        });
        let started =
            started.unwrap_or_else(|error| Left(Operation::new(&self.window.part, Err(error), Operand::host)));
        async { Ok(started.await?.take()) }
    }
}

/// A placeholder for the operations that reduce nothing, which ignore it.
const UNUSED_OP: ReduceOp = ReduceOp::Sum;

impl<T: Element> Access<T> {
    /// Writes `values`.
    #[inline(always)]
    pub fn put(&self, to: GlobalPtr<T>, values: &[T]) -> Operation<()> {
        if self.reaches(to)
            && values.len() <= to.len()
            && self
                .window
                .put_directly(to.rank(), to.bytes()[0], T::DATA_TYPE.component(), cast_slice(values))
                .is_some()
        {
            return Operation::done(());
        }
        self.write((Verb::Put, UNUSED_OP), to, values)
    }

    /// Writes `values`, and then adds to the target's [`notices`](super::Window::notices). If 65,536 are unread
    /// there, the values are written and the operation fails.
    pub fn put_notify(&self, to: GlobalPtr<T>, values: &[T], tag: u64) -> Operation<()> {
        self.put(to, values).then(&self.window.part, |put| {
            self.window.notify(to.rank(), to.bytes()[0], size_of_val(values) as u64, tag, put)
        })
    }

    /// Writes several runs of values to places on one rank, as one operation.
    pub fn put_vectored(&self, pieces: &[(GlobalPtr<T>, &[T])]) -> Operation<()> {
        let started = self.vectored(Verb::Put, pieces.iter().map(|(to, values)| (*to, values.len(), *values)), &mut []);
        Operation::new(&self.window.part, started.map(|ticket| (ticket, ())), nothing)
    }

    /// As [`put`](Self::put), from a buffer that may be on a GPU. It gives the buffer back.
    ///
    /// # Cancel safety
    /// As for an [`Operation`](Operation#cancel-safety).
    pub fn put_from<B: Buffer<Element = T>>(
        &self,
        to: GlobalPtr<T>,
        buffer: B,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.with_buffer((Verb::Put, UNUSED_OP), to, buffer)
    }

    /// Reads all the pointer's elements.
    pub fn get(&self, from: GlobalPtr<T>) -> Operation<Vec<T>> {
        self.fetch((Verb::Get, UNUSED_OP), from, from.len(), &[])
    }

    /// Reads several places on one rank, and gives their elements one after another.
    pub fn get_vectored(&self, from: &[GlobalPtr<T>]) -> Operation<Vec<T>> {
        let pieces = from.iter().map(|from| (*from, from.len(), &[][..]));
        let values = zeroed_vec(from.iter().fold(0, |len: usize, from| len.saturating_add(from.len())));
        let started =
            values.and_then(|mut values| Ok((self.vectored(Verb::Get, pieces, cast_slice_mut(&mut values))?, values)));
        Operation::new(&self.window.part, started, |values| cast_slice_mut(values))
    }

    /// Fills a buffer, which may be on a GPU, from the front of the pointer.
    ///
    /// # Cancel safety
    /// As for an [`Operation`](Operation#cancel-safety).
    pub fn get_into<B: Buffer<Element = T>>(
        &self,
        from: GlobalPtr<T>,
        buffer: B,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.with_buffer((Verb::Get, UNUSED_OP), from, buffer)
    }

    /// Reduces `values` into the elements, atomically for each number. An average is of the old number and the new.
    #[inline]
    pub fn accumulate(&self, to: GlobalPtr<T>, values: &[T], op: ReduceOp) -> Operation<()> {
        self.write((Verb::Accumulate, op), to, values)
    }

    /// As [`accumulate`](Self::accumulate), from a buffer that may be on a GPU. It gives the buffer back.
    ///
    /// # Cancel safety
    /// As for an [`Operation`](Operation#cancel-safety).
    pub fn accumulate_from<B: Buffer<Element = T>>(
        &self,
        to: GlobalPtr<T>,
        buffer: B,
        op: ReduceOp,
    ) -> impl Future<Output = Result<B>> + Send + use<T, B> {
        self.with_buffer((Verb::Accumulate, op), to, buffer)
    }

    /// As [`accumulate`](Self::accumulate), and gives the elements as they were before.
    pub fn get_accumulate(&self, at: GlobalPtr<T>, values: &[T], op: ReduceOp) -> Operation<Vec<T>> {
        self.fetch((Verb::GetAccumulate, op), at, values.len(), values)
    }

    /// As [`get_accumulate`](Self::get_accumulate), of the pointer's first element.
    #[inline]
    pub fn fetch_op(&self, at: GlobalPtr<T>, value: T, op: ReduceOp) -> Operation<T> {
        self.fetch_one((Verb::GetAccumulate, op), at, &[value])
    }

    /// Replaces the pointer's first element, atomically for each number, and gives what it was.
    pub fn swap(&self, at: GlobalPtr<T>, value: T) -> Operation<T> {
        self.fetch_one((Verb::Swap, UNUSED_OP), at, &[value])
    }

    /// Atomically replaces the pointer's first element if it has the bits of `expected`, and gives what it was.
    /// It compiles only for single numbers.
    pub fn compare_swap(&self, at: GlobalPtr<T>, expected: T, new: T) -> Operation<T> {
        const {
            assert!(
                size_of::<T>() == T::DATA_TYPE.component().size(),
                "only a single number can be compared and swapped"
            )
        };
        self.fetch_one((Verb::CompareSwap, UNUSED_OP), at, &[expected, new])
    }
}

impl<T> fmt::Debug for Access<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access").field("window", &self.window.part.name).finish_non_exhaustive()
    }
}
