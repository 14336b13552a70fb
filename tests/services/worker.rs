//! An actor that several tests use, and that they can watch from outside.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use conga::Cancellation;
use conga::prelude::*;
use futures::{Stream, StreamExt, stream};
use tokio::sync::Semaphore;

/// Gives the worker's rank, and the number's square.
#[conga::message(reply = (usize, u64))]
pub struct Square(pub u64);

/// As `Square`, once the gate lets it through. The actor takes other messages meanwhile.
#[conga::message(reply = (usize, u64))]
pub struct SquareLater(pub u64);

/// Blocks the actor's thread until the gate lets it through, or the ask is cancelled.
#[conga::message]
pub struct Block;

/// Ends when it is cancelled.
#[conga::message]
pub struct AwaitCancellation;

#[conga::message]
pub struct Note(pub u64);

#[conga::message]
pub struct Stop;

#[conga::message]
pub struct Panic;

/// Item `n` is `bytes` bytes of [`pattern`]. The item at `stall` waits for the gate, and that at `panic` panics.
#[conga::message(reply = Streamed<(u64, Attachment)>)]
#[derive(Clone, Copy)]
pub struct Items {
    pub count: u64,
    pub bytes: usize,
    pub stall: u64,
    pub panic: u64,
}

impl Items {
    pub const ENDLESS: Self = Self { count: u64::MAX, bytes: 3, stall: u64::MAX, panic: u64::MAX };
}

pub fn pattern(number: u64, bytes: usize) -> Attachment {
    (0..bytes).map(|place| (number as usize * 31 + place + place / 251) as u8).collect::<Vec<_>>().into()
}

pub struct Probe {
    /// The numbers of the messages whose handlers have begun.
    pub begun: Mutex<Vec<u64>>,
    pub produced: AtomicU64,
    pub live_streams: AtomicU64,
    pub waiting: AtomicU64,
    pub cancelled: AtomicU64,
    pub gate: Semaphore,
}

impl Probe {
    pub fn new() -> Arc<Self> {
        let (begun, produced, live_streams, waiting, cancelled) = Default::default();
        Arc::new(Self { begun, produced, live_streams, waiting, cancelled, gate: Semaphore::new(0) })
    }

    pub fn begun(&self) -> Vec<u64> {
        self.begun.lock().unwrap().clone()
    }

    pub async fn until_waiting(&self, handlers: u64) {
        crate::eventually("the handlers wait", async || self.waiting.load(SeqCst) >= handlers).await;
    }

    async fn pass_gate(&self) {
        self.waiting.fetch_add(1, SeqCst);
        self.gate.acquire().await.unwrap().forget();
    }
}

pub struct Worker {
    rank: usize,
    probe: Arc<Probe>,
}

impl Worker {
    pub fn new(rank: &Rank, probe: &Arc<Probe>) -> Self {
        Self { rank: rank.id(), probe: probe.clone() }
    }

    pub fn start(rank: &Rank, probe: &Arc<Probe>) -> conga::Result<()> {
        rank.spawn("worker", Self::new(rank, probe)).map(drop)
    }
}

struct Live(Arc<Probe>);

impl Drop for Live {
    fn drop(&mut self) {
        self.0.live_streams.fetch_sub(1, SeqCst);
    }
}

#[conga::actor]
impl Worker {
    fn square(&mut self, Square(number): Square) -> (usize, u64) {
        self.probe.begun.lock().unwrap().push(number);
        (self.rank, number * number)
    }

    fn square_later(&mut self, SquareLater(number): SquareLater) -> impl Future<Output = (usize, u64)> {
        let (reply, probe) = (self.square(Square(number)), self.probe.clone());
        async move {
            probe.pass_gate().await;
            reply
        }
    }

    fn block(&self, _: Block, cancellation: Cancellation) {
        self.probe.waiting.fetch_add(1, SeqCst);
        while self.probe.gate.forget_permits(1) == 0 {
            if cancellation.is_cancelled() {
                self.probe.cancelled.fetch_add(1, SeqCst);
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    async fn await_cancellation(&mut self, message: Incoming<AwaitCancellation>) {
        self.probe.waiting.fetch_add(1, SeqCst);
        message.cancellation().cancelled().await;
        self.probe.cancelled.fetch_add(1, SeqCst);
    }

    fn note(&mut self, Note(number): Note) {
        self.probe.begun.lock().unwrap().push(number);
    }

    fn stop(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }

    fn panic(&mut self, _: Panic) {
        self.note(Note(0));
        panic!("as asked");
    }

    fn items(&mut self, items: Items) -> impl Stream<Item = (u64, Attachment)> {
        self.probe.live_streams.fetch_add(1, SeqCst);
        let live = Live(self.probe.clone());
        stream::iter(0..items.count).then(move |number| {
            let probe = { &live }.0.clone();
            async move {
                assert!(number != items.panic, "as asked");
                if number == items.stall {
                    probe.pass_gate().await;
                }
                probe.produced.fetch_add(1, SeqCst);
                (number, pattern(number, items.bytes))
            }
        })
    }
}
