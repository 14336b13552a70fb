//! Collectives and tagged transfers on borrowed slices.

use std::pin::pin;
use std::time::Duration;

use conga_shm::lend;
use futures::channel::{mpsc, oneshot};
use futures::future::{BoxFuture, Either, WeakShared, select};
use futures::{FutureExt, StreamExt};

use crate::{Agreement, Algorithm, Data, Element, Error, Operator, Priority, Result, Status};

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
            lend(|scope| self.wait(|| self.group.$name($(scope.$access($buffer),)* $($argument),*)).map(drop))
        }
    )*};
}

/// Each is the async call of its name, with the same arguments. `$then` makes its result blocking too.
macro_rules! same {
    ($($name:ident $(<$T:ident>)? ($($argument:ident: $type:ty),*) -> $output:ty $(, $then:ident)?;)*) => {$(
        #[doc = concat!("See [`Group::", stringify!($name), "`](crate::Group::", stringify!($name), ").")]
        pub fn $name $(<$T: Data>)? (&self, $($argument: $type),*) -> Result<$output> {
            self.wait(|| self.group.$name($($argument),*))$(.map(|made| self.$then(made)))?
        }
    )*};
}

/// Each is the async call of its name, from a slice into a new `Vec`.
macro_rules! to_vec {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("See [`Group::", stringify!($name), "`](crate::Group::", stringify!($name), ").")]
        pub fn $name<T: Element>(&self, input: &[T], $($argument: $type),*) -> Result<Vec<T>> {
            lend(|scope| self.wait(|| self.group.$name(scope.read(input), $($argument),*)))
        }
    )*};
}

/// Each is the method of its name that gives a handle with other settings.
macro_rules! settings {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("See [`Group::", stringify!($name), "`](crate::Group::", stringify!($name), ").")]
        #[must_use = "it returns a new handle, and leaves this one as it is"]
        pub fn $name(&self, $($argument: $type),*) -> Self {
            self.related(self.group.$name($($argument),*))
        }
    )*};
}

/// A blocking [`Group`](crate::Group). A call that fails returns once no other rank reads its buffer,
/// whose contents are then unspecified.
///
/// Windows, ducts and collective actors have only async handles. Wait for their calls with
/// [`block_on`](Self::block_on).
#[derive(Clone, Debug)]
pub struct Group {
    group: crate::Group,
    /// For a handle that a step of `commit` was given: fails its waits if the step is interrupted. It is weak, so it
    /// has no effect once the step has returned.
    interruption: Option<WeakShared<BoxFuture<'static, Error>>>,
}

impl From<crate::Group> for Group {
    fn from(group: crate::Group) -> Self {
        Self { group, interruption: None }
    }
}

