//! The actor that sees calls through on the rank's thread, whether or not Python waits for them.

use std::future::poll_fn;
use std::task::Poll;
use std::time::{Duration, Instant};

use conga::prelude::*;
use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;

/// For this long after a call starts or ends, the rank's thread offers its core at every turn. It polls, and where
/// cores are few it would keep the Python thread that has the next call waiting.
const POLITE_TIME: Duration = Duration::from_micros(100);

type Task = BoxFuture<'static, ()>;

#[derive(Clone)]
pub struct Driver(UnboundedSender<Option<Task>>);

impl Driver {
    pub fn start(rank: &Rank) -> conga::Result<Self> {
        let (sender, tasks) = unbounded();
        rank.spawn_with("torch", |_| {
            conga::actix::spawn(drive(tasks));
            DriverActor
        })?;
        Ok(Self(sender))
    }

    /// `None` only says that Python is making calls. The task is dropped if the rank has shut down.
    pub fn spawn(&self, task: Option<Task>) {
        let _ = self.0.unbounded_send(task);
    }
}

struct DriverActor;

impl Actor for DriverActor {
    type Context = Context<Self>;
}

conga::remote!(DriverActor:);

async fn drive(mut arriving: UnboundedReceiver<Option<Task>>) {
    let (mut running, mut active) = (FuturesUnordered::new(), Instant::now());
    poll_fn(|context| {
        let mut stirred = false;
        while let Poll::Ready(Some(task)) = arriving.poll_next_unpin(context) {
            running.extend(task);
            stirred = true;
        }
        while let Poll::Ready(Some(())) = running.poll_next_unpin(context) {
            stirred = true;
        }
        let now = Instant::now();
        if stirred {
            active = now;
        }
        if now - active < POLITE_TIME {
            std::thread::yield_now();
            context.waker().wake_by_ref();
        }
        Poll::<()>::Pending
    })
    .await;
}
