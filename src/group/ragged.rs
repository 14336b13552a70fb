//! Collectives that learn their counts themselves. Each first tells them, and so takes two of its group's call numbers.

use conga_actors::Operand;
use conga_actors::collective::{Operands, Request};

use super::Group;
use super::call::{Arguments, zeros};
use crate::{Buffer, Collective, Error, Result};

/// A block from each rank, of any lengths, one after another in rank order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ragged<T> {
    /// All of the blocks.
    pub elements: Vec<T>,
    /// The length of each.
    pub counts: Vec<usize>,
}

impl<T> Ragged<T> {
    /// Each rank's block.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = &[T]> {
        let mut rest = &self.elements[..];
        self.counts.iter().map(move |count| rest.split_off(..*count).expect("the counts add up to the elements"))
    }
}

/// A count, the longest of its sender's counts, and a digest of what the elements stand for.
type Announcement = [u64; 3];

impl Group {
    /// An all-to-all of a buffer with its counts. If those are an error, the other ranks get it too.
    pub(crate) fn exchange_blocks<B: Buffer>(
        &self,
        outgoing: Result<(B, Vec<usize>)>,
        digest: u64,
    ) -> impl Future<Output = Result<Ragged<B::Element>>> + Send + use<B> {
        let outgoing = outgoing.and_then(|(input, counts)| match counts.len() == self.size() {
            true => Ok((Operand::new(input)?, counts)),
            false => Err(Error::invalid(format!("there are {} counts for {} ranks", counts.len(), self.size()))),
        });
        let announced = outgoing.as_ref().map_err(Error::clone).and_then(|(_, counts)| {
            let longest = counts.iter().copied().max().unwrap_or(0) as u64;
            Operand::new(counts.iter().map(|count| [*count as u64, longest, digest]).collect::<Vec<_>>())
        });
        let arguments = || Arguments::of(Collective::AllToAll);
        let first =
            self.setting::<Announcement>().prepare(arguments(), Some(announced), zeros::<Announcement>(self.size()));
        let (setting, members, (tell, told)) =
            (self.setting::<B::Element>(), self.members().clone(), std::sync::mpsc::channel());
        let sequel = move |first: &mut Operands| {
            let (announced, (input, sent)): (Vec<Announcement>, _) =
                (first.output.take(), outgoing.expect("the first call would have failed"));
            let counts: Vec<_> = announced.iter().map(|[count, ..]| *count as usize).collect();
            let longest = announced.iter().map(|[_, longest, _]| *longest as usize).max().unwrap_or(0);
            let output = match announced.iter().position(|[.., theirs]| *theirs != digest) {
                Some(other) => {
                    let [other, own] = [other, members.me].map(|rank| members.nodes[rank].0);
                    Err(Error::invalid(format!("rank {other} passed another type than rank {own}")))
                }
                None => zeros::<B::Element>(counts.iter().fold(0, |sum, count| count.saturating_add(sum))),
            };
            let arguments = Arguments { output_counts: Some(&counts), ..arguments() }.counts(&sent);
            let (call, request) = setting.prepare(arguments, Some(Ok(input)), output);
            let _ = tell.send(counts);
            (call, request.map(|request| Request { longest, is_by_pair: false, ..request }))
        };
        let call = self.start(first, Some(Box::new(sequel)));
        async move {
            let elements = call?.await?.operands().output.take();
            Ok(Ragged { elements, counts: told.try_iter().flatten().collect() })
        }
    }
}
