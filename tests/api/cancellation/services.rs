//! A dropped stream, pool's call or client's call leaves no work behind, and fails nothing later.

use std::time::Duration;

use conga::prelude::*;
use conga::{Departure, Error, Lane, Result};
use futures::future::{ok, try_join_all};
use futures::{TryFutureExt, TryStreamExt};

use super::store::{Linger, Put, Read, Repeat, Store, block};
use super::sweep::{BOTH, Boxed, SMALL, Trial, boxed, sweep, sweep_each};

async fn until_idle(rank: &Rank) {
    let is_busy = |(table, count): &(&str, usize)| ["cancellable asks", "async handlers"].contains(table) && *count > 0;
    while conga::__private::node(rank).census().iter().any(is_busy) {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// Gives the copies of the data that it got.
type Ask = for<'a> fn(&'a Pool<Store>, &'a Remote<Store>, Attachment) -> Boxed<'a, Vec<Attachment>>;

#[test]
fn streams_and_the_calls_of_a_pool() {
    let calls: [(_, Ask); 4] = [
        ("Remote::ask_stream", |_, store, data| boxed(store.ask_stream(&Repeat(data)).try_collect())),
        ("Pool::ask_stream", |pool, _, data| {
            boxed(async { pool.ask_stream(&Repeat(data)).await?.try_collect().await })
        }),
        ("Pool::ask", |pool, _, data| boxed(async { Ok(vec![pool.cancellable().ask(&Put(data)).await?]) })),
        ("Pool::members", |pool, _, data| boxed(pool.members(1).map_ok(|mesh| vec![data; mesh.len()]))),
    ];
    sweep_each(&calls, BOTH, async |trial, ask| {
        let (pool, store) = (trial.dropper().pool(&trial.name()), trial.store(0).await?);
        let unblock = block(&store).await?;
        let (first, unblock) = trial.cut(|| ask(&pool, &store, trial.bytes(1)), unblock).await;
        unblock.await?;
        let again = ask(&pool, &store, trial.bytes(1)).await?;
        assert!(
            again.iter().all(|copy| *copy == trial.bytes(1)) && first.transpose()?.is_none_or(|first| first == again)
        );
        until_idle(&trial.job.ranks[0]).await;
        store.flush().await
    });
}

#[test]
fn a_handler_hears_of_its_cancellation_however_early_that_comes() {
    sweep("Cancellation::cancelled", SMALL, async |trial| {
        let store = trial.store(0).await?;
        // The deadline only bounds the sweep, which would poll for ever.
        let hurried = store.cancellable().with_deadline(Duration::from_millis(1));
        trial.cut(|| boxed(hurried.ask(&Linger)), boxed(ok(()))).await.1.await?;
        store.ask(&Read).await?;
        until_idle(&trial.job.ranks[0]).await;
        Ok(())
    });
}

/// A job beside the trial's own, with a store on rank 0.
async fn service(trial: &Trial, ranks: usize) -> Result<(conga::Config, Vec<Rank>)> {
    let config = trial.config.clone().key("0123456789abcdef").lanes([Lane::Tls]);
    let ranks = config.clone().start_local(ranks).await?;
    ranks[0].spawn("store", Store::default())?;
    Ok((config, ranks))
}

#[test]
fn a_clients_calls() {
    let calls = [("Config::connect", 0), ("Client::lookup", 1), ("Client::shutdown", 2)];
    sweep_each(&calls, SMALL, async |trial, dropped| {
        let (config, ranks) = service(trial, 1).await?;
        let address = ranks[0].address().unwrap();
        if dropped == 0 {
            trial.cut(|| boxed(config.clone().connect(&address)), boxed(ok(()))).await.0.transpose()?;
        }
        let client = config.connect(&address).await?;
        if dropped == 1 {
            trial.cut(|| boxed(client.lookup::<Store>(0, "store")), boxed(ok(()))).await.0.transpose()?;
        }
        client.lookup::<Store>(0, "store").await?.tell(&Put(trial.bytes(1))).await?;
        if dropped == 2 {
            trial.cut(|| boxed(client.shutdown()), boxed(ok(()))).await.0.transpose()?;
        }
        client.shutdown().await?;
        assert!(ranks[0].lookup::<Store>(0, "store").await?.ask(&Read).await? == [trial.bytes(1)]);
        ranks[0].shutdown().await
    });
}

#[test]
fn a_rank_whose_drain_is_dropped_drains_when_it_leaves() {
    sweep("Rank::drain", SMALL, async |trial| {
        let (_, ranks) = service(trial, 2).await?;
        let store: Remote<Store> = ranks[1].lookup(0, "store").await?;
        let asks = try_join_all([1, 2].map(|seed| store.ask(&Put(trial.bytes(seed)))));
        trial.cut(|| boxed(ranks[0].drain()), boxed(ok(()))).await.0.transpose()?;
        ranks[0].shutdown().await?;
        assert!(asks.await? == [1, 2].map(|seed| trial.bytes(seed)));
        assert!(store.ask(&Read).await == Err(Error::RankLost { rank: 0, how: Departure::Drained }));
        ranks[1].shutdown().await
    });
}
