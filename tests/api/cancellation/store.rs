//! The actor that these tests send to.

use conga::prelude::*;
use conga::{Interruption, Result, Spawn};
use futures::channel::mpsc::UnboundedSender;

use super::sweep::{Boxed, DROPPER, Job, Trial, boxed};
use crate::actors::handler;

/// Gives its data back.
#[conga::message(reply = Attachment)]
pub struct Put(pub Attachment);

/// Gives its data back three times.
#[conga::message(reply = Streamed<Attachment>)]
pub struct Repeat(pub Attachment);

/// Waits for its cancellation, after it has begun to and given up.
#[conga::message]
pub struct Linger;

#[conga::message(reply = Vec<Attachment>)]
pub struct Read;

/// Stays unread until the actor stops.
#[conga::message]
pub struct Hold(pub Attachment);

#[conga::message]
pub struct Stop;

#[derive(Default)]
pub struct Store {
    puts: Vec<Attachment>,
    held: Vec<Incoming<Hold>>,
    interruptions: Option<UnboundedSender<Interruption>>,
}

impl Store {
    pub fn reporting_to(interruptions: UnboundedSender<Interruption>) -> Self {
        Self { interruptions: Some(interruptions), ..Self::default() }
    }
}

impl Actor for Store {
    type Context = Context<Self>;
}

impl Spawn for Store {
    type Arguments = Attachment;

    fn build(first: Attachment, _: &Rank, _: &mut Context<Self>) -> Self {
        Self { puts: vec![first.to_vec().into()], ..Self::default() }
    }
}

handler!(Store, Put => Attachment, |store, put, _| {
    let copy = Attachment::from(put.0.to_vec());
    store.puts.push(copy.clone());
    copy
});
handler!(Store, Read => Vec<Attachment>, |store, _, _| store.puts.clone());
handler!(Store, Repeat => Streamed<Attachment>, |_, repeat, _| {
    Streamed::new(futures::stream::iter(vec![Attachment::from(repeat.0.to_vec()); 3]))
});
handler!(Store, Linger => ResponseFuture<()>, |_, linger, _| {
    let cancellation = linger.cancellation();
    futures::FutureExt::now_or_never(cancellation.cancelled());
    Box::pin(async move { cancellation.cancelled().await })
});
handler!(Store, Hold => (), |store, hold, _| store.held.push(hold));
handler!(Store, Stop => (), |_, _, context| context.stop());

impl Handler<Interruption> for Store {
    type Result = ();

    fn handle(&mut self, interruption: Interruption, _: &mut Context<Self>) {
        if let Some(interruptions) = &self.interruptions {
            let _ = interruptions.unbounded_send(interruption);
        }
    }
}

conga::remote!(Store: Put, Repeat, Linger, Read, Hold, Stop);

impl Trial {
    pub fn bytes(&self, seed: usize) -> Attachment {
        bytemuck::cast_slice::<_, u8>(&self.data(seed)).to_vec().into()
    }

    pub async fn store(&self, rank: usize) -> Result<Remote<Store>> {
        self.job.store(rank, &self.name()).await
    }
}

impl Job {
    /// Starts a store on `rank`, and gives the dropper's handle.
    pub async fn store(&self, rank: usize, name: &str) -> Result<Remote<Store>> {
        self.ranks[rank].spawn(name, Store::default())?;
        self.ranks[DROPPER].lookup(rank, name).await
    }
}

/// Has later messages wait for credit until the result is first polled.
pub async fn block(store: &Remote<Store>) -> Result<Boxed<'static, ()>> {
    static HUGE: [u8; 4200 << 10] = [0; 4200 << 10];
    store.tell(&Hold(vec![0; 1000].into())).await?;
    // A message this large travels alone, and so waits for the first to be read.
    let blocker = store.ask(&Hold(Attachment::from(&HUGE[..])));
    Ok(boxed(async move {
        drop(blocker);
        Ok(())
    }))
}

/// Stops it, and loses a tell to it, which no call has reported yet.
pub async fn lose_a_tell(job: &Job, store: &Remote<Store>) -> Result<()> {
    // At another priority, so that the tell's flow has not heard of it.
    store.with_priority(Priority::Critical).ask(&Stop).await?;
    store.monitor().await;
    store.tell(&Read).await?;
    // This reply comes after the tell's refusal.
    job.ranks[DROPPER].lookup::<Store>(store.rank(), "idle").await?.ask(&Read).await.map(drop)
}
