//! Actors that would wait for each other's credit.

use conga::prelude::*;
use conga::{Config, Error, Mesh};
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::future::try_join_all;
use futures::{FutureExt, StreamExt};

use crate::actors::handler;
use crate::{assert_says, lanes, on_each, on_each_lane};

#[conga::message]
#[derive(Clone, Copy)]
enum Style {
    Holds,
    Decodes,
    HoldsInActor,
    Broadcasts,
}

/// Goes to each actor of the route, from the last to the first. The reply counts them.
#[conga::message(reply = Result<u64, String>)]
struct Visit {
    route: Vec<Remote<Host>>,
    style: Style,
    load: Attachment,
}

struct Host;

impl Actor for Host {
    type Context = Context<Self>;
}

impl Handler<Incoming<Visit>> for Host {
    type Result = ResponseFuture<Result<u64, String>>;

    fn handle(&mut self, incoming: Incoming<Visit>, _: &mut Context<Self>) -> Self::Result {
        let visit = incoming.decode().unwrap();
        let held = (!matches!(visit.style, Style::Decodes)).then_some(incoming);
        Box::pin(go_on(visit).map(|hops| (hops, held).0))
    }
}

#[conga::message(reply = Result<u64, String>)]
struct VisitInActor(Visit);

handler!(Host, VisitInActor => ResponseActFuture<Self, Result<u64, String>>, |host, incoming, _| {
    Box::pin(go_on(incoming.decode().unwrap().0).map(|hops| (hops, incoming).0).into_actor(host))
});
conga::remote!(Host: Visit, VisitInActor);

async fn go_on(mut visit: Visit) -> Result<u64, String> {
    let Some(next) = visit.route.pop() else { return Ok(0) };
    let rest = match visit.style {
        Style::HoldsInActor => next.ask(&VisitInActor(visit)).await,
        Style::Broadcasts => Mesh::from_iter([next]).tell_all(&visit).await.map(|()| Ok(visit.route.len() as u64)),
        _ => next.ask(&visit).await,
    };
    Ok(1 + rest.map_err(|error| error.to_string())??)
}

/// Round all ranks' actors, from the next rank's on.
async fn tour(rank: &Rank, hops: usize, bytes: usize, style: Style) -> conga::Result<Result<u64, String>> {
    let hosts = rank.world().lookup_all::<Host>("host").await?;
    let route = (1..=hops).rev().map(|hop| hosts[(rank.id() + hop) % hosts.len()].clone()).collect();
    Ok(go_on(Visit { route, style, load: vec![7; bytes].into() }).await)
}

#[test]
fn an_ask_that_comes_back_to_an_actor_which_holds_its_credit_is_answered() {
    on_each_lane(2, async |rank| {
        rank.spawn("host", Host)?;
        if rank.id() == 0 {
            assert_eq!(tour(&rank, 3, 3_000_000, Style::Holds).await?, Ok(3));
        }
        Ok(())
    });
}

#[test]
fn so_are_deep_and_large_ones_from_every_rank_at_once() {
    for ranks in [1, 2, 3] {
        on_each(lanes().take(1), ranks, async |rank| {
            rank.spawn("host", Host)?;
            for style in [Style::Holds, Style::Decodes, Style::HoldsInActor, Style::Broadcasts] {
                for (hops, bytes) in [(2, 3_000_001), (4, 4_500_003), (90, 40_001)] {
                    assert_eq!(tour(&rank, hops, bytes, style).await?, Ok(hops as u64));
                }
            }
            Ok(())
        });
    }
}

#[test]
fn an_ask_comes_back_past_those_that_were_made_meanwhile() {
    on_each(lanes().take(2), 2, async |rank| {
        rank.spawn("host", Host)?;
        let hops = try_join_all((0..40).map(|_| tour(&rank, 3, 300_001, Style::Holds))).await?;
        assert_eq!(hops, vec![Ok(3); 40]);
        Ok(())
    });
}

#[test]
fn a_chain_of_asks_that_holds_the_whole_pool_is_answered() {
    on_each([Config::new().memory("queues=6MiB")], 1, async |rank| {
        let mut route = Vec::new();
        for name in (0..9).map(|number| format!("host {number}")) {
            rank.spawn(&name, Host)?;
            route.push(rank.lookup(0, &name).await?);
        }
        assert_eq!(go_on(Visit { route, style: Style::Holds, load: vec![7; 1_500_000].into() }).await, Ok(9));
        Ok(())
    });
}

