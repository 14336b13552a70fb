//! Turns work into a device's operations.

use conga_core::{Error, Result};
use conga_kernels::device::{Kernel, Op, Span};

use super::store::Store;
use super::{Fold, Input, Work};

impl Store {
    /// The operations for `work`, and the span that it gives.
    pub fn plan(&mut self, work: Work) -> Result<(Vec<Op>, Option<Span>)> {
        let (mut ops, mut product) = (Vec::new(), None);
        match work {
            Work::Prepare { fences, scratch_bytes } => {
                let scratch = self.memory.scratch.clone();
                product = (scratch_bytes > 0).then(|| self.pooled(&scratch, scratch_bytes)).transpose()?;
                ops.extend(fences.into_iter().map(Op::After));
            }
            Work::Fold(fold) => fold.map_or(Ok(()), |fold| self.fold(fold, &mut ops))?,
            Work::Snapshot(from) => product = Some(self.gather(from, &mut ops)?),
            Work::Download(mut from) => {
                let from = if from.len() == 1 { from.remove(0) } else { self.gather(from, &mut ops)? };
                ops.push(Op::Download { into: self.pin(from.len())?, from });
            }
            Work::Scatter(from, into) => self.scatter(from, into, &mut ops)?,
            Work::Room(bytes) => product = Some(self.room(bytes)?),
            Work::Map(loan) => product = Some(self.map(&loan)?),
            Work::Clear(span) => ops.push(Op::Clear(span)),
        }
        Ok((ops, product))
    }

    fn room(&mut self, bytes: usize) -> Result<Span> {
        self.pooled(&self.memory.staging.clone(), bytes)
    }

    fn upload(&mut self, bytes: &[u8], into: Span) -> Result<Op> {
        let mut from = self.pin(bytes.len())?;
        from[..bytes.len()].copy_from_slice(bytes);
        Ok(Op::Upload { from, into })
    }

    /// Where `input` is once `ops` have run.
    fn place(&mut self, input: Input, ops: &mut Vec<Op>) -> Result<Span> {
        match input {
            Input::Local(span) => Ok(span),
            Input::Lent(loan) => self.map(&loan),
            Input::Host(bytes) => {
                let room = self.room(bytes.len())?;
                ops.push(self.upload(&bytes, room.clone())?);
                Ok(room)
            }
        }
    }

    fn gather(&mut self, parts: Vec<Span>, ops: &mut Vec<Op>) -> Result<Span> {
        let (whole, mut end) = (self.room(parts.iter().map(Span::len).sum())?, 0);
        for from in parts {
            end += from.len();
            ops.push(Op::Copy { into: whole.slice(end - from.len()..end), from });
        }
        Ok(whole)
    }

    fn scatter(&mut self, input: Input, parts: Vec<Span>, ops: &mut Vec<Op>) -> Result<()> {
        if input.len() != parts.iter().map(Span::len).sum() {
            return Err(Error::malformed("a copy's source and destination differ in length"));
        }
        if let (Input::Host(bytes), [into]) = (&input, &parts[..]) {
            return self.upload(bytes, into.clone()).map(|upload| ops.push(upload));
        }
        let (whole, mut end) = (self.place(input, ops)?, 0);
        for into in parts {
            end += into.len();
            ops.push(Op::Copy { from: whole.slice(end - into.len()..end), into });
        }
        Ok(())
    }

    fn fold(&mut self, fold: Fold, ops: &mut Vec<Op>) -> Result<()> {
        let Fold { mut inputs, into, stage, reduction, kernel, write_back } = fold;
        let Some(reduction) = reduction else { return self.scatter(inputs.remove(0).0, vec![into], ops) };
        let sources = inputs.into_iter().map(|(input, stage)| Ok((self.place(input, ops)?, stage)));
        let sources = sources.collect::<Result<Vec<_>>>()?;
        match kernel {
            Some(kernel) => self.combine(&kernel, sources.into_iter().map(|(span, _)| span).collect(), into, ops)?,
            None => ops.push(Op::Fold { reduction, sources, into, stage, write_back }),
        }
        Ok(())
    }

    /// From left to right, since the operation may not commute.
    fn combine(&mut self, kernel: &Kernel, sources: Vec<Span>, into: Span, ops: &mut Vec<Op>) -> Result<()> {
        let needed_later = sources[1..].iter().any(|source| source.is(&into));
        let totals = if needed_later { self.room(into.len())? } else { into.clone() };
        let mut sources = sources.into_iter();
        ops.extend(
            sources.next().filter(|first| !first.is(&totals)).map(|from| Op::Copy { from, into: totals.clone() }),
        );
        ops.extend(sources.map(|next| Op::Combine { kernel: kernel.clone(), totals: totals.clone(), next }));
        ops.extend(needed_later.then_some(Op::Copy { from: totals, into }));
        Ok(())
    }
}
