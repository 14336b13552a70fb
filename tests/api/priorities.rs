//! Priorities, and order across lanes.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::Duration;

use conga::prelude::*;

use crate::actors::*;
use crate::on_each_lane;

#[conga::message]
struct Numbered(u64, Attachment);

/// Notes each message's number, once its payload is found to be whole.
#[derive(Default)]
struct Recorder(Vec<u64>);

impl Actor for Recorder {
    type Context = Context<Self>;
}

handler!(Recorder, Numbered => (), |recorder, message, _| {
    let same = [message.0.to_native() as u8; 4096];
    assert!(message.1.chunks(same.len()).all(|chunk| same.starts_with(chunk)));
    recorder.0.push(message.0.into());
});
handler!(Recorder, Read => Vec<u64>, |recorder, _, _| recorder.0.clone());
// Takes no message until the gate's sender has been asked something, by which time all earlier ones are queued.
handler!(Recorder, Gate => (), |recorder, gate, context| {
    let log: Remote<Log> = gate.decode_field(&gate.0).unwrap();
    context.wait(async move { while log.ask(&Read).await.unwrap().is_empty() {} }.into_actor(recorder));
});
conga::remote!(Recorder: Numbered, Read, Gate);

#[conga::message]
struct Gate(Remote<Log>);

fn numbered(number: u64, bytes: usize) -> Numbered {
    Numbered(number, vec![number as u8; bytes].into())
}

async fn next_recorder(rank: &Rank) -> conga::Result<Remote<Recorder>> {
    rank.spawn("recorder", Recorder::default())?;
    rank.lookup((rank.id() + 1) % rank.size(), "recorder").await
}

#[test]
fn each_priority_keeps_its_order_whatever_the_sizes() {
    on_each_lane(3, async |rank| {
        let recorder = next_recorder(&rank).await?;
        let classes = [Priority::Critical, Priority::Realtime, Priority::Bulk].map(|each| recorder.with_priority(each));
        let mut random = fastrand::Rng::with_seed(rank.id() as u64);
        for number in 0..600 {
            let most = [8, 3000, 40_000, 600_000][random.usize(..4)];
            classes[number % 3].tell(&numbered(number as u64, random.usize(..most))).await?;
        }
        futures::future::try_join_all(classes.iter().map(Remote::flush)).await?;
        let handled = recorder.ask(&Read).await?;
        for class in 0..3 {
            assert!(handled.iter().copied().filter(|number| number % 3 == class).eq((class..600).step_by(3)));
        }
        Ok(())
    });
}

#[test]
fn an_urgent_message_overtakes_a_bulk_one_that_is_on_its_way() {
    on_each_lane(2, async |rank| {
        let recorder = next_recorder(&rank).await?;
        let bulk = recorder.with_priority(Priority::Bulk);
        // The helper thread goes on sending while this one is descheduled, so the large message may win a round. Without
        // overtaking it would win every one.
        for _ in 0..20 {
            let sent = bulk.tell(&numbered(1, 64 << 20));
            // By the second answer, the large message has its credit and has set out.
            for number in [2, 3, 4] {
                recorder.with_priority(Priority::Critical).ask(&numbered(number, 8)).await?;
            }
            futures::try_join!(sent, bulk.flush())?;
            if recorder.ask(&Read).await?.ends_with(&[2, 3, 4, 1]) {
                return Ok(());
            }
        }
        panic!("the urgent messages never overtook the large one");
    });
}

#[test]
fn a_mailbox_serves_the_higher_class_first_and_starves_none() {
    conga::local(1, async |rank| {
        let (recorder, log) = (next_recorder(&rank).await?, next_log(&rank).await?);
        recorder.ask(&Gate(log.clone())).await?;
        for (priority, numbers) in
            [(Priority::Bulk, 200..202), (Priority::Realtime, 100..102), (Priority::Critical, 0..60)]
        {
            numbers
                .into_iter()
                .try_for_each(|number| recorder.with_priority(priority).try_tell(&numbered(number, 0)))?;
        }
        log.tell(&Push(1)).await?;
        recorder.with_priority(Priority::Critical).flush().await?;
        let handled = recorder.ask(&Read).await?;
        let place = |number| handled.iter().position(|found| *found == number).unwrap();
        assert!(handled[..16].iter().copied().eq(0..16), "{handled:?}");
        assert!(place(101) < place(59) && place(201) < place(59), "{handled:?}");
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_priority_whose_credit_is_gone_does_not_hold_up_another() {
    on_each_lane(2, async |rank| {
        let log = next_log(&rank).await?;
        let held = crate::flow::fill(&log.with_priority(Priority::Bulk), 1 << 20).await?;
        assert_eq!(log.ask(&Release).await?, held);
        Ok(())
    });
}

#[test]
fn collectives_are_exact_at_any_mix_of_priorities() {
    on_each_lane(3, async |rank| {
        let calls = (0..30).map(|turn| {
            let priority = [Priority::Bulk, Priority::Critical, Priority::Realtime][(turn + rank.id()) % 3];
            let mine: Vec<_> = (0..[5, 70_001][turn % 2]).map(|index| (index + turn + rank.id()) as u64).collect();
            rank.world().with_priority(priority).all_reduce(mine, Sum)
        });
        for (turn, sums) in futures::future::try_join_all(calls).await?.into_iter().enumerate() {
            assert!(sums.iter().enumerate().all(|(index, sum)| *sum == 3 * (index + turn + 1) as u64));
        }
        Ok(())
    });
}

#[test]
fn slow_handlers_soon_give_the_thread_away_however_many_quick_ones_came_first() {
    #[conga::message]
    struct Nap(bool);
    /// Counts its naps, and how many it had had when another task first got a turn.
    #[derive(Default)]
    struct Napper(Rc<Cell<u64>>, Rc<OnceCell<u64>>);
    impl Actor for Napper {
        type Context = Context<Self>;
    }
    handler!(Napper, Nap => (), |napper, nap, _| {
        if nap.0 {
            let (naps, at_turn) = (napper.0.clone(), napper.1.clone());
            naps.set(naps.get() + 1);
            tokio::task::spawn_local(async move { at_turn.set(naps.get()) });
            std::thread::sleep(Duration::from_micros(300));
        }
    });
    handler!(Napper, Read => Vec<u64>, |napper, _, _| napper.1.get().into_iter().copied().collect());
    conga::remote!(Napper: Nap, Read);

    conga::local(1, async |rank| {
        for quick in [0, 2, 4, 8, 20] {
            let name = format!("after {quick}");
            rank.spawn_with(&name, |_| Napper::default())?;
            let napper = rank.lookup::<Napper>(0, &name).await?;
            (0..60).try_for_each(|number| napper.try_tell(&Nap(number >= quick)))?;
            let naps = napper.ask(&Read).await?;
            assert!(matches!(naps[..], [..=12]), "{naps:?} {name}");
        }
        Ok(())
    })
    .unwrap();
}
