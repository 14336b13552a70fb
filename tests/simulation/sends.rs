//! Tagged sends as the step of a commit: some ranks send two buffers with one tag to the next in the group.

use conga::Error;
use conga::prelude::*;
use fastrand::Rng;
use futures::FutureExt;

use crate::buffers::{Place, Series};
use crate::cancellation::LookupWait;
use crate::program::Program;

/// The most numbers that a send carries without waiting for its receive.
const BUFFERED: usize = 16 << 10;

#[derive(Debug)]
pub struct Sends {
    /// The ranks that send, as bits.
    senders: u32,
    /// They differ, which tells the two apart.
    lens: [usize; 2],
    place: Place,
    tag: u64,
    /// For the first send, and for the first receive.
    sender: LookupWait,
    receiver: LookupWait,
}

/// Notes a first send whose sender knows that it may not arrive, as when its step is dropped.
struct Unfinished<'a>(&'a Program, Option<(String, usize)>);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.record.withdrawn.borrow_mut().extend(self.1.take());
    }
}

impl Sends {
    pub fn new(random: &mut Rng, size: usize) -> Self {
        let mut len = |odds| if random.u8(..odds) == 0 { BUFFERED + random.usize(1..500) } else { random.usize(..300) };
        let lens = [len(2) | 1, len(6) & !1];
        Self {
            senders: 1 << random.usize(..size) | random.u32(..) & random.u32(..),
            lens,
            place: random.choice([Place::Heap, Place::Shared]).unwrap(),
            tag: random.u64(..1 << 20),
            sender: LookupWait::new(random, 6),
            receiver: LookupWait::new(random, 3),
        }
    }

    pub fn lent(random: &mut Rng, size: usize) -> Self {
        Self { senders: u32::MAX, lens: [BUFFERED + 1, 2], ..Self::new(random, size) }
    }

    fn series(&self, group: &Group, from: usize, nth: usize) -> Series {
        Series::new(&[self.tag as usize, group.size(), from, nth])
    }

    pub async fn run(&self, program: &Program, group: &Group) -> conga::Result<()> {
        futures::try_join!(self.send(program, group), self.receive(program, group)).map(drop)
    }

    fn sends(&self, group: &Group, rank: usize) -> bool {
        group.ids().nth(rank).is_some_and(|id| self.senders >> id & 1 == 1)
    }

    async fn send(&self, program: &Program, group: &Group) -> conga::Result<()> {
        if !self.sends(group, group.rank()) {
            return Ok(());
        }
        let buffer = |nth: usize| program.buffer(self.place, self.lens[nth], self.series(group, group.rank(), nth));
        let [first, second] =
            [buffer(0)?, buffer(1)?].map(|buffer| group.send(buffer, (group.rank() + 1) % group.size(), self.tag));
        let unfinished = Unfinished(program, Some((program.attempt(group), group.rank())));
        let first = async move {
            let mut unfinished = unfinished;
            if let Some(sent) = self.sender.await_for(first).await {
                sent?.finish(|_| unfinished.1 = None);
            }
            Ok(())
        };
        futures::try_join!(first, async { second.await.map(|sent| sent.finish(|_| ())) }).map(drop)
    }

    async fn receive(&self, program: &Program, group: &Group) -> conga::Result<()> {
        let from = (group.rank() + group.size() - 1) % group.size();
        let (mut patience, mut has_first) = (self.receiver, false);
        while self.sends(group, from) {
            let room = program.buffer(self.place, self.lens[0].max(self.lens[1]), Series::default())?;
            let received = group.recv(room, from, self.tag);
            let (room, status) = match std::mem::replace(&mut patience, LookupWait::Endless).await_for(received).await {
                Some(Err(Error::SendCancelled { .. })) if self.sender.ends() => continue,
                Some(Err(lost @ Error::RankLost { .. })) => {
                    let later = group.recv(vec![0u32; self.lens[1]], from, self.tag).now_or_never();
                    program.require(!matches!(later, Some(Ok(_))), || "got a later send in place of a lost one".into());
                    return Err(lost);
                }
                Some(received) => received?,
                None => continue,
            };
            let nth = usize::from(status.len != self.lens[0]);
            let is_right = room.finish(|room| self.series(group, from, nth).begins_with(&room[..status.len]));
            program
                .require(is_right && status.len == self.lens[nth], || format!("received wrong numbers on {group:?}"));
            if nth == 1 {
                let was_withdrawn = program.record.withdrawn.borrow().contains(&(program.attempt(group), from));
                // The sender hears of that failure, but perhaps not yet.
                let may_have_failed = self.receiver.ends() && program.plan.faults.lacks_memory();
                program.require(has_first || was_withdrawn || may_have_failed, || format!("lost a send on {group:?}"));
                if !has_first && may_have_failed {
                    let sender = group.ids().nth(from).unwrap();
                    program.record.unreceived.borrow_mut().insert((program.id, sender));
                }
                break;
            }
            program.require(!has_first, || format!("received a send twice on {group:?}"));
            has_first = true;
        }
        Ok(())
    }
}
