//! A dropped tell is handled in its order, or reported. No dropped call hides the loss of an earlier one.

use conga::prelude::*;
use conga::{Error, Exit, Mesh, Result};
use futures::future::{ok, try_join_all};
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};

use super::store::{Put, Read, Stop, Store, block, lose_a_tell};
use super::sweep::{BOTH, Boxed, DROPPER, SMALL, Trial, boxed, sweep, sweep_each};

/// Gives the replies, if it asks.
type Send = fn(&Mesh<Store>, &Put) -> Boxed<'static, Vec<Attachment>>;

const TELL: (&str, Send) = ("Remote::tell", |mesh, put| boxed(mesh[0].tell(put).map_ok(|()| Vec::new())));
const TELL_ALL: (&str, Send) = ("Mesh::tell_all", |mesh, put| boxed(mesh.tell_all(put).map_ok(|()| Vec::new())));
const FLUSH: (&str, Send) = ("Remote::flush", |mesh, _| boxed(mesh[0].flush().map_ok(|()| Vec::new())));
const ASKS: [(&str, Send); 2] = [
    ("Remote::ask", |mesh, put| boxed(mesh[0].ask(put).map_ok(|reply| vec![reply]))),
    ("Remote::ask_in_place", |mesh, put| boxed(mesh[0].ask_in_place(put).map(|reply| Ok(vec![reply?.decode()?])))),
];
const MESH_ASKS: [(&str, Send); 2] = [
    ("Mesh::ask_all", |mesh, put| boxed(mesh.ask_all(put))),
    ("Mesh::ask_each", |mesh, put| boxed(mesh.ask_each(put).map(|(_, reply)| reply).try_collect())),
];

async fn mesh(trial: &Trial, ranks: usize) -> Result<Mesh<Store>> {
    Ok(try_join_all((0..ranks).map(|rank| trial.store(rank))).await?.into_iter().collect())
}

/// Sends seed 2 after the dropped seed 1, stops the store, and gives whether it had both.
async fn has_handled(trial: &Trial, store: &Remote<Store>) -> Result<bool> {
    store.tell(&Put(trial.bytes(2))).await?;
    let puts = store.ask(&Read).await?;
    assert!(puts == [trial.bytes(1), trial.bytes(2)] || puts == [trial.bytes(2)]);
    store.ask(&Stop).await?;
    Ok(puts.len() == 2)
}

#[test]
fn a_tell_is_handled_or_the_next_flush_fails() {
    for (call, ranks) in [(TELL, 1), (TELL_ALL, 3)] {
        sweep_each(&[call], BOTH, async move |trial, send| {
            let mesh = mesh(trial, ranks).await?;
            let unblock = block(&mesh[0]).await?;
            let (told, unblock) = trial.cut(|| send(&mesh, &Put(trial.bytes(1))), unblock).await;
            unblock.await?;
            for store in &mesh {
                let flushed = store.flush().await;
                assert!(flushed.is_ok() || (told.is_none() && matches!(flushed, Err(Error::Withdrawn { .. }))));
                assert_eq!(has_handled(trial, store).await?, flushed.is_ok());
            }
            told.transpose().map(drop)
        });
    }
}

#[test]
fn a_tell_is_handled_or_shutdown_fails() {
    sweep("Remote::tell", SMALL, async |trial| {
        let store = trial.store(0).await?;
        let unblock = block(&store).await?;
        trial.cut(|| boxed(store.tell(&Put(trial.bytes(1)))), unblock).await.1.await?;
        if !has_handled(trial, &store).await? {
            trial.expect_shutdown("was never sent");
        }
        Ok(())
    });
}

#[test]
fn an_ask_is_handled_unless_it_waits_for_credit() {
    for (calls, ranks, lens) in [(ASKS, 1, BOTH), (MESH_ASKS, 3, SMALL)] {
        sweep_each(&calls, lens, async move |trial, send| {
            let mesh = mesh(trial, ranks).await?;
            let unblock = block(&mesh[0]).await?;
            let (replies, unblock) = trial.cut(|| send(&mesh, &Put(trial.bytes(1))), unblock).await;
            unblock.await?;
            for store in &mesh {
                store.flush().await?;
                assert!(has_handled(trial, store).await? || (store.rank() == 0 && replies.is_none()));
            }
            assert!(replies.transpose()?.is_none_or(|replies| replies == vec![trial.bytes(1); ranks]));
            Ok(())
        });
    }
}

