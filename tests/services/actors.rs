//! `#[conga::actor]`, and actors on threads of their own.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use conga::prelude::*;
use conga::{Data, Error, Restart, Spawn};
use futures::{Stream, TryStreamExt};

use crate::assert_says;
use crate::worker::{Panic, Probe, Square, Stop, Worker};

#[conga::message(reply = u64)]
struct Deposit(u64);

#[conga::message(reply = Streamed<u64>)]
struct History;

struct Account {
    history: Vec<u64>,
    events: Sender<&'static str>,
}

#[conga::actor]
impl Account {
    const OPENING: u64 = 5;

    fn new(events: Sender<&'static str>) -> Self {
        Self { history: Vec::new(), events }
    }

    fn started(&mut self, context: &mut Context<Self>) {
        self.history.push(Self::OPENING);
        // It would spoil a deposit, if it ran during one.
        context.run_interval(Duration::from_millis(1), |account, _| account.history = account.history.clone());
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.events.send("stopped").unwrap();
    }

    async fn deposit(&mut self, Deposit(amount): Deposit) -> u64 {
        let (balance, place) = (self.history.last().unwrap(), self.history.as_ptr());
        tokio::time::sleep(Duration::from_millis(amount % 3)).await;
        assert_eq!(place, self.history.as_ptr());
        self.history.push(balance + amount);
        self.history[self.history.len() - 1]
    }

    async fn history(&self, _: History) -> impl Stream<Item = u64> {
        tokio::task::yield_now().await;
        futures::stream::iter(self.history.clone())
    }

    async fn panic(&mut self, _: Panic) {
        tokio::task::yield_now().await;
        panic!("as asked");
    }
}

#[test]
fn an_async_handler_has_its_actor_to_itself_and_hooks_run() {
    conga::local(2, async |rank| {
        let (events, happened) = channel();
        let local = rank.spawn("account", Account::new(events))?;
        assert_says(rank.register("again", &local).unwrap_err(), &["must be started by Conga"]);
        let account: Remote<Account> = rank.lookup(1 - rank.id(), "account").await?;
        let balances = futures::future::try_join_all((1..=20).map(|amount| account.ask(&Deposit(amount)))).await?;
        assert_eq!(balances, (1..=20).map(|count| 5 + count * (count + 1) / 2).collect::<Vec<_>>());
        account.tell(&Deposit(2)).await?;
        assert_eq!(account.ask_stream(&History).try_collect::<Vec<_>>().await?, [&[5], &balances[..], &[217]].concat());
        assert_says(account.ask(&Panic).await.unwrap_err(), &["panicked: as asked"]);
        rank.world().barrier().await?;
        assert_eq!(happened.try_iter().collect::<Vec<_>>(), ["stopped"]);
        Ok(())
    })
    .unwrap();
}

#[conga::message(reply = Option<T>)]
struct Swap<T>(T);

struct Cell<T>(Option<T>);

#[conga::actor]
impl<T> Cell<T>
where
    T: Data + Unpin,
{
    fn swap(&mut self, Swap(value): Swap<T>) -> impl Future<Output = Option<T>> {
        std::future::ready(self.0.replace(value))
    }
}

#[test]
fn a_generic_actor_takes_any_data() {
    conga::local(1, async |rank| {
        rank.spawn("cell", Cell(Some(usize::MAX)))?;
        let cell: Remote<Cell<usize>> = rank.lookup(0, "cell").await?;
        assert_eq!((cell.ask(&Swap(1 << 40)).await?, cell.ask(&Swap(0)).await?), (Some(usize::MAX), Some(1 << 40)));
        Ok(())
    })
    .unwrap();
}

/// Asks its rank's worker with a blocking call, which the rank's own thread would refuse, and gives its thread's name.
#[conga::message(reply = (String, u64))]
struct Compute(u64);

struct Heavy {
    rank: Rank,
    /// It is disconnected once the actor is dropped.
    _alive: Option<Sender<()>>,
}

#[conga::actor(own_thread)]
impl Heavy {
    fn compute(&mut self, Compute(number): Compute) -> (String, u64) {
        let worker = conga::blocking::Rank::from(self.rank.clone()).lookup::<Worker>(self.rank.id(), "worker").unwrap();
        (std::thread::current().name().unwrap().into(), worker.ask(&Square(number)).unwrap().1)
    }

    fn panic(&mut self, _: Panic) {
        panic!("as asked");
    }

    fn stop(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }
}

impl Spawn for Heavy {
    type Arguments = ();

    fn build((): (), rank: &Rank, _: &mut Context<Self>) -> Self {
        Self { rank: rank.clone(), _alive: None }
    }
}

#[test]
fn an_actor_has_its_own_thread_however_it_is_started_and_ends_with_its_rank() {
    let alive: Vec<Receiver<()>> = conga::local(2, async |rank| {
        let ((alive, ended), own, other) = (channel(), rank.clone(), 1 - rank.id());
        Worker::start(&rank, &Probe::new())?;
        rank.enroll::<Heavy>()?;
        rank.spawn("spawned", Heavy { rank: rank.clone(), _alive: Some(alive) })?;
        rank.supervise("supervised", Restart::ON_PANIC, move |_| Heavy { rank: own.clone(), _alive: None })?;
        let sent: Remote<Heavy> = rank.spawn_on(other, "sent", &()).await?;
        let first: Remote<Heavy> = rank.lookup(other, "supervised").await?;
        assert!(matches!(first.ask(&Panic).await, Err(Error::ActorPanicked { .. })));
        first.monitor().await;
        for name in ["spawned", "supervised", "sent"] {
            assert_eq!(rank.lookup::<Heavy>(other, name).await?.ask(&Compute(6)).await?, (name.into(), 36));
        }
        sent.ask(&Stop).await?;
        assert_eq!(sent.monitor().await, conga::Exit::Stopped);
        Ok(ended)
    })
    .unwrap();
    assert!(alive.iter().all(|alive| alive.try_recv() == Err(std::sync::mpsc::TryRecvError::Disconnected)));
}
