//! Floods of tells, asks and tell_alls to slow actors, some of them dropped. Nothing is lost unless that is reported.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use conga::prelude::*;
use conga::{Error, Mesh};
use fastrand::Rng;
use futures::future::{join_all, try_join_all};

use crate::cancellation::LookupWait;
use crate::program::Program;
use crate::record::Record;

const PRIORITIES: [Priority; 3] = [Priority::Critical, Priority::Realtime, Priority::Bulk];

#[conga::message(reply = u64)]
struct Numbered {
    from: u32,
    priority: u8,
    /// A `tell_all` takes another way than tells and asks, so it is not in order with them.
    is_relayed: bool,
    number: u64,
    linger: u64,
    /// Every byte is the number's lowest.
    load: Attachment,
}

impl ArchivedNumbered {
    fn is_intact(&self) -> bool {
        let load: &[u8] = &self.load;
        load.is_empty() || (load[0] == self.number.to_native() as u8 && load[1..] == load[..load.len() - 1])
    }
}

struct Reader {
    id: usize,
    record: Rc<Record>,
    /// By sender and priority.
    latest: BTreeMap<(usize, u8), u64>,
}

impl Actor for Reader {
    type Context = Context<Self>;
}

impl Handler<Incoming<Numbered>> for Reader {
    type Result = u64;

    fn handle(&mut self, message: Incoming<Numbered>, _: &mut Context<Self>) -> u64 {
        let (id, record) = (self.id, self.record.clone());
        let (from, number) = (message.from.to_native() as usize, message.number.to_native());
        let is_in_order = message.is_relayed || self.latest.insert((from, message.priority), number) < Some(number);
        let is_new = record.handled.borrow_mut().insert((id, from, number));
        record.require(is_in_order && is_new, || format!("rank {id} handled #{number} of rank {from} out of order"));
        // Until it is dropped, its credit is held and its memory must not be reused.
        conga::actix::spawn(async move {
            tokio::time::sleep(Duration::from_millis(message.linger.to_native())).await;
            record.require(message.is_intact(), || format!("rank {id} got wrong bytes in #{number} of rank {from}"));
        });
        number
    }
}

conga::remote!(Reader: Numbered);

/// A message that must be handled, unless a call or shutdown says otherwise.
struct Owed {
    to: usize,
    priority: u8,
    number: u64,
    was_dropped: bool,
}

pub struct Messages {
    program: Rc<Program>,
    random: Rng,
    sent: u64,
    owed: Vec<Owed>,
    has_dropped: bool,
}

impl Messages {
    pub fn new(program: Rc<Program>, random: Rng) -> conga::Result<Self> {
        let reader = Reader { id: program.id, record: program.record.clone(), latest: BTreeMap::new() };
        // An actor from `spawn` would run outside the rank's simulated process.
        program.rank.register("reader", &reader.start())?;
        Ok(Self { program, random, sent: 0, owed: Vec::new(), has_dropped: false })
    }

    /// Several at once, so that short ones wait for credit behind long ones.
    fn compose(&mut self, priority: u8, is_relayed: bool) -> Vec<(Numbered, LookupWait)> {
        let (random, from) = (&mut self.random, self.program.id as u32);
        let (most, odds) = (random.choice([100, 100, 9000, 40_000]).unwrap(), random.choice([3, 1000]).unwrap());
        let count = random.u64(1..if is_relayed { 4 } else { 8 });
        self.sent += count;
        let compose = |number| {
            let len = if random.bool() { random.usize(..most) } else { random.usize(..100) };
            let (linger, load) = (random.u64(..8), vec![number as u8; len].into());
            (Numbered { from, priority, is_relayed, number, linger, load }, LookupWait::new(random, odds))
        };
        (self.sent - count..self.sent).map(compose).collect()
    }

    async fn reader(&self, to: usize, priority: u8) -> conga::Result<Remote<Reader>> {
        Ok(self.program.rank.lookup(to, "reader").await?.with_priority(PRIORITIES[priority as usize]))
    }

