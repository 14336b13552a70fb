//! Bounds calls by their deadlines, and logs those that wait long.
//!
//! A call has a [`Timer`], which it polls whenever it has to wait. One that completes at once touches neither the
//! table nor the clock. The table is advanced on the helper thread, so deadlines pass even while the rank's
//! thread is blocked. Its lock is taken last, and is never held while a call is woken or describes itself.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use conga_core::membership::Ticker;
use conga_core::timers::{Deadline, Due, LONG_WAIT, Timers};
use conga_core::{Error, NodeId, Result};
use parking_lot::Mutex;
use tokio::sync::Notify;

thread_local! {
    /// The name of the actor that each of this thread's tasks runs.
    static TASKS: RefCell<HashMap<tokio::task::Id, Arc<str>>> = RefCell::default();
}

/// Makes the log name this actor when the current task waits for long.
pub fn name_task(actor: &Arc<str>) {
    if let Some(task) = tokio::task::try_id() {
        TASKS.with_borrow_mut(|tasks| tasks.insert(task, actor.clone()));
    }
}

/// Undoes `name_task`, if that gave the current task this name.
pub fn unname_task(actor: &Arc<str>) {
    let Some(task) = tokio::task::try_id() else { return };
    let _ = TASKS.try_with(|tasks| {
        let mut tasks = tasks.borrow_mut();
        if tasks.get(&task).is_some_and(|name| Arc::ptr_eq(name, actor)) {
            tasks.remove(&task);
        }
    });
}

/// The time by tokio's clock, which a simulation can set.
pub fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// Waits for `count` ticks of the clock that measures a rank's silence, which leaves out this rank's own delays. It
/// never returns if there is no limit on silence.
pub async fn ticks(silence: Option<Duration>, mut count: u32) {
    let Some(silence) = silence else { return std::future::pending().await };
    let mut ticker = Ticker::new(silence, now());
    while count > 0 {
        tokio::time::sleep(ticker.interval()).await;
        count -= u32::from(ticker.advance(now()));
    }
}

/// What a call is and whom it waits for, such as `a send to rank 1` and ` with tag 7`.
pub struct Description {
    /// Calls with the same subject share one line of the log.
    pub subject: String,
    pub detail: String,
}

impl From<String> for Description {
    fn from(subject: String) -> Self {
        Self { subject, detail: String::new() }
    }
}

/// The ranks that a call waits for, which another thread keeps up to date.
#[derive(Clone, Default)]
pub struct Awaited(Arc<Mutex<Vec<usize>>>);

impl Awaited {
    pub fn set(&self, ranks: impl IntoIterator<Item = NodeId>) {
        *self.0.lock() = ranks.into_iter().map(NodeId::index).collect();
    }

    /// Such as ` with ranks 1 and 2`.
    pub fn describe(&self) -> String {
        let ranks = self.0.lock();
        if ranks.is_empty() { String::new() } else { format!(" with {}", conga_core::list_ranks(&ranks)) }
    }
}

pub struct Waits {
    me: NodeId,
    timers: Mutex<Timers>,
    /// Notified when a new timer expires before all the others.
    has_earlier_timer: Notify,
}

impl Waits {
    pub fn new(me: NodeId) -> Arc<Self> {
        Arc::new(Self { me, timers: Mutex::new(Timers::new(now())), has_earlier_timer: Notify::new() })
    }

