//! Windows whose ranks die or stop.

use std::time::Duration;

use conga::prelude::*;
use rustix::process::Signal;

use crate::support::*;

/// Starts three ranks by hand, and returns once each says that it is ready: an earlier death could fail a barrier.
fn start(lane: &str, rank: &impl Fn() -> std::process::Command) -> (ByHand, [Running; 3]) {
    let job = ByHand::new();
    let start = |id| Running::start(job.rank(rank(), id, 3).env("CONGA_LANES", lane).env("CONGA_TIMEOUT", "2"));
    let mut ranks = [0, 1, 2].map(start);
    ranks.iter_mut().for_each(|rank| drop(rank.line("ready")));
    (job, ranks)
}

/// Rank 1 holds rank 0's lock, for which rank 2 waits. Rank 0 computes until rank 2 has an outcome.
async fn behind_a_holder(rank: Rank) -> conga::Result<()> {
    let window = rank.world().window::<u64>("ledger", 1).locked().open()?;
    let over = rank.world().window::<u8>("over", 1).open()?;
    let cell = window.part(0).await?;
    let held = if rank.id() == 1 { Some(window.lock(0).await?) } else { None };
    rank.world().barrier().await?;
    if let Some(held) = &held {
        held.put(cell, &[7]).await?;
    }
    println!("ready");
    if held.is_some() {
        tokio::time::sleep(Duration::from_secs(600)).await;
    } else if rank.id() == 2 {
        match window.lock(0).await {
            Ok(guard) => println!("saw {:?} after {:?}", guard.get(cell).await?, guard.abandoned_by()),
            Err(error) => println!("saw {error}"),
        }
        println!("then {:?}", window.lock_shared(0).await.map(|guard| guard.abandoned_by()));
        over.put(over.part(0).await?, &[1]).await?;
    }
    while rank.id() == 0 && over.get(over.local()).wait()? == [0] {
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}

#[test]
fn a_dead_holders_lock_goes_to_the_next_who_is_told() {
    let rank = as_rank(behind_a_holder);
    for lane in LANES {
        let (_job, [owner, holder, waiter]) = start(lane, &rank);
        holder.signal(Signal::KILL);
        let said = waiter.finish().succeeded();
        assert!(said.contains("saw [7] after Some(1)\nthen Ok(None)"), "over {lane}: {said}");
        owner.finish().succeeded();
    }
}

#[test]
fn a_stopped_holder_keeps_its_lock_unless_it_can_be_cut_off() {
    let rank = as_rank(behind_a_holder);
    for (lane, expected) in [("shm", "silent"), ("quic", "saw [7] after Some(1)")] {
        let (_job, [owner, holder, waiter]) = start(lane, &rank);
        holder.signal(Signal::STOP);
        let said = waiter.finish().succeeded();
        assert!(said.contains(expected) && (lane != "shm" || said.contains("saw rank 1 ")), "over {lane}: {said}");
        owner.finish().succeeded();
    }
}

#[test]
fn a_dead_target_fails_its_operations_locks_and_ducts() {
    let rank = as_rank(async |rank: Rank| {
        let window = rank.world().window::<u64>("data", 1000).open()?;
        let locked = rank.world().window::<u64>("locked", 1).locked().open()?;
        let mut ducts = rank
            .world()
            .ducts::<u8>("ducts", conga::window::DuctKind::Latest, &conga::window::Topology::ring())
            .await?;
        let (place, _held) = (window.part(1).await?, locked.lock(rank.id()).await?);
        window.fence().await?;
        println!("ready");
        if rank.id() == 1 {
            std::future::pending::<()>().await;
        }
        let putting = async {
            loop {
                if let Err(error) = window.put(place, &[1; 1000]).issue().await.and(window.flush().await) {
                    return error;
                }
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        let (put, lock) = tokio::join!(putting, locked.lock(1));
        let duct = ducts.inlets.iter_mut().find_map(|inlet| inlet.put(&1).err());
        [Some(put), lock.err(), duct].iter().flatten().for_each(|error| println!("saw {error}"));
        Ok(())
    });
    for lane in LANES {
        let (_job, [first, target, last]) = start(lane, &rank);
        target.signal(Signal::KILL);
        for said in [first, last].map(|rank| rank.finish().succeeded()) {
            assert_eq!(said.matches("saw rank 1 ").count(), 3, "over {lane}: {said}");
        }
    }
}

#[test]
fn gups_has_no_errors() {
    for (lane, ranks) in [("shm", 1), ("shm", 3), ("quic", 3), ("tls", 5)] {
        let out = run(launched(ranks, lane, command(example("gups"))).args(["--bits", "14"])).succeeded();
        assert!(out.contains(" GUPS\nerrors = 0\n"), "{out}");
    }
}

#[test]
fn heat_matches_the_serial_run_and_draws_the_same_picture() {
    let folder = tempfile::tempdir().unwrap();
    let pictures = [("shm", 1), ("shm", 5), ("quic", 3)].map(|(lane, ranks)| {
        let (path, mut job) =
            (folder.path().join(format!("{ranks}.png")), launched(ranks, lane, command(example("heat"))));
        let out = run(job.args(["--size", "61", "--steps", "99", "--output"]).arg(&path)).succeeded();
        assert!(out.contains("bit for bit"), "{out}");
        std::fs::read(path).unwrap()
    });
    assert!(pictures[0].starts_with(b"\x89PNG") && pictures.iter().all(|picture| *picture == pictures[0]));
}

/// Lets this process open no more files, until the result is called.
fn exhaust_descriptors() -> impl FnOnce() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let before = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..before }).unwrap();
    let files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    move || {
        drop(files);
        setrlimit(Resource::Nofile, before).unwrap();
    }
}