    pub async fn flood(&mut self, to: usize) -> conga::Result<()> {
        let priority = self.random.u8(..3);
        let reader = self.reader(to, priority).await?;
        let mut outcome = Ok(());
        for _ in 0..self.random.usize(1..3) {
            outcome = outcome.and(self.burst(&reader, priority).await);
        }
        if outcome.is_ok() && self.random.bool() {
            outcome = reader.flush().await;
        } else if outcome.is_ok() {
            return Ok(());
        }
        let flow = self.owed.extract_if(.., |owed| (owed.to, owed.priority) == (to, priority));
        let flow: Vec<_> = flow.collect();
        match outcome {
            Ok(()) => self.check(flow.iter()),
            Err(Error::Withdrawn { .. }) if self.has_dropped => {
                self.check(flow.iter().filter(|owed| self.is_certain(owed)));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    async fn burst(&mut self, reader: &Remote<Reader>, priority: u8) -> conga::Result<()> {
        let (mut tells, mut asks) = (Vec::new(), Vec::new());
        for (message, patience) in self.compose(priority, false) {
            let number = message.number;
            if self.random.u8(..4) == 0 {
                let asked = patience.await_for(reader.ask(&message));
                asks.push(async move { (number, asked.await) });
            } else {
                let told = patience.await_for(reader.tell(&message));
                tells.push(async move { (number, told.await) });
            }
        }
        let (tells, asks) = futures::join!(join_all(tells), join_all(asks));
        self.has_dropped |= tells.iter().any(|(_, told)| told.is_none());
        for (number, told) in tells {
            let was_dropped = told.transpose()?.is_none();
            self.owed.push(Owed { to: reader.rank(), priority, number, was_dropped });
        }
        for (number, reply) in asks {
            let reply = reply.transpose()?;
            self.program.require(reply.is_none_or(|reply| reply == number), || format!("got {reply:?} for #{number}"));
        }
        Ok(())
    }

    pub async fn tell_all(&mut self, ids: &[usize]) -> conga::Result<()> {
        let priority = self.random.u8(..3);
        let mesh: Mesh<_> = try_join_all(ids.iter().map(|id| self.reader(*id, priority))).await?.into_iter().collect();
        let calls = self.compose(priority, true).into_iter().map(|(message, patience)| {
            let told = patience.await_for(mesh.tell_all(&message));
            async move { (message.number, told.await) }
        });
        let outcomes = join_all(calls).await;
        self.has_dropped |= outcomes.iter().any(|(_, told)| told.is_none());
        for (number, told) in outcomes {
            let was_dropped = told.transpose()?.is_none();
            let owed = ids.iter().map(|&to| Owed { to, priority, number, was_dropped });
            if was_dropped {
                self.owed.extend(owed);
            } else {
                self.check(owed.collect::<Vec<_>>().iter());
            }
        }
        Ok(())
    }

    /// Whether nothing in the plan can lose it.
    fn is_certain(&self, owed: &Owed) -> bool {
        let faults = &self.program.plan.faults;
        !owed.was_dropped
            && !faults.lacks_memory()
            && faults.must_finish(owed.to)
            && faults.must_finish(self.program.id)
    }

    fn check<'a>(&self, owed: impl Iterator<Item = &'a Owed>) {
        for Owed { to, number, .. } in owed {
            let is_handled = self.program.record.handled.borrow().contains(&(*to, self.program.id, *number));
            self.program.require(is_handled, || format!("was not told that rank {to} missed message #{number}"));
        }
    }

    /// Given the outcome of the rank's shutdown, of which it takes the errors that dropped calls explain.
    pub fn finish(self, outcome: conga::Result<()>) -> conga::Result<()> {
        self.check(self.owed.iter().filter(|owed| outcome.is_ok() || self.is_certain(owed)));
        match outcome {
            Err(Error::Withdrawn { .. }) if self.has_dropped => Ok(()),
            outcome => outcome,
        }
    }
}
