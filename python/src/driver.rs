//! The actor that runs calls to their end on the rank's thread, whether or not Python waits for them.

use conga::prelude::*;
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::future::BoxFuture;

type Task = BoxFuture<'static, ()>;

#[derive(Clone)]
pub struct Driver(UnboundedSender<Task>);

impl Driver {
    pub fn start(rank: &Rank) -> conga::Result<Self> {
        let (sender, tasks) = unbounded::<Task>();
        rank.spawn_with("torch", |_| {
            conga::actix::spawn(tasks.for_each_concurrent(None, |task| task));
            DriverActor
        })?;
        Ok(Self(sender))
    }

    /// The task is dropped if the rank has shut down.
    pub fn spawn(&self, task: Task) {
        let _ = self.0.unbounded_send(task);
    }
}

struct DriverActor;

impl Actor for DriverActor {
    type Context = Context<Self>;
}

conga::remote!(DriverActor:);
