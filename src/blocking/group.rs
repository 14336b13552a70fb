//! Collectives and tagged transfers on borrowed slices.

use conga_shm::lend;

use super::wait;
use crate::{Element, Operator, Result, Status};

macro_rules! slice {
    (read) => {
        &[T]
    };
    (write) => {
        &mut [T]
    };
}

/// Each is the async call of its name, on the slices before the semicolon.
macro_rules! calls {
    ($($name:ident($($access:ident $buffer:ident),*; $($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("See [`Group::", stringify!($name), "`](crate::Group::", stringify!($name), ").")]
        pub fn $name<T: Element>(&self, $($buffer: slice!($access),)* $($argument: $type),*) -> Result<()> {
            lend(|scope| wait(self.0.node(), || self.0.$name($(scope.$access($buffer),)* $($argument),*)).map(drop))
        }
    )*};
}

/// A blocking [`Group`](crate::Group). A call that fails returns once no other rank reads its buffer,
/// whose contents are then unspecified.
#[derive(Clone, Debug)]
pub struct Group(crate::Group);

impl From<crate::Group> for Group {
    fn from(group: crate::Group) -> Self {
        Self(group)
    }
}

impl Group {
    /// The async handle, which has the calls that never wait.
    pub fn as_async(&self) -> &crate::Group {
        &self.0
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// See [`Group::barrier`](crate::Group::barrier).
    pub fn barrier(&self) -> Result<()> {
        wait(self.0.node(), || self.0.barrier())
    }

    /// See [`Group::stop_requested`](crate::Group::stop_requested).
    pub fn stop_requested(&self) -> Result<bool> {
        wait(self.0.node(), || self.0.stop_requested())
    }

    calls! {
        all_reduce(write buffer; op: impl Operator<T>);
        all_reduce_into(read input, write output; op: impl Operator<T>);
        reduce(write buffer; op: impl Operator<T>, root: usize);
        reduce_into(read input, write output; op: impl Operator<T>, root: usize);
        scan(write buffer; op: impl Operator<T>);
        scan_into(read input, write output; op: impl Operator<T>);
        exclusive_scan(write buffer; op: impl Operator<T>);
        exclusive_scan_into(read input, write output; op: impl Operator<T>);
        reduce_scatter_in_place(write buffer; op: impl Operator<T>);
        reduce_scatter_into(read input, write output; op: impl Operator<T>);
        reduce_scatter_varied(read input, write output; counts: &[usize], op: impl Operator<T>);
        broadcast(write buffer; root: usize);
        broadcast_into(read input, write output; root: usize);
        gather_in_place(write buffer; root: usize);
        gather_into(read input, write output; root: usize);
        gather_varied(read input, write output; counts: &[usize], root: usize);
        all_gather_in_place(write buffer;);
        all_gather_into(read input, write output;);
        all_gather_varied(read input, write output; counts: &[usize]);
        scatter_in_place(write buffer; root: usize);
        scatter_into(read input, write output; root: usize);
        scatter_varied(read input, write output; counts: &[usize], root: usize);
        all_to_all_in_place(write buffer;);
        all_to_all_into(read input, write output;);
        all_to_all_varied(read input, write output; input_counts: &[usize], output_counts: &[usize]);
    }

    /// Waits for any call of the async handle: `group.block_on(|group| group.split(0, 0))`.
    pub fn block_on<T, F: Future<Output = Result<T>>>(&self, call: impl FnOnce(&crate::Group) -> F) -> Result<T> {
        wait(self.0.node(), || call(&self.0))
    }

    /// See [`Group::all_gather`](crate::Group::all_gather).
    pub fn all_gather<T: Element>(&self, input: &[T]) -> Result<Vec<T>> {
        lend(|scope| wait(self.0.node(), || self.0.all_gather(scope.read(input))))
    }

    /// See [`Group::send`](crate::Group::send).
    pub fn send<T: Element>(&self, buffer: &[T], to: usize, tag: u64) -> Result<()> {
        lend(|scope| wait(self.0.node(), || self.0.send(scope.read(buffer), to, tag)).map(drop))
    }

    /// See [`Group::send_vectored`](crate::Group::send_vectored).
    pub fn send_vectored<T: Element>(&self, buffers: &[&[T]], to: usize, tag: u64) -> Result<()> {
        lend(|scope| {
            let buffers = buffers.iter().map(|buffer| scope.read(buffer)).collect();
            wait(self.0.node(), || self.0.send_vectored(buffers, to, tag)).map(drop)
        })
    }

    /// See [`Group::recv`](crate::Group::recv).
    pub fn recv<T: Element>(
        &self,
        buffer: &mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
    ) -> Result<Status> {
        lend(|scope| {
            wait(self.0.node(), || self.0.recv(scope.write(buffer), from.into(), tag.into())).map(|(_, status)| status)
        })
    }

    /// See [`Group::recv_vectored`](crate::Group::recv_vectored).
    pub fn recv_vectored<T: Element>(
        &self,
        buffers: &mut [&mut [T]],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u64>>,
    ) -> Result<Status> {
        lend(|scope| {
            let buffers = buffers.iter_mut().map(|buffer| scope.write(buffer)).collect();
            wait(self.0.node(), || self.0.recv_vectored(buffers, from.into(), tag.into())).map(|(_, status)| status)
        })
    }

    /// See [`Group::send_recv`](crate::Group::send_recv).
    pub fn send_recv<T: Element, U: Element>(
        &self,
        outgoing: &[T],
        to: usize,
        incoming: &mut [U],
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<Status> {
        lend(|scope| {
            let both = || self.0.send_recv(scope.read(outgoing), to, scope.write(incoming), from.into(), tag);
            wait(self.0.node(), both).map(|(_, _, status)| status)
        })
    }

    /// See [`Group::probe`](crate::Group::probe).
    pub fn probe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u64>>) -> Result<Status> {
        wait(self.0.node(), || self.0.probe(from.into(), tag.into()))
    }
}
