//! Actors that several tests use.

use std::time::Duration;

use conga::prelude::*;

#[conga::message]
pub struct Push(pub u64);

#[conga::message]
pub struct PushLater(pub u64);

#[conga::message(reply = Vec<u64>)]
pub struct Read;

#[conga::message]
pub struct Stop;

/// Kept unread until `Release`.
#[conga::message]
pub struct Hold(pub Attachment);

#[conga::message(reply = u64)]
pub struct Release;

#[conga::message(reply = Attachment)]
pub struct Produce(pub u64);

#[derive(Default)]
pub struct Log {
    pub entries: Vec<u64>,
    held: Vec<Incoming<Hold>>,
}

impl Actor for Log {
    type Context = Context<Self>;
}

/// `handler!(Actor, Message => Result, |actor, message, context| body)`.
macro_rules! handler {
    ($actor:ty, $message:ty => $result:ty, |$this:tt, $incoming:tt, $context:tt| $body:expr) => {
        impl Handler<Incoming<$message>> for $actor {
            type Result = $result;

            fn handle(&mut self, $incoming: Incoming<$message>, $context: &mut Context<Self>) -> $result {
                let $this = self;
                $body
            }
        }
    };
}
pub(crate) use handler;

handler!(Log, Push => (), |log, push, _| log.entries.push(push.0.into()));
handler!(Log, Read => Vec<u64>, |log, _, _| log.entries.clone());
handler!(Log, Stop => (), |_, _, context| context.stop());
handler!(Log, Hold => (), |log, hold, _| log.held.push(hold));
handler!(Log, Release => u64, |log, _, _| log.held.drain(..).count() as u64);
handler!(Log, Produce => Attachment, |log, produce, _| {
    log.entries.push(0);
    vec![7; produce.0.to_native() as usize].into()
});
handler!(Log, PushLater => ResponseActFuture<Self, ()>, |log, push, _| {
    let pause = tokio::time::sleep(Duration::from_millis(20)).into_actor(log);
    Box::pin(pause.map(move |(), log, _| log.entries.push(push.0.into())))
});

conga::remote!(Log: Push, PushLater, Read, Stop, Hold, Release, Produce);

/// Spawns a log on every rank, and returns the next rank's.
pub async fn next_log(rank: &Rank) -> conga::Result<Remote<Log>> {
    rank.spawn("log", Log::default())?;
    rank.lookup((rank.id() + 1) % rank.size(), "log").await
}