#[test]
fn a_cycle_of_asks_that_outgrows_its_room_is_named_and_the_actors_go_on() {
    on_each([Config::new().memory("queues=6MiB").max_message_bytes(4 << 20)], 2, async |rank| {
        rank.spawn("host", Host)?;
        for style in [Style::Holds, Style::Decodes].into_iter().filter(|_| rank.id() == 0) {
            let error = tour(&rank, 80, 3_000_000, style).await?.unwrap_err();
            assert_says(error, &["deadlock", "actor \"host\" on rank 0 → actor \"host\" on rank 1"]);
            assert_eq!(tour(&rank, 5, 3_000_000, style).await?, Ok(5));
        }
        Ok(())
    });
}

/// Is passed on this many more times, as this many copies.
#[conga::message]
struct Token {
    passes: u32,
    copies: u32,
    load: Attachment,
}

#[conga::message]
struct Deal {
    tokens: u32,
    token: Token,
}

#[conga::message]
struct Next(Remote<Player>);

/// Reports each token that ends with it, and stops passing them on at its first failure.
struct Player {
    next: Option<Remote<Player>>,
    outcomes: UnboundedSender<conga::Result<()>>,
}

impl Actor for Player {
    type Context = Context<Self>;
}

impl Player {
    fn pass(&mut self, token: &Token, copies: u32, context: &mut Context<Self>) {
        let Some(next) = &self.next else { return };
        if let Err(error) = (0..copies).try_for_each(|_| next.tell_from(token, context)) {
            self.next = None;
            let _ = self.outcomes.unbounded_send(Err(error));
        }
    }
}

handler!(Player, Next => (), |player, next, _| player.next = Some(next.decode().unwrap().0));
handler!(Player, Deal => (), |player, deal, context| {
    let Deal { tokens, token } = deal.decode().unwrap();
    player.pass(&token, tokens, context);
});
handler!(Player, Token => (), |player, token, context| match token.decode().unwrap() {
    Token { passes: 0, .. } => drop(player.outcomes.unbounded_send(Ok(()))),
    token => player.pass(&Token { passes: token.passes - 1, ..token }, token.copies, context),
});
conga::remote!(Player: Next, Deal, Token);

/// Seats a player on each rank, in a ring. All report to one channel.
async fn seat(rank: &Rank, outcomes: UnboundedSender<conga::Result<()>>) -> conga::Result<Remote<Player>> {
    let player = Player { next: None, outcomes };
    // Both ways of naming an actor take part.
    match rank.id() % 2 {
        0 => drop(rank.spawn("player", player)?),
        _ => rank.register("player", &player.start())?,
    }
    let players = rank.world().lookup_all::<Player>("player").await?;
    players[rank.id()].ask(&Next(players[(rank.id() + 1) % rank.size()].clone())).await?;
    rank.world().barrier().await?;
    Ok(players[rank.id()].clone())
}

#[test]
fn tokens_that_fill_a_cycle_of_sync_handlers_all_arrive() {
    for (config, ranks, tokens) in [(0, 2, 10_000), (0, 1, 20_000), (2, 3, 4001)] {
        on_each(lanes().nth(config), ranks, async move |rank| {
            let (outcomes, ended) = unbounded();
            let player = seat(&rank, outcomes).await?;
            if rank.id() == 0 {
                player.ask(&Deal { tokens, token: Token { passes: 9, copies: 1, load: vec![1; 1000].into() } }).await?;
            }
            if rank.id() == 10 % ranks {
                assert!(ended.take(tokens as usize).all(async |outcome| outcome.is_ok()).await);
            }
            rank.world().barrier().await
        });
    }
}

#[test]
fn tokens_that_multiply_in_a_cycle_fail_and_name_it() {
    for (ranks, cycle) in [(1, "on rank 0 → itself"), (2, "\"player\" on rank 0 → actor \"player\" on rank 1")] {
        let (outcomes, mut ended) = unbounded();
        let job = Config::new().max_message_bytes(1 << 20).local(ranks, async move |rank| {
            let token = Token { passes: 9, copies: 3, load: vec![1; 500_000].into() };
            seat(&rank, outcomes.clone()).await?.ask(&Deal { tokens: 1, token }).await
        });
        job.unwrap();
        let error = std::iter::from_fn(|| ended.next().now_or_never()?).find_map(Result::err).unwrap();
        assert!(matches!(error, Error::Deadlock { .. }), "{error}");
        assert_says(error, &[cycle]);
    }
}
