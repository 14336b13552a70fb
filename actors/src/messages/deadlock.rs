//! Finds actors that wait for each other's credit, and lets them go on.
//!
//! A flow is *stalled* if its sender is short of credit or its letters are held back, and nothing of it has been read
//! for a moment. Its receiver then sends a search along everything that the flow waits for: to the handlers that hold
//! its credit, from them to the actors that they have asked or told, and so on. If the search comes back to the flow,
//! waiting cannot help, and the receiver gives way by as much as the cycle needs:
//!
//! | The flow waits for | It gets |
//! |---|---|
//! | Its actor's `tell_from`s | A [pass](conga_core::mailbox::Pause). Of the paused actors in a cycle, the one with least to send gives way |
//! | The budget for async handlers | An overdraft on [that](conga_core::mailbox::Budget) |
//! | Credit | An overdraft on [that](conga_core::credit) |
//!
//! A slow actor is in no cycle, so it gets no more than its credit. Overdrafts have a limit, past which the waiting
//! messages fail with an error that names the cycle.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use conga_core::limits::{DEADLOCK_SLACK, FLOW_CREDIT};
use conga_core::mailbox::{Queued, Unsent};
use conga_core::wire::{Control, CycleSearch, Priority, Refusal, SearchPath};
use conga_transport::waits::Waits;
use rustc_hash::FxHashSet;

use super::flow::InFlow;
use super::mailbox::State;
use super::waiter::{Awaited, Wait};
use super::{Letter, Mailbox, Messenger, Peer};

/// The pause before a flow's first check, and before the one after a deadlock.
const SOON: Duration = Duration::from_millis(1);
/// The pause doubles up to this while the flow moves.
const WHILE_MOVING: Duration = Duration::from_millis(32);
/// The pause doubles up to this while the flow is stalled.
const SELDOM: Duration = Duration::from_secs(1);
/// The most actors that a cycle's error names.
const NAMED: usize = 16;
/// Keeps a search within one of Conga's own frames.
const ASKS_PER_SEARCH: usize = 1 << 16;

/// The state of the task that checks a flow for a deadlock.
#[derive(Default)]
pub(super) struct Watch {
    is_on: AtomicBool,
    /// The first search that may still end a deadlock. Earlier ones tell of a state that has passed.
    fresh_from: AtomicU64,
    gave_way: AtomicBool,
}

/// Starts to check a flow that has begun to wait, unless that is already being done.
pub(super) fn watch(flow: &Arc<InFlow>) {
    if !flow.watch.is_on.swap(true, SeqCst)
        && let Some(messenger) = flow.peer.messenger()
    {
        messenger.arbiter.spawn(keep_watch(Arc::downgrade(flow), flow.peer.waits.clone()));
    }
}

async fn keep_watch(flow: Weak<InFlow>, waits: Arc<Waits>) {
    let (mut pause, mut seen) = (SOON, flow.upgrade().map(|flow| flow.progress()));
    loop {
        let _ = waits.limit(Some(pause), std::future::pending::<conga_core::Result<()>>(), String::new).await;
        let Some((messenger, flow)) = flow.upgrade().and_then(|flow| Some((flow.peer.messenger()?, flow))) else {
            return;
        };
        let (progress, gave_way) = (flow.progress(), flow.watch.gave_way.swap(false, Relaxed));
        if seen.replace(progress) != Some(progress) {
            pause = if gave_way { SOON } else { (2 * pause).min(WHILE_MOVING) };
            continue;
        }
        flow.watch.is_on.store(false, SeqCst);
        let is_stalled = flow.is_short() || flow.mailbox.state.lock().letters.held_back_of(flow.source()).is_some();
        if !is_stalled || flow.watch.is_on.swap(true, SeqCst) {
            return;
        }
        begin_search(&messenger, &flow);
        if pause == SELDOM {
            end_starvation(&flow);
        }
        pause = (2 * pause).min(SELDOM);
    }
}

