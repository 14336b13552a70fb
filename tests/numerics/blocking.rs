//! The blocking group, and `commit` away from the rank's thread.

use conga::ReduceOp::Sum;
use conga::{Result, blocking};

use crate::config;

#[test]
fn the_blocking_group_has_every_call_that_needs_no_async_handle() {
    let listing = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/api.txt")).unwrap();
    let methods = |owner: &str| {
        let block = listing.split("\n\n").find(|block| block.lines().next() == Some(owner)).unwrap();
        Vec::from_iter(block.split(" fn ").skip(1).map(|rest| rest.split(['(', '<']).next().unwrap()))
    };
    let (mut missing, blocking) = (methods("conga::Group"), methods("conga::blocking::Group"));
    missing.retain(|method| !blocking.contains(method));
    assert_eq!(missing, ["ducts", "lookup_all", "spawn", "spawn_on_all", "window"]);
}

fn on_threads(body: impl Fn(blocking::Rank) -> Result<()> + Sync) {
    let ranks = futures::executor::block_on(config().start_local(3)).unwrap();
    std::thread::scope(|scope| ranks.into_iter().for_each(|rank| drop(scope.spawn(|| body(rank.into()).unwrap()))));
}

#[test]
fn groups_and_typed_collectives_block() {
    on_threads(|rank| {
        let (world, me) = (rank.world().reproducible(), rank.id());
        let half = world.split(me as u64 % 2, 0)?;
        assert_eq!(half.all_reduce_one(me, Sum)?, [2, 1][me % 2]);
        assert_eq!(world.all_to_all(&[0, 10, 20].map(|tens| tens + me))?, [0, 1, 2].map(|from| 10 * me + from));
        assert_eq!(world.all_gather_messages(&me.to_string())?, ["0", "1", "2"]);
        let (mut first, mut second) = ([1, me], [5]);
        world.all_reduce_many(&mut [&mut first, &mut second], Sum)?;
        assert_eq!((first, second, world.agree(me != 1)?.all), ([3, 3], [15], false));
        rank.shutdown()
    });
}

#[test]
fn a_blocking_step_that_waits_for_a_survivor_is_run_again_after_a_death() {
    on_threads(|rank| {
        let mut group = rank.world();
        if rank.id() == 2 {
            group.recv(&mut [0u8], 0, 0)?;
            return futures::executor::block_on(conga::testing::kill(rank.as_async(), 2));
        }
        let total = group.commit(|group| {
            if group.size() == 3 && group.rank() == 0 {
                group.send(&[0u8], 2, 0)?;
                group.recv(&mut [0u8], 1, 0)?;
            }
            group.all_reduce_one(1u8, Sum)
        })?;
        assert_eq!((total, group.size()), (2, 2));
        rank.shutdown()
    });
}

#[tokio::test]
async fn the_manuals_commit_runs_in_a_tokio_task() {
    let tasks = config().start_local(3).await.unwrap().into_iter().map(|rank| {
        tokio::spawn(async move {
            let (mut group, gradients) = (rank.world().clone(), vec![1.0f32; 1000]);
            let sums = group.commit(async move |group| group.all_reduce(gradients.clone(), Sum).await).await?;
            rank.shutdown().await.map(|()| sums[999])
        })
    });
    assert_eq!(futures::future::try_join_all(tasks).await.unwrap(), [Ok(3.0), Ok(3.0), Ok(3.0)]);
}
