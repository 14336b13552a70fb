//! Collectives that learn their counts themselves. Each is two calls on its group: the first exchanges the counts, and
//! a closure, its *follow-up*, prepares the second from them.

use conga_actors::Operand;
use conga_actors::collective::{Operands, Request};

use super::Group;
use super::call::{Arguments, zeros};
use crate::{Buffer, Collective, Element, Error, Result};

/// A block from each rank, of any lengths, one after another in rank order. Its calls are collectives that learn the
/// lengths themselves, in host memory.
///
/// ```
/// conga::local(3, async |rank| {
///     let all = conga::Ragged::all_gather(rank.world(), vec![7u32; rank.id()]).await?;
///     assert_eq!((all.counts, all.elements), (vec![0, 1, 2], vec![7; 3]));
///     Ok(())
/// })?;
/// # Ok::<(), conga::Error>(())
/// ```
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

impl<T: Element> Ragged<T> {
    /// Sends rank r the next `counts[r]` elements of `input`, and gives what each rank sent this one.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn all_to_all<B: Buffer<Element = T>>(
        group: &Group,
        input: B,
        counts: &[usize],
    ) -> impl Future<Output = Result<Self>> + Send + use<T, B> {
        group.exchange_blocks(Ok((input, counts.to_vec())), 0)
    }

    /// Gives every rank each rank's `input`.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn all_gather<B: Buffer<Element = T>>(
        group: &Group,
        input: B,
    ) -> impl Future<Output = Result<Self>> + Send + use<T, B> {
        group.gather_blocks::<T>(Operand::new(input), 0, None, Box::new(|_, [len, _]| Ok(len as usize)))
    }

    /// Gives rank `root` each rank's `input`. The others get no blocks.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn gather<B: Buffer<Element = T>>(
        group: &Group,
        input: B,
        root: usize,
    ) -> impl Future<Output = Result<Self>> + Send + use<T, B> {
        group.gather_blocks::<T>(Operand::new(input), 0, Some(root), Box::new(|_, [len, _]| Ok(len as usize)))
    }
}

/// A block's length, and the fingerprint of the type that is serialised in it, or 0.
pub(super) type Label = [u64; 2];

/// Gives the length of a block from its label and its sender's number in the job, or refuses it.
type Check = Box<dyn Fn(usize, Label) -> Result<usize> + Send>;

/// A count, the longest of its sender's counts, and the fingerprint of the serialised type, or 0.
type Announcement = [u64; 3];

impl Group {
    /// A gather to `root`, or else to all.
    pub(super) fn gather_blocks<T: Element>(
        &self,
        input: Result<Operand>,
        digest: u64,
        root: Option<usize>,
        check: Check,
    ) -> impl Future<Output = Result<Ragged<T>>> + Send + use<T> {
        let (receives, (counts_sender, counts_receiver)) =
            (root.is_none_or(|root| root == self.rank()), std::sync::mpsc::channel());
        let label = input.as_ref().map_err(Error::clone).map(|input| [(input.bytes() / size_of::<T>()) as u64, digest]);
        let first = self.validator::<Label>().prepare(
            Arguments::of(Collective::AllGather),
            Some(label.and_then(Operand::new)),
            zeros::<Label>(self.size()),
        );
        let (validator, nodes) = (self.validator::<T>(), self.members().nodes.clone());
        let follow_up = move |first: &mut Operands| {
            let labels = first.output.take::<Vec<Label>>().into_iter().zip(nodes.iter());
            let counts: Result<Vec<_>> = labels.map(|(label, from)| check(from.index(), label)).collect();
            let output = counts.clone().and_then(|counts| zeros::<T>(if receives { counts.iter().sum() } else { 0 }));
            let (counts, arguments) =
                (counts.unwrap_or_default(), Arguments::of(root.map_or(Collective::AllGather, |_| Collective::Gather)));
            let prepared = validator.prepare(arguments.root(root.unwrap_or(0)).counts(&counts), Some(input), output);
            let _ = counts_sender.send(counts);
            prepared
        };
        let call = self.start(first, Some(Box::new(follow_up)));
        async move {
            let elements = call?.await?.operands().output.take();
            Ok(Ragged { elements, counts: counts_receiver.try_iter().flatten().filter(|_| receives).collect() })
        }
    }

    /// An all-to-all of a buffer with its counts. If those are an error, the other ranks get it too.
    pub(crate) fn exchange_blocks<B: Buffer>(
        &self,
        outgoing: Result<(B, Vec<usize>)>,
        digest: u64,
    ) -> impl Future<Output = Result<Ragged<B::Element>>> + Send + use<B> {
        let outgoing = outgoing.and_then(|(input, counts)| match counts.len() == self.size() {
            true => {
                let (input, sum) =
                    (Operand::new(input)?, counts.iter().fold(0, |sum, count| count.saturating_add(sum)));
                match input.bytes() / size_of::<B::Element>() {
                    len if len == sum => Ok((input, counts)),
                    len => {
                        Err(Error::invalid(format!("the input holds {len} elements, but the counts add up to {sum}")))
                    }
                }
            }
            false => Err(Error::invalid(format!("there are {} counts for {} ranks", counts.len(), self.size()))),
        });
        let announced = outgoing.as_ref().map_err(Error::clone).and_then(|(_, counts)| {
            let longest = counts.iter().copied().max().unwrap_or(0) as u64;
            Operand::new(counts.iter().map(|count| [*count as u64, longest, digest]).collect::<Vec<_>>())
        });
        let arguments = || Arguments::of(Collective::AllToAll);
        let first =
            self.validator::<Announcement>().prepare(arguments(), Some(announced), zeros::<Announcement>(self.size()));
        let (validator, members, (counts_sender, counts_receiver)) =
            (self.validator::<B::Element>(), self.members().clone(), std::sync::mpsc::channel());
        let follow_up = move |first: &mut Operands| {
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
            let (call, request) = validator.prepare(arguments, Some(Ok(input)), output);
            let _ = counts_sender.send(counts);
            (call, request.map(|request| Request { longest, is_by_pair: false, ..request }))
        };
        let call = self.start(first, Some(Box::new(follow_up)));
        async move {
            let elements = call?.await?.operands().output.take();
            Ok(Ragged { elements, counts: counts_receiver.try_iter().flatten().collect() })
        }
    }
}