    /// How many timers are set.
    pub fn count(&self) -> usize {
        self.timers.lock().count()
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            let (effects, next) = {
                let mut timers = self.timers.lock();
                (timers.advance(now()), timers.next())
            };
            effects.wake.into_iter().for_each(Waker::wake);
            for line in effects.log {
                alert!("{line}");
            }
            let _ = tokio::time::timeout_at(next.into(), self.has_earlier_timer.notified()).await;
        }
    }

    /// For a call that did not complete at once. Its deadline counts from now.
    #[inline]
    pub fn timer(self: &Arc<Self>, deadline: Option<Duration>) -> Timer {
        deadline.map_or_else(Timer::default, |allowed| self.set(Deadline::after(now(), allowed), true))
    }

    /// A timer that is never logged, for a call that is made of calls which are.
    pub fn quiet_timer(self: &Arc<Self>, deadline: Option<Duration>) -> Timer {
        self.set(deadline.and_then(|allowed| Deadline::after(now(), allowed)), false)
    }

    fn set(self: &Arc<Self>, deadline: Option<Deadline>, is_logged: bool) -> Timer {
        let mut timers = self.timers.lock();
        let is_soonest = deadline.is_some_and(|deadline| deadline.at < timers.next());
        let id = timers.add(deadline, is_logged);
        drop(timers);
        if is_soonest {
            self.has_earlier_timer.notify_one();
        }
        Timer(Some((self.clone(), id)))
    }

    fn remove(&self, id: u64) {
        // A waker may run other code as it is dropped, so that happens after the lock is released.
        let waker = self.timers.lock().remove(id);
        drop(waker);
    }

    /// Drops `call` and fails if it is not done by `deadline`, which counts from now, and logs it if it waits long.
    pub fn watch<T, F: Future<Output = Result<T>>, D: Into<Description>, G: Fn() -> D>(
        self: &Arc<Self>,
        deadline: Option<Duration>,
        call: F,
        describe: G,
    ) -> impl Future<Output = Result<T>> + use<T, F, D, G> {
        self.clone().until(self.timer(deadline), call, describe)
    }

    /// As `watch`, but logs nothing, since the calls that `call` is made of log their own waits.
    pub fn limit<T, F: Future<Output = Result<T>>, D: Into<Description>, G: Fn() -> D>(
        self: &Arc<Self>,
        deadline: Option<Duration>,
        call: F,
        describe: G,
    ) -> impl Future<Output = Result<T>> + use<T, F, D, G> {
        self.clone().until(self.quiet_timer(deadline), call, describe)
    }

    async fn until<T, D: Into<Description>>(
        self: Arc<Self>,
        mut timer: Timer,
        call: impl Future<Output = Result<T>>,
        describe: impl Fn() -> D,
    ) -> Result<T> {
        let mut call = pin!(call);
        poll_fn(move |context| match call.as_mut().poll(context) {
            Poll::Pending => timer.poll(&self, context.waker(), &describe).map(Err),
            done => done,
        })
        .await
    }

    #[cold]
    fn act(&self, due: Due, Description { subject, detail }: Description) -> Poll<Error> {
        if let Due::Deadline(deadline) = due {
            return Poll::Ready(Error::Deadline { what: subject + &detail, deadline });
        }
        let actor = tokio::task::try_id().and_then(|task| TASKS.with_borrow(|tasks| tasks.get(&task).cloned()));
        let actor = actor.map_or_else(String::new, |name| format!("actor {name:?} on "));
        let subject = format!("{actor}{} has waited {LONG_WAIT:?}, and goes on waiting: {subject}", self.me.title());
        self.timers.lock().report(subject, detail);
        Poll::Pending
    }
}

/// One call's entry in the table of timers. The default has no deadline, and is entered when it is first polled.
#[derive(Default)]
pub struct Timer(Option<(Arc<Waits>, u64)>);

impl Timer {
    /// For a call that has to wait. Resolves to the call's error once its deadline has passed.
    #[inline]
    pub fn poll<D: Into<Description>>(
        &mut self,
        waits: &Arc<Waits>,
        waker: &Waker,
        describe: impl FnOnce() -> D,
    ) -> Poll<Error> {
        match self.due(waits, waker) {
            Due::Nothing => Poll::Pending,
            due => waits.act(due, describe().into()),
        }
    }

    /// Whether the deadline has passed. Use it in place of `poll` for a timer from `quiet_timer`.
    pub fn has_expired(&mut self, waits: &Arc<Waits>, waker: &Waker) -> bool {
        matches!(self.due(waits, waker), Due::Deadline(_))
    }

    fn due(&mut self, waits: &Arc<Waits>, waker: &Waker) -> Due {
        let mut timers = waits.timers.lock();
        let (_, id) = self.0.get_or_insert_with(|| (waits.clone(), timers.add(None, true)));
        timers.poll(*id, waker)
    }
}

impl Drop for Timer {
    #[inline]
    fn drop(&mut self) {
        if let Some((waits, id)) = &self.0 {
            waits.remove(*id);
        }
    }
}

impl std::fmt::Debug for Timer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Timer")
    }
}