/// Lets one letter of a stalled flow through. An actor that gives way in a cycle may stay paused for good, and this
/// letter may be the one that tells it to stop.
fn end_starvation(flow: &InFlow) {
    let mut state = flow.mailbox.state.lock();
    if state.pause.has_passes() {
        state.pause.give_pass(flow.source(), 1);
        state.wake();
    }
}

/// What a sender waits for on one flow.
#[derive(Default)]
struct Want {
    credit: bool,
    asks: FxHashSet<u64>,
    flush: bool,
}

impl Want {
    fn covers(&self, letter: &Letter) -> bool {
        self.credit || (self.flush && letter.is_flush()) || letter.ask().is_some_and(|ask| self.asks.contains(&ask))
    }
}

/// What keeps a sender waiting.
#[derive(Default)]
struct Causes {
    /// What the handlers that hold the sender up are waiting for in turn.
    waits: Vec<Wait>,
    /// Set if the actor's pause holds the sender up, to the bytes that the actor still has to send.
    pause: Option<u64>,
    is_held_back: bool,
}

fn causes(messenger: &Messenger, flow: &InFlow, want: &Want, trail: &SearchPath) -> Causes {
    let (mailbox, source, mut waits) = (&flow.mailbox, flow.source(), Vec::new());
    let mut state = mailbox.state.lock();
    let backlog = state.pause.review(None);
    let is_held_back =
        state.letters.held_back_of(source).is_some_and(|held| held.iter().any(|letter| want.covers(letter)));
    let is_queued =
        state.letters.queued_at(flow.priority).iter().any(|letter| letter.source() == source && want.covers(letter));
    let mut needs_actor = is_queued || is_held_back;
    for handler in state.handlers.values() {
        let is_awaited = handler.ask.is_some_and(|ask| want.asks.contains(&ask));
        if (handler.source == source && (want.credit || is_held_back || is_awaited)) || (want.flush && handler.is_tell)
        {
            handler.waiter.visit(trail, &mut waits);
            needs_actor |= handler.runs_in_actor;
        }
    }
    if is_queued && !state.pause.is_on() {
        // It may be inside an `AtomicResponse` or a `Context::wait`.
        mailbox.waiter.visit(trail, &mut waits);
    }
    let pause = (needs_actor && state.pause.stops(source)).then_some(backlog as u64);
    drop(state);
    if want.credit && flow.waits_for_pool() {
        // Any actor of the rank may hold the pool's credit.
        for mailbox in messenger.registry.mailboxes() {
            let mut state = mailbox.state.lock();
            state.handlers.values().for_each(|handler| handler.waiter.visit(trail, &mut waits));
            visit_pause(&mut state, trail, &mut waits);
        }
    }
    Causes { waits, pause, is_held_back }
}

fn visit_pause(state: &mut State, trail: &SearchPath, found: &mut Vec<Wait>) {
    if state.pause.is_on() && state.pause.visits.is_first(trail) {
        for Unsent { peer, ticket, .. } in state.pause.unsent() {
            found.push(Wait { peer: peer.clone(), flow: ticket.flow, awaited: Awaited::Credit(ticket.number) });
        }
    }
}

fn begin_search(messenger: &Messenger, flow: &InFlow) {
    let serial = messenger.credit_pool.searches.fetch_add(1, Relaxed) + 1;
    let trail = SearchPath {
        origin: flow.name(messenger),
        serial,
        paused_with: None,
        actors: vec![flow.mailbox.title(messenger)],
    };
    let causes = causes(messenger, flow, &Want { credit: true, ..Want::default() }, &trail);
    if causes.pause.is_some() {
        let (trail, mut waits) = (SearchPath { paused_with: causes.pause, ..trail.clone() }, Vec::new());
        visit_pause(&mut flow.mailbox.state.lock(), &trail, &mut waits);
        pass_on(&trail, waits);
    }
    pass_on(&trail, causes.waits);
}