impl Group {
    #[inline]
    fn wait<T, F: Future<Output = Result<T>>>(&self, call: impl FnOnce() -> F) -> Result<T> {
        let Some(interruption) = self.interruption.as_ref().and_then(WeakShared::upgrade) else {
            return super::wait(self.group.node(), call);
        };
        super::wait(self.group.node(), async || match select(pin!(call()), interruption).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right((error, _)) => Err(error),
        })
    }

    fn related(&self, group: crate::Group) -> Self {
        Self { group, interruption: self.interruption.clone() }
    }

    fn maybe_related(&self, group: Option<crate::Group>) -> Option<Self> {
        group.map(|group| self.related(group))
    }

    /// The async handle.
    pub fn as_async(&self) -> &crate::Group {
        &self.group
    }

    /// This rank's number in the group.
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// How many ranks it has.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// See [`Group::name`](crate::Group::name).
    pub fn name(&self) -> &str {
        self.group.name()
    }

    /// Each member's number in the job, in the group's order.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = usize> {
        self.group.ids()
    }

    /// The number in the group of the rank that has `id` in the job.
    pub fn rank_of(&self, id: usize) -> Option<usize> {
        self.group.rank_of(id)
    }

    /// See [`Group::revoke`](crate::Group::revoke).
    pub fn revoke(&self) {
        self.group.revoke();
    }

    settings! {
        with_priority(priority: Priority);
        with_deadline(deadline: impl Into<Option<Duration>>);
        with_algorithm(algorithm: &Algorithm);
        reproducible();
    }

    same! {
        barrier() -> ();
        stop_requested() -> bool;
        agree(flag: bool) -> Agreement;
        shrink() -> Self, related;
        split(colour: u64, key: i64) -> Self, related;
        split_by_host() -> Self, related;
        subgroup(ranks: &[usize]) -> Option<Self>, maybe_related;
        subgroup_among(ranks: &[usize], name: &str) -> Self, related;
        broadcast_message<T>(value: Option<&T>, root: usize) -> T;
        gather_messages<T>(value: &T, root: usize) -> Vec<T>;
        all_gather_messages<T>(value: &T) -> Vec<T>;
    }

    to_vec! {
        gather(root: usize);
        all_gather();
        scatter(len: usize, root: usize);
        all_to_all();
        reduce_scatter(op: impl Operator<T>);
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

    /// Waits for any call of the async handle: `group.block_on(|group| Grid::new(group, [0; 2], [true; 2]))`.
    pub fn block_on<T, F: Future<Output = Result<T>>>(&self, call: impl FnOnce(&crate::Group) -> F) -> Result<T> {
        self.wait(|| call(&self.group))
    }

    /// [`all_reduce`](Self::all_reduce) of one element.
    pub fn all_reduce_one<T: Element>(&self, value: T, op: impl Operator<T>) -> Result<T> {
        self.wait(|| self.group.all_reduce([value], op)).map(|[total]| total)
    }

    /// See [`Group::all_reduce_many`](crate::Group::all_reduce_many).
    pub fn all_reduce_many<T: Element>(&self, buffers: &mut [&mut [T]], op: impl Operator<T> + Clone) -> Result<()> {
        lend(|scope| {
            let buffers = buffers.iter_mut().map(|buffer| scope.write(buffer)).collect();
            self.wait(|| self.group.all_reduce_many(buffers, op)).map(drop)
        })
    }

    /// See [`Group::custom`](crate::Group::custom).
    pub fn custom<T: Element>(
        &self,
        algorithm: &Algorithm,
        input: &[T],
        output: &mut [T],
        op: impl Operator<T>,
    ) -> Result<()> {
        lend(|scope| self.wait(|| self.group.custom(algorithm, scope.read(input), scope.write(output), op)).map(drop))
    }

    /// See [`Group::commit`](crate::Group::commit). A blocking step cannot be dropped as an async one is. So once a
    /// member is lost or fails, the calls that wait on the step's handle, or on those made from it, fail instead.
    pub fn commit<T>(&mut self, mut step: impl FnMut(&Self) -> Result<T>) -> Result<T> {
        // The step blocks, so it runs between polls of the async call.
        let (node, (ask, mut asked)) = (self.group.node().clone(), mpsc::unbounded());
        let mut commit = pin!(self.group.commit(async |group| {
            let (answer, outcome) = oneshot::channel();
            let _ = ask.unbounded_send((group.clone(), answer));
            outcome.await.expect("every step that is asked for is run")
        }));
        loop {
            let next = super::wait(&node, || select(commit.as_mut(), asked.next()).map(Ok))?;
            let (group, answer) = match next {
                Either::Left((outcome, _)) => return outcome,
                Either::Right((asked, _)) => asked.expect("the sender outlives the loop"),
            };
            // A step that was interrupted before it began is not run.
            if !answer.is_canceled() {
                let watched = group.clone();
                let interruption = async move { watched.interruption().await }.boxed().shared();
                let _ = answer.send(step(&Self { group, interruption: interruption.downgrade() }));
            }
        }
    }

    /// See [`Group::grow`](crate::Group::grow).
    pub fn grow(&mut self) -> Result<usize> {
        super::wait(&self.group.node().clone(), || self.group.grow())
    }

    /// See [`Group::try_send`](crate::Group::try_send).
    pub fn try_send<T: Element>(&self, elements: &[T], to: usize, tag: u64) -> Result<()> {
        self.group.try_send(elements, to, tag)
    }

    /// See [`Group::send`](crate::Group::send).
    pub fn send<T: Element>(&self, buffer: &[T], to: usize, tag: u64) -> Result<()> {
        lend(|scope| self.wait(|| self.group.send(scope.read(buffer), to, tag)).map(drop))
    }

    /// See [`Group::send_vectored`](crate::Group::send_vectored).
    pub fn send_vectored<T: Element>(&self, buffers: &[&[T]], to: usize, tag: u64) -> Result<()> {
        lend(|scope| {
            let buffers = buffers.iter().map(|buffer| scope.read(buffer)).collect();
            self.wait(|| self.group.send_vectored(buffers, to, tag)).map(drop)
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
            self.wait(|| self.group.recv(scope.write(buffer), from.into(), tag.into())).map(|(_, status)| status)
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
            self.wait(|| self.group.recv_vectored(buffers, from.into(), tag.into())).map(|(_, status)| status)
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
            let both = || self.group.send_recv(scope.read(outgoing), to, scope.write(incoming), from.into(), tag);
            self.wait(both).map(|(_, _, status)| status)
        })
    }

    /// See [`Group::probe`](crate::Group::probe).
    pub fn probe(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<u64>>) -> Result<Status> {
        self.wait(|| self.group.probe(from.into(), tag.into()))
    }
}
