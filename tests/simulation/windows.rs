//! Counters in windows, by atomics and under locks, with some operations dropped. None gives a value twice.

use std::rc::Rc;

use conga::prelude::*;
use conga::window::Locked;
use fastrand::Rng;
use futures::future::join_all;

use crate::cancellation::LookupWait;
use crate::program::Program;

#[derive(Clone)]
pub struct Counters {
    program: Rc<Program>,
    atomic: Window<u64>,
    locked: Window<u64, Locked>,
}

impl Counters {
    pub fn new(program: Rc<Program>) -> conga::Result<Self> {
        let world = program.rank.world();
        // Other ranks wait for a window until this one has tried to open it.
        let (atomic, locked) = (world.window("atomic", 1).open(), world.window("locked", 1).locked().open());
        Ok(Self { program, atomic: atomic?, locked: locked? })
    }

    fn saw(&self, window: &'static str, owner: usize, value: u64) {
        let is_new = self.program.record.counted.borrow_mut().insert((window, owner, value));
        self.program.require(is_new, || format!("was the second to get {value} from the {window} counter of {owner}"));
    }

    pub async fn count(&self, owner: usize, random: &mut Rng) -> conga::Result<()> {
        let Some(counter) = LookupWait::new(random, 10).await_for(self.atomic.part(owner)).await else { return Ok(()) };
        let counter = counter?;
        let count = random.usize(1..6);
        let add = |_| LookupWait::new(random, 5).await_for(self.atomic.fetch_op(counter, 1, Sum));
        let outcomes = join_all((0..count).map(add)).await;
        // A dropped operation is applied all the same, so it must leave a gap.
        let mut least = 0;
        for outcome in outcomes {
            if let Some(value) = outcome.transpose()? {
                self.program.require(value >= least, || format!("got {value} from an atomic, and not {least} or more"));
                self.saw("atomic", owner, value);
                least = value;
            }
            least += 1;
        }
        Ok(())
    }

    pub async fn count_under_lock(&self, owner: usize, random: &mut Rng) -> conga::Result<()> {
        let count = async {
            let (counter, guard) = (self.locked.part(owner).await?, self.locked.lock(owner).await?);
            let value = guard.get(counter).await?[0];
            guard.put(counter, &[value + 1]).await?;
            self.saw("locked", owner, value);
            Ok(())
        };
        let patience = LookupWait::new(random, 3);
        patience.await_for(count).await.unwrap_or(Ok(()))
    }
}
