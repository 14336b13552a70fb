//! What ranks do between collectives: floods of messages to slow actors, and atomics and locks in windows.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use conga::prelude::*;
use conga::window::Locked;
use fastrand::Rng;

use crate::job::Record;

const PRIORITIES: [Priority; 3] = [Priority::Critical, Priority::Realtime, Priority::Bulk];

#[conga::message]
struct Numbered {
    from: u32,
    priority: u8,
    number: u64,
    linger: u64,
    load: Attachment,
}

/// How many messages each rank has handled, by sender and priority.
pub type Handled = Arc<Mutex<BTreeMap<(usize, usize, u8), u64>>>;

struct Reader(usize, Handled);

impl Actor for Reader {
    type Context = Context<Self>;
}

impl Handler<Incoming<Numbered>> for Reader {
    type Result = ();

    fn handle(&mut self, message: Incoming<Numbered>, _: &mut Context<Self>) {
        let mut handled = self.1.lock().unwrap();
        let count = handled.entry((self.0, message.from.to_native() as usize, message.priority)).or_default();
        // A message out of order is not counted, and nor is any after it.
        *count += u64::from(*count == message.number.to_native());
        // Its credit goes back only when it is dropped.
        let linger = Duration::from_millis(message.linger.to_native());
        conga::actix::spawn(async move { (tokio::time::sleep(linger).await, message) });
    }
}

conga::remote!(Reader: Numbered);

pub struct SideTraffic {
    rank: Rank,
    record: Rc<Record>,
    random: Rng,
    told: BTreeMap<(usize, u8), u64>,
    atomic: Window<u64>,
    locked: Window<u64, Locked>,
}

impl SideTraffic {
    pub fn new(rank: &Rank, record: Rc<Record>, seed: u64) -> conga::Result<Self> {
        rank.spawn("reader", Reader(rank.id(), record.handled.clone()))?;
        let (atomic, locked) =
            (rank.world().window("atomic", 1).open()?, rank.world().window("locked", 1).locked().open()?);
        let random = Rng::with_seed(seed << 16 | rank.id() as u64);
        Ok(Self { rank: rank.clone(), record, random, told: BTreeMap::new(), atomic, locked })
    }

    pub async fn act(&mut self) -> conga::Result<()> {
        // The first two ranks are fought over.
        let most = if self.random.bool() { self.rank.size().min(2) } else { self.rank.size() };
        let target = self.random.usize(..most);
        match self.random.usize(..4) {
            0 => self.flood(target).await,
            1 => self.count(target).await,
            2 => self.count_under_lock(target).await,
            _ => Ok(()),
        }
    }

    async fn flood(&mut self, target: usize) -> conga::Result<()> {
        let (from, priority) = (self.rank.id(), self.random.u8(..3));
        let reader = self.rank.lookup::<Reader>(target, "reader").await?.with_priority(PRIORITIES[priority as usize]);
        let (told, most) =
            (self.told.entry((target, priority)).or_default(), [100, 100, 9000, 60_000][self.random.usize(..4)]);
        for _ in 0..self.random.usize(1..10) {
            let (linger, load) = (self.random.u64(..8), vec![priority; self.random.usize(..most)].into());
            reader.tell(&Numbered { from: from as u32, priority, number: *told, linger, load }).await?;
            *told += 1;
        }
        self.record.told.borrow_mut().insert((target, from, priority), *told);
        if self.random.bool() {
            reader.flush().await?;
            let handled = self.record.handled.lock().unwrap().get(&(target, from, priority)).copied();
            self.record
                .require(handled == Some(*told), || format!("rank {target} handled {handled:?} of {told} in order"));
        }
        Ok(())
    }

    async fn count(&mut self, target: usize) -> conga::Result<()> {
        let counter = self.atomic.part(target).await?;
        let adds = (0..self.random.usize(1..5)).map(|_| self.atomic.fetch_op(counter, 1, Sum).into_future());
        let seen = futures::future::try_join_all(adds).await?;
        self.record.require(seen.is_sorted(), || format!("atomics were reordered: {seen:?}"));
        seen.into_iter().for_each(|value| self.record.saw("atomic", target, value));
        Ok(())
    }

    async fn count_under_lock(&mut self, target: usize) -> conga::Result<()> {
        let (counter, guard) = (self.locked.part(target).await?, self.locked.lock(target).await?);
        let value = guard.get(counter).await?[0];
        guard.put(counter, &[value + 1]).await?;
        self.record.saw("locked", target, value);
        Ok(())
    }
}