#[test]
fn a_rank_with_no_descriptor_left_reaches_windows_over_its_links_and_hangs_nobody_without_one() {
    let rank = as_rank(async |rank: Rank| {
        let (mut group, me) = (rank.world().clone(), rank.id());
        let window = group.window::<u64>("w", 1).open()?;
        let origin: usize = std::env::var("ORIGIN").unwrap().parse().unwrap();
        if me > 0 && std::env::var("LINKED").unwrap() == "true" {
            group.send_recv([0u8], 3 - me, [0u8], 3 - me, 0).await?;
        }
        // Agreements open no link, but every rank's membership actor is in touch with the others after one.
        group.agree(true).await?;
        let restore = (me == 2).then(exhaust_descriptors);
        group.agree(true).await?;
        let step = async |_: &Group| {
            if me == origin {
                window.accumulate(window.part(3 - origin).await?, &[1], Sum).await?;
            }
            conga::Result::Ok(())
        };
        let outcome = group.commit(async |group| step(group).await.inspect_err(|error| println!("saw {error}"))).await;
        restore.into_iter().for_each(|restore| restore());
        println!("ended with {:?} and {:?}", outcome.map(|()| group.size()).ok(), window.get(window.local()).await?);
        Ok(())
    });
    // Rank 2 cannot dial, or cannot accept. QUIC does both with no descriptor.
    for (lane, origin, is_linked) in
        [("shm", 1, true), ("tcp", 2, true), ("shm", 2, false), ("tcp", 2, false), ("tcp", 1, false)]
    {
        let (job, origin_text, linked) = (ByHand::new(), origin.to_string(), is_linked.to_string());
        let variables = [("CONGA_LANES", lane), ("ORIGIN", &origin_text), ("LINKED", &linked)];
        let ranks: Vec<_> = (0..3).map(|id| Running::start(job.rank(rank(), id, 3).envs(variables))).collect();
        let said: Vec<_> = ranks.into_iter().map(|rank| rank.finish().out).collect();
        assert!(said.iter().all(|out| out.contains("ended with")), "over {lane}: {said:?}");
        if is_linked {
            assert!(said[3 - origin].contains("ended with Some(3) and [1]"), "over {lane}: {said:?}");
        } else {
            assert!(said[origin].contains("ulimit -n") && !said.concat().contains("Some(3)"), "over {lane}: {said:?}");
        }
    }
}

#[test]
fn a_deadline_bounds_operations_on_a_stopped_target() {
    let rank = as_rank(async |rank: Rank| {
        let hasty = rank.world().with_deadline(Duration::from_millis(100));
        let window = hasty.window::<u8>("w", 1 << 20).open()?;
        let place = loop {
            if let Ok(place) = window.part(1).await {
                break place;
            }
        };
        rank.world().barrier().await?;
        println!("ready");
        let is_late = |outcome| matches!(outcome, Err(conga::Error::Deadline { .. }));
        if rank.id() == 0 {
            while !is_late(window.swap(place, 1).await.map(drop)) {}
            while !is_late(window.put(place, &vec![2; 1 << 20]).issue().await) {}
            while !is_late(window.put(place, &[3]).await) {}
            while !is_late(window.put(place, &[3]).issue().await.and(window.flush().await)) {}
            println!("late");
            while is_late(window.flush().await) {}
        }
        rank.world().barrier().await?;
        // They were not taken back.
        assert!(rank.id() != 1 || window.get(place.slice(..2)?).await? == [3, 2]);
        Ok(())
    });
    let job = ByHand::new();
    let start = |id| Running::start(job.rank(rank(), id, 2).env("CONGA_LANES", "quic").env("CONGA_TIMEOUT", "60"));
    let [mut origin, mut target] = [0, 1].map(start);
    target.line("ready");
    origin.line("ready");
    target.signal(Signal::STOP);
    origin.line("late");
    target.signal(Signal::CONT);
    origin.finish().succeeded();
    target.finish().succeeded();
}
