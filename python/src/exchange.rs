//! Gather, scatter and alltoall between lists of tensors.
//!
//! A collective takes one buffer, so these go as tagged sends, straight from tensor to tensor. An alltoall of
//! signatures comes first. It fixes their order among the group's calls, and lets both ends of a pair see a mismatch.

use conga::{Collective, DataType, Element, Group};
use futures::future::{BoxFuture, join_all};
use futures::{FutureExt, TryFutureExt};

use crate::call::CallResult;
use crate::tensor::{Tensor, TensorBuffer};

/// The collective and its root, the type, how many elements the rank sends to the other, and how many it expects.
type PairSignature = [u64; 5];

pub struct Exchange {
    pub collective: Collective,
    pub root: usize,
    pub tag: u64,
    /// For each rank of the group.
    pub inputs: Vec<Option<Tensor>>,
    pub outputs: Vec<Option<Tensor>>,
}

impl Exchange {
    pub fn start<T: Element>(self, group: Group) -> conga::Result<BoxFuture<'static, CallResult>> {
        let Self { collective, root, tag, inputs, outputs } = self;
        let len = |tensor: &Option<Tensor>| tensor.as_ref().map_or(0, Tensor::len::<T>) as u64;
        let signature =
            |(input, output)| [collective as u64, root as u64, T::DATA_TYPE as u64, len(input), len(output)];
        let signatures: Vec<PairSignature> = inputs.iter().zip(&outputs).map(signature).collect();
        let (inputs, outputs) = (buffers(inputs, Tensor::input::<T>)?, buffers(outputs, Tensor::output::<T>)?);
        let compared = group.all_to_all_into(signatures, vec![PairSignature::default(); group.size()]);
        Ok(Box::pin(async move {
            let (ours, theirs) = compared.await.map_err(|error| error.to_string())?;
            let ids: Vec<_> = group.ids().collect();
            let (mut mismatch, mut transfers) = (None, Vec::new());
            for (rank, (input, output)) in inputs.into_iter().zip(outputs).enumerate() {
                if let Some(problem) = compare((ids[group.rank()], ours[rank]), (ids[rank], theirs[rank])) {
                    mismatch.get_or_insert(problem);
                    continue;
                }
                transfers.extend(output.map(|output| group.recv(output, rank, tag).map_ok(drop).left_future()));
                transfers.extend(input.map(|input| group.send(input, rank, tag).map_ok(drop).right_future()));
            }
            // The pairs that agree finish, so that nobody is left waiting.
            let failure = join_all(transfers).await.into_iter().find_map(Result::err).map(|error| error.to_string());
            mismatch
                .or(failure)
                .map_or(Ok(None), |cause| Err(format!("{collective} on group {:?}: {cause}", group.name())))
        }))
    }
}

/// Empty tensors are left out.
fn buffers<T>(
    tensors: Vec<Option<Tensor>>,
    buffer: fn(Tensor) -> conga::Result<TensorBuffer<T>>,
) -> conga::Result<Vec<Option<TensorBuffer<T>>>> {
    tensors.into_iter().map(|tensor| tensor.filter(|tensor| tensor.len::<T>() > 0).map(buffer).transpose()).collect()
}

/// What two ranks disagree on, in the same words on both.
fn compare(one: (usize, PairSignature), other: (usize, PairSignature)) -> Option<String> {
    fn name<T: ToString + Copy>(all: &[T], code: u64) -> String {
        all.get(code as usize).map_or_else(|| "something else".into(), T::to_string)
    }
    let ((a, first), (b, second)) = (one.min(other), one.max(other));
    let unmet = |(from, [_, _, sent_type, sent, _]): (usize, PairSignature),
                 (to, [_, _, room_type, _, room]): (usize, PairSignature)| {
        ((sent, sent_type) != (room, room_type)).then(|| {
            let [sent_type, room_type] = [sent_type, room_type].map(|code| name(DataType::ALL, code));
            format!("rank {from} sends {sent} × {sent_type} to rank {to}, which expects {room} × {room_type}")
        })
    };
    if first[0] != second[0] {
        let [first, second] = [first[0], second[0]].map(|code| name(Collective::ALL, code));
        Some(format!("rank {a} called {first}, but rank {b} called {second}"))
    } else if first[1] != second[1] {
        Some(format!("rank {a} named root {}, but rank {b} named root {}", first[1], second[1]))
    } else {
        let mut ways = [((a, first), (b, second)), ((b, second), (a, first))];
        ways.sort_by_key(|((_, from), (_, to))| from[3] + to[4] == 0);
        ways.into_iter().find_map(|(from, to)| unmet(from, to))
    }
}