#[test]
fn a_flush_leaves_the_messages_alone() {
    sweep("Remote::flush", BOTH, async |trial| {
        let store = trial.store(0).await?;
        let (unblock, told) = (block(&store).await?, store.tell(&Put(trial.bytes(1))));
        let (flushed, unblock) = trial.cut(|| boxed(store.flush()), unblock).await;
        unblock.await.and(told.await).and(flushed.transpose())?;
        assert!(has_handled(trial, &store).await?);
        Ok(())
    });
}

/// Once an actor has stopped, every call to it fails anyway. So only shutdown shows whether the loss was kept.
#[test]
fn an_earlier_loss_is_reported_by_the_call_or_by_shutdown() {
    sweep_each(&[TELL, FLUSH, ASKS[0], MESH_ASKS[0]], SMALL, async |trial, send| {
        let mesh = mesh(trial, 1).await?;
        lose_a_tell(&trial.job, &mesh[0]).await?;
        match trial.cut(|| send(&mesh, &Put(trial.bytes(1))), boxed(ok(()))).await.0 {
            Some(result) => assert!(matches!(result, Err(Error::ActorStopped { .. }))),
            None => trial.expect_shutdown("stopped"),
        }
        Ok(())
    });
}

#[test]
fn monitor() {
    sweep("Remote::monitor", SMALL, async |trial| {
        let store = trial.store(0).await?;
        let earlier = store.monitor();
        let (exit, stop) = trial.cut(|| boxed(store.monitor().map(Ok)), boxed(async { store.ask(&Stop).await })).await;
        stop.await?;
        assert!(exit.transpose()?.is_none_or(|exit| exit == Exit::Stopped));
        assert_eq!((earlier.await, store.monitor().await), (Exit::Stopped, Exit::Stopped));
        Ok(())
    });
}

/// Gives the actors that have this name.
type Find = for<'a> fn(&'a Rank, &'a str, &'a Attachment) -> Boxed<'a, Vec<Remote<Store>>>;

#[test]
fn a_look_up_has_no_effect() {
    let calls: [(_, Find); 2] = [
        ("Rank::lookup", |rank, name, _| boxed(rank.lookup(0, name).map_ok(|store| vec![store]))),
        ("Group::lookup_all", |rank, name, _| boxed(rank.world().lookup_all(name).map_ok(|mesh| mesh.to_vec()))),
    ];
    sweep_each(&calls, SMALL, async |trial, find| {
        let (name, nothing) = (trial.name(), Attachment::default());
        let (found, spawning) = trial.cut(|| find(trial.dropper(), &name, &nothing), boxed(mesh(trial, 3))).await;
        let mesh = spawning.await?;
        let again = find(trial.dropper(), &name, &nothing).await?;
        assert!(mesh.starts_with(&again) && found.transpose()?.is_none_or(|found| found == again));
        Ok(())
    });
}

#[test]
fn an_actor_is_started_whole_or_not_at_all() {
    let calls: [(_, Find); 3] = [
        ("Rank::spawn_on", |rank, name, first| boxed(rank.spawn_on(0, name, first).map_ok(|store| vec![store]))),
        ("Rank::lookup_or_spawn", |rank, name, first| {
            boxed(rank.lookup_or_spawn(0, name, first).map_ok(|store| vec![store]))
        }),
        ("Group::spawn_on_all", |rank, name, first| {
            boxed(rank.world().spawn_on_all(name, first).map_ok(|mesh| mesh.to_vec()))
        }),
    ];
    sweep_each(&calls, SMALL, async |trial, spawn| {
        for rank in &trial.job.ranks {
            assert!(matches!(rank.enroll::<Store>(), Ok(()) | Err(Error::NameTaken { .. })));
        }
        let (name, [first, second]) = (trial.name(), [1, 2].map(|seed| trial.bytes(seed)));
        let started = trial.cut(|| spawn(trial.dropper(), &name, &first), boxed(ok(()))).await.0.transpose()?;
        for rank in [0, DROPPER] {
            let store = trial.dropper().lookup_or_spawn::<Store>(rank, &name, &second).await?;
            let puts = store.ask(&Read).await?;
            match started.as_ref().and_then(|started| started.get(rank)) {
                Some(started) => assert!(*started == store && puts == [first.clone()]),
                None => assert!(puts == [first.clone()] || puts == [second.clone()]),
            }
            store.ask(&Stop).await?;
        }
        Ok(())
    });
}