pub(crate) fn follow_search(messenger: &Messenger, peer: &Peer, priority: Priority, search: CycleSearch) {
    let CycleSearch { mut trail, actor, credit, asks, waits_for_flush } = search;
    let Some(flow) = peer.inbound.flow(actor, priority) else { return };
    let want = Want { credit: credit > 0, asks: asks.into_iter().collect(), flush: waits_for_flush };
    let mut causes = causes(messenger, &flow, &want, &trail);
    if flow.name(messenger) == trail.origin && (want.credit || causes.is_held_back) {
        return give_way(messenger, &flow, &trail, credit as usize);
    }
    // An actor with less to send finds this cycle too, and is the one to give way.
    if causes.pause.is_some() && causes.pause >= trail.paused_with {
        visit_pause(&mut flow.mailbox.state.lock(), &trail, &mut causes.waits);
    }
    match trail.actors.len() {
        ..NAMED => trail.actors.push(flow.mailbox.title(messenger)),
        NAMED => trail.actors.push("…".into()),
        _ => {}
    }
    pass_on(&trail, causes.waits);
}

/// Sends a search to each actor that is waited for. It goes behind the messages, so it finds them there.
fn pass_on(trail: &SearchPath, waits: Vec<Wait>) {
    let mut by_flow = BTreeMap::<_, Vec<_>>::new();
    for wait in waits {
        by_flow.entry((wait.peer.id, wait.flow.0, wait.flow.1 as u8)).or_default().push(wait);
    }
    for waits in by_flow.values().flat_map(|waits| waits.chunks(ASKS_PER_SEARCH)) {
        let Wait { peer, flow: flow @ (actor, priority), .. } = &waits[0];
        let (mut last_ticket, mut tokens, mut asks) = (0, FxHashSet::default(), Vec::new());
        for wait in waits {
            match wait.awaited {
                Awaited::Credit(ticket) => last_ticket = last_ticket.max(ticket),
                Awaited::Reply(token) => asks.push(token),
                Awaited::Flush(token) => _ = tokens.insert(token),
            }
        }
        let waits_for_flush = !tokens.is_empty();
        tokens.extend(&asks);
        let credit = peer.outbox.lock().credit_needed(*flow, last_ticket, &tokens) as u64;
        let search = CycleSearch { trail: trail.clone(), actor: *actor, credit, asks, waits_for_flush };
        peer.control(*priority, &Control::Search(search));
    }
}

fn give_way(messenger: &Messenger, flow: &Arc<InFlow>, trail: &SearchPath, credit: usize) {
    if trail.serial < flow.watch.fresh_from.load(Relaxed) {
        return;
    }
    flow.watch.fresh_from.store(messenger.credit_pool.searches.load(Relaxed) + 1, Relaxed);
    flow.watch.gave_way.store(true, Relaxed);
    let cycle = format!("{} → {}", trail.actors.join(" → "), flow.mailbox.title(messenger));
    tracing::debug!(cycle, "ending a deadlock");
    let mut state = flow.mailbox.state.lock();
    let held =
        state.letters.held_back_of(flow.source()).map(|held| held.iter().map(Letter::handler_cost).sum::<usize>());
    if trail.paused_with.is_some() {
        state.pause.give_pass(flow.source(), credit + FLOW_CREDIT.0);
        state.pause.cycle = Some(cycle);
        state.wake();
    } else if let Some(cost) = held.filter(|_| flow.handlers.is_over()) {
        let fits = flow.handlers.overdraw(cost + DEADLOCK_SLACK);
        let refused = if fits { None } else { state.letters.take_held(flow.source(), Letter::is_flush) };
        state.wake();
        drop(state);
        for mut letter in refused.into_iter().flatten() {
            letter.refuse(Refusal::Deadlock(cycle.clone()));
        }
    } else {
        drop(state);
        if credit > 0 && !flow.overdraw(credit) {
            flow.peer.control(flow.priority, &Control::Deadlock { actor: flow.mailbox.id, cycle });
        }
    }
}

impl Mailbox {
    /// The actor's name and rank, as errors give them.
    pub(super) fn title(&self, messenger: &Messenger) -> String {
        format!("actor {:?} on rank {}", self.name, messenger.id().0)
    }
}
