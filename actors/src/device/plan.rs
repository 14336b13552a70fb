//! Turns work into a device's operations.

use conga_core::{Error, Result};
use conga_kernels::device::{Kernel, MOST_SOURCES, Op, Span};
use conga_kernels::{Reduction, Stage};

use super::store::Store;
use super::{Fold, Input, Work};

pub(super) struct Batch<'a> {
    pub store: &'a mut Store,
    pub channel: usize,
    pub ops: Vec<Op>,
    /// How many temporary buffers the batch has taken.
    pub temporaries: usize,
}

impl Batch<'_> {
    /// Adds the operations for `work`, whose inputs are all mapped or fetched. Returns the span that the work produces,
    /// if any.
    pub fn plan(&mut self, work: Work) -> Result<Option<Span>> {
        let memory = self.store.memory.clone();
        match work {
            Work::Fold(fold) => fold.map_or(Ok(()), |fold| self.fold(fold))?,
            Work::Snapshot(from) => {
                let whole = self.store.pooled(&memory.staging, from.iter().map(Span::len).sum())?;
                return Ok(Some(self.gather(from, whole)));
            }
            Work::Download(mut from) => {
                let from = match from.len() {
                    1 => from.remove(0),
                    _ => self.temporary(from.iter().map(Span::len).sum()).map(|whole| self.gather(from, whole))?,
                };
                self.ops.push(Op::Download { into: self.store.pin(from.len())?, from });
            }
            Work::Scatter(from, into) => self.scatter(from, into)?,
            Work::Scratch(0) | Work::Staging(0) => {}
            Work::Scratch(bytes) => return self.store.pooled(&memory.scratch, bytes).map(Some),
            Work::Staging(bytes) => return self.store.pooled(&memory.staging, bytes).map(Some),
            Work::Map(loan) => return self.store.map(&loan),
            Work::Clear(span) => self.ops.push(Op::Clear(span)),
        }
        Ok(None)
    }

    fn temporary(&mut self, bytes: usize) -> Result<Span> {
        self.temporaries += 1;
        self.store.temporary(self.channel, self.temporaries - 1, bytes)
    }

    fn upload(&mut self, bytes: &[u8], into: Span) -> Result<()> {
        let mut from = self.store.pin(bytes.len())?;
        from[..bytes.len()].copy_from_slice(bytes);
        self.ops.push(Op::Upload { from, into });
        Ok(())
    }

    /// Where `input` is once the operations so far have run.
    fn place(&mut self, input: Input) -> Result<Span> {
        match input {
            Input::Local(span) => Ok(span),
            Input::Lent(_) => unreachable!("it was mapped or fetched"),
            Input::Host(bytes) => {
                let room = self.temporary(bytes.len())?;
                self.upload(&bytes, room.clone()).map(|()| room)
            }
        }
    }

    fn gather(&mut self, parts: Vec<Span>, whole: Span) -> Span {
        let mut end = 0;
        for from in parts {
            end += from.len();
            self.ops.push(Op::Copy { into: whole.slice(end - from.len()..end), from });
        }
        whole
    }

    fn scatter(&mut self, input: Input, parts: Vec<Span>) -> Result<()> {
        if input.len() != parts.iter().map(Span::len).sum() {
            return Err(Error::malformed("a copy's source and destination differ in length"));
        }
        if let (Input::Host(bytes), [into]) = (&input, &parts[..]) {
            return self.upload(bytes, into.clone());
        }
        let (whole, mut end) = (self.place(input)?, 0);
        for into in parts {
            end += into.len();
            self.ops.push(Op::Copy { from: whole.slice(end - into.len()..end), into });
        }
        Ok(())
    }

    fn fold(&mut self, fold: Fold) -> Result<()> {
        let Fold { mut inputs, into, stage, reduction, kernel, write_back } = fold;
        let Some(reduction) = reduction else { return self.scatter(inputs.remove(0).0, vec![into]) };
        let sources = inputs.into_iter().map(|(input, stage)| Ok((self.place(input)?, stage)));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        if let Some(kernel) = kernel {
            return self.combine(&kernel, sources.into_iter().map(|(span, _)| span).collect(), into);
        }
        let sources = self.narrow_down(reduction, sources)?;
        self.ops.push(Op::Fold { reduction, sources, into, stage, write_back });
        Ok(())
    }

    /// Folds the first sources into a partial result until one kernel takes the rest. That changes no bit, since a
    /// partial result is not rounded.
    fn narrow_down(&mut self, reduction: Reduction, mut sources: Vec<(Span, Stage)>) -> Result<Vec<(Span, Stage)>> {
        if sources.len() > MOST_SOURCES {
            let (stage, len) = (Stage::Partial, sources[0].0.len() / reduction.element_bytes(sources[0].1));
            let total = self.temporary(len * reduction.element_bytes(stage))?;
            while sources.len() > MOST_SOURCES {
                let first = sources.splice(..MOST_SOURCES, [(total.clone(), stage)]).collect();
                self.ops.push(Op::Fold { reduction, sources: first, into: total.clone(), stage, write_back: 0 });
            }
        }
        Ok(sources)
    }

    /// Folds with a user's kernel. It goes from left to right, since the operation may not commute.
    fn combine(&mut self, kernel: &Kernel, sources: Vec<Span>, into: Span) -> Result<()> {
        let needed_later = sources[1..].iter().any(|source| source.is(&into));
        let totals = if needed_later { self.temporary(into.len())? } else { into.clone() };
        let mut sources = sources.into_iter();
        let first = sources.next().filter(|first| !first.is(&totals));
        self.ops.extend(first.map(|from| Op::Copy { from, into: totals.clone() }));
        self.ops.extend(sources.map(|next| Op::Combine { kernel: kernel.clone(), totals: totals.clone(), next }));
        self.ops.extend(needed_later.then_some(Op::Copy { from: totals, into }));
        Ok(())
    }
}
