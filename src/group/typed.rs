//! Collectives of typed values. Each is two calls on its group: one for the serialised lengths, and one for the bytes.

use conga_actors::collective::Operands;
use conga_actors::{Node, Operand};

use super::Group;
use super::call::{Arguments, zeros};
use super::ragged::Label;
use crate::message::decode::from_bytes;
use crate::message::encode::archive;
use crate::message::layout::fingerprint_of;
use crate::{Collective, Data, Error, Result};

fn label<T: Data>(archive: &[u8]) -> Label {
    [archive.len() as u64, fingerprint_of::<T, ()>()]
}

/// Checks that rank `from` passed a `T` that is within the limit on messages, and returns its length.
fn check<T: Data>(node: &Node, from: usize, [len, fingerprint]: Label) -> Result<usize> {
    if fingerprint != fingerprint_of::<T, ()>() {
        return Err(Error::invalid(format!(
            "rank {from} passed another type than rank {}'s `{}`",
            node.id().0,
            std::any::type_name::<T>()
        )));
    }
    node.limits().check_message(len as usize).map(|()| len as usize)
}

impl Group {
    /// Gives every rank a copy of the `value` of rank `root`. The others pass `None`.
    ///
    /// This and the other collectives of [`Data`] take two of the group's call numbers.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn broadcast_message<T: Data>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> impl Future<Output = Result<T>> + Send + use<T> {
        let (node, is_root, from) =
            (self.node().clone(), self.rank() == root, self.node_of(root).map_or(0, |id| id.index()));
        let archive = match value.filter(|_| is_root) {
            None if is_root => Err(Error::invalid("the root of a broadcast passed no value")),
            value => value.map_or(Ok(Vec::new()), |value| archive(value, self.node())),
        };
        let arguments = move || Arguments::of(Collective::Broadcast).root(root);
        let first = archive.as_ref().map_err(Error::clone).and_then(|archive| Operand::new(label::<T>(archive)));
        let (validator, checker) = (self.validator::<u8>(), node.clone());
        let follow_up = move |first: &mut Operands| {
            let len = check::<T>(&checker, from, first.output.take());
            validator.prepare(
                arguments(),
                None,
                len.and_then(|len| if is_root { Operand::new(archive?) } else { zeros::<u8>(len) }),
            )
        };
        let call = self.start(self.validator::<u64>().prepare(arguments(), None, first), Some(Box::new(follow_up)));
        async move { from_bytes(&node, call?.await?.operands().output.read()) }
    }

    /// Gives rank `root` a copy of every rank's `value`, in rank order. The others get none.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn gather_messages<T: Data>(
        &self,
        value: &T,
        root: usize,
    ) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        self.collect(value, Some(root))
    }

    /// Gives every rank a copy of every rank's `value`, in rank order.
    ///
    /// # Cancel safety
    /// As for [any collective](Group#cancel-safety).
    pub fn all_gather_messages<T: Data>(&self, value: &T) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        self.collect(value, None)
    }

    fn collect<T: Data>(&self, value: &T, root: Option<usize>) -> impl Future<Output = Result<Vec<T>>> + Send + use<T> {
        let (node, checker) = (self.node().clone(), self.node().clone());
        let (archive, check) = (archive(value, &node), move |from, label| check::<T>(&checker, from, label));
        let archives =
            self.gather_blocks::<u8>(archive.and_then(Operand::new), fingerprint_of::<T, ()>(), root, Box::new(check));
        async move { archives.await?.blocks().map(|archive| from_bytes(&node, archive)).collect() }
    }
}
