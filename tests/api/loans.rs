//! Lenders that reuse their memory while a reader's thread is held up.

use std::sync::{Arc, Barrier};
use std::time::Duration;

use conga::{Buffer, Config, Error, Group, Memory, Rank, Result};

use crate::assert_says;
use crate::skipping::has_linux_calls;

const LEN: usize = 150_001;

fn lending() -> Config {
    Config::new().measure(false).costs("single-copy=first, in-place=first")
}

/// Overwrites itself when Conga lets go of it, as the memory's next owner would.
struct Reused(Box<dyn AsMut<[u32]> + Send>);

impl Reused {
    fn new(rank: &Rank, is_shared: bool) -> Result<Self> {
        let mut buffer = Self(if is_shared { Box::new(rank.alloc(LEN)?) } else { Box::new(vec![0; LEN]) });
        (*buffer.0).as_mut().iter_mut().zip(0..).for_each(|(element, value)| *element = value);
        Ok(buffer)
    }
}

impl Buffer for Reused {
    type Element = u32;

    fn memory(&mut self) -> Memory<'_, u32> {
        (*self.0).as_mut().into()
    }
}

impl Drop for Reused {
    fn drop(&mut self) {
        (*self.0).as_mut().fill(u32::MAX);
    }
}

/// Rank 0 lends with `give`, and drops that call once rank 1 has the offer and cannot hear of anything else.
fn after_a_cancelled_loan<G: Future + 'static, T: Future<Output = Result<Vec<u32>>> + 'static>(
    give: fn(&Group, Reused) -> G,
    take: fn(&Group) -> T,
    cause: &str,
) {
    for is_shared in [false, true].into_iter().filter(|is_shared| *is_shared || has_linux_calls("lending a heap")) {
        let meeting = Arc::new(Barrier::new(2));
        let outcomes = lending().local(2, async move |rank| {
            let (world, aside) = (rank.world(), rank.world().split(0, 0).await?);
            let lent = if rank.id() == 0 { Some(give(world, Reused::new(&rank, is_shared)?)) } else { None };
            // It follows the offer through the same ring, whichever priority that had.
            for priority in [conga::Priority::Realtime, conga::Priority::Bulk] {
                aside.with_priority(priority).barrier().await?;
            }
            meeting.wait();
            drop(lent);
            meeting.wait();
            Ok(if rank.id() == 1 {
                take(world).await.map(|taken| taken.into_iter().eq(0..LEN as u32))
            } else {
                Ok(true)
            })
        });
        assert_says(outcomes.unwrap().remove(1).expect_err("the loan was revoked"), &[cause]);
    }
}

#[test]
fn a_receive_never_accepts_memory_that_its_sender_has_taken_back() {
    after_a_cancelled_loan(
        |world, buffer| world.send(buffer, 1, 7),
        |world| {
            let received = world.recv(vec![0; LEN], 0, 7);
            async { Ok(received.await?.0) }
        },
        "rank 0",
    );
}

#[test]
fn a_collective_never_accepts_memory_that_a_member_has_taken_back() {
    after_a_cancelled_loan(
        |world, buffer| world.broadcast(buffer, 0),
        |world| world.broadcast(vec![0; LEN], 0),
        "rank 0 cancelled call #2",
    );
}

#[test]
fn a_blocking_call_gives_its_slice_back_by_its_deadline_although_the_reader_is_held_up() {
    let ranks = futures::executor::block_on(lending().start_local(2)).unwrap();
    let worlds = [0, 1].map(|id| conga::blocking::Group::from(ranks[id].world().clone()));
    std::thread::scope(|scope| worlds.iter().for_each(|world| drop(scope.spawn(|| world.barrier().unwrap()))));
    let (release, released) = std::sync::mpsc::channel::<()>();
    conga::__private::node(&ranks[1]).messenger.arbiter.spawn_fn(move || _ = released.recv());

    let (hurried, mut elements) =
        (conga::blocking::Group::from(ranks[0].world().with_deadline(Duration::from_millis(50))), vec![1u32; LEN]);
    assert!(matches!(hurried.send(&elements, 1, 7), Err(Error::Deadline { .. })));
    if has_linux_calls("lending a heap") {
        assert_says(hurried.broadcast(&mut elements, 0).unwrap_err(), &["deadline"]);
    }
    drop(release);
    futures::executor::block_on(futures::future::try_join_all(ranks.iter().map(Rank::shutdown))).unwrap();
}
