//! Tries to make a call by [replaying](super::replay) an earlier one with the same arguments.
//!
//! If there is no such replay, or it stops early, the caller gets a [`Remainder`] and hands that to the engine.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use conga_core::{Error, Result, Signature};
use conga_transport::turns::Turn;
use parking_lot::MutexGuard;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::engine::Engine;
use super::planner::remember;
use super::replay::{Reached, Replay, ReplayContext};
use super::run::Backend;
use super::{Algorithm, Call, Group, Options, OwnOp, Request};

const MOST_REPLAYS: usize = 256;
/// Replays never yield by themselves. They let the thread's other tasks run once their calls and KiB add up to this,
/// which takes about 20 µs.
const TURN: usize = 64;

/// The arguments that decide a call's steps. Calls that agree in them can share a replay.
pub struct ReplayKey<'a> {
    key: Key,
    counts: [&'a [usize]; 2],
    own: Option<&'a OwnOp>,
}

impl<'a> ReplayKey<'a> {
    /// `counts` are each rank's in the input and in the output, and are empty unless the call takes counts. `own` is
    /// the user's own operation, whose digest is part of `words`.
    #[inline(always)]
    pub fn new([a, b, c]: [u64; 3], counts: [&'a [usize]; 2], own: Option<&'a OwnOp>, options: &Options) -> Self {
        let settings = options.priority.map_or(0, |class| class as u64 + 1) << 1 | u64::from(options.reproducible);
        let settings = settings | if counts[0].is_empty() { 0 } else { FxBuildHasher.hash_one(counts) << 8 };
        Self { key: Key(a, b, c, settings, options.algorithm.as_ref().map_or(0, Algorithm::id)), counts, own }
    }
}

/// Identifies a replay by a call's arguments, a hash of its counts, and its options.
///
/// It is hashed and compared a word at a time, since the words were just written and wider loads would stall.
#[derive(Clone, Copy, Eq)]
struct Key(u64, u64, u64, u64, u64);

impl PartialEq for Key {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        (self.0 ^ other.0) | (self.1 ^ other.1) | (self.2 ^ other.2) | (self.3 ^ other.3) | (self.4 ^ other.4) == 0
    }
}

impl Hash for Key {
    #[inline(always)]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let Self(a, b, c, d, e) = *self;
        hasher.write_u64((a ^ b.rotate_left(13)) ^ (c.rotate_left(26) ^ d.rotate_left(39)) ^ e.rotate_left(52));
    }
}

#[derive(Clone)]
enum CachedReplay {
    /// A call with these counts was made once. They may never recur, so the replay is recorded only on the second call.
    SeenOnce,
    Impossible,
    Ready(Arc<Replay>),
}

#[derive(Default)]
pub(super) struct Replays {
    known: FxHashMap<Key, CachedReplay>,
    scratch: Vec<u64>,
    since_turn: usize,
}

pub enum Attempt<'a> {
    /// The call is complete. The caller must yield as the [`Turn`] says before it goes on.
    Finished(Turn),
    Unfinished(Remainder<'a>),
}

/// The part of a call that no replay has made. If a replay began the call, this holds the group's lock, so that no
/// other call comes between.
pub struct Remainder<'a> {
    group: &'a Arc<Group>,
    begun: Option<(MutexGuard<'a, Engine>, Reached)>,
    /// Set if the call is to be recorded as a replay, with its key and its counts.
    key: Option<Box<(Key, [Vec<usize>; 2])>>,
}

impl Group {
    pub fn attempt<'a>(
        self: &'a Arc<Self>,
        ReplayKey { key, counts, own }: &ReplayKey<'_>,
        input: &[u8],
        output: &mut [u8],
    ) -> Attempt<'a> {
        let (worker, is_varied) = (&*self.worker, !counts[0].is_empty());
        let mut guard = self.engine.lock();
        if !guard.is_idle() {
            return Attempt::Unfinished(self.without_replay());
        }
        let Engine { members, exchange, replays, ledger, calls, current, .. } = &mut *guard;
        let (number, group) = (*calls + 1, members.id_at(members.me));
        let replay = match replays.known.get(key) {
            Some(CachedReplay::Ready(replay))
                if replay.counts[0].len() == counts[0].len() && (!is_varied || replay.counts == *counts) =>
            {
                replay
            }
            Some(CachedReplay::Ready(_) | CachedReplay::Impossible) => {
                return Attempt::Unfinished(self.without_replay());
            }
            None if is_varied => {
                remember(&mut replays.known, MOST_REPLAYS, *key, CachedReplay::SeenOnce);
                return Attempt::Unfinished(self.without_replay());
            }
            None | Some(CachedReplay::SeenOnce) => {
                let key = Some(Box::new((*key, counts.map(Vec::from))));
                return Attempt::Unfinished(Remainder { group: self, begun: None, key });
            }
        };
        let (scratch, reached) = (bytemuck::cast_slice_mut(&mut replays.scratch), Reached::default());
        replays.since_turn += 1 + (input.len().max(output.len()) >> 10);
        let mut context = ReplayContext { exchange, group, number, own: *own, input, output, scratch, reached };
        // Send first, so that the bookkeeping below overlaps with the pieces' flight.
        replay.lead(&mut context);
        self.enter(replay.call.collective, number, number);
        ledger.advance(number);
        let is_long = replays.since_turn >= TURN;
        let (turn, agrees) = (worker.turn_due(is_long), ledger.observe(number, members.my_node(), replay.call));
        if agrees.is_err() || replay.play(&mut context, &mut worker.ring_reader()).is_none() {
            let reached = context.reached;
            return Attempt::Unfinished(Remainder { group: self, begun: Some((guard, reached)), key: None });
        }
        (*calls, *current) = (number, number);
        if is_long {
            replays.since_turn = 0;
        }
        drop(guard);
        worker.flush();
        Attempt::Finished(turn)
    }

    /// Leaves the whole call to the engine.
    #[inline]
    pub fn without_replay<'a>(self: &'a Arc<Self>) -> Remainder<'a> {
        Remainder { group: self, begun: None, key: None }
    }
}

impl Remainder<'_> {
    pub fn run(mut self, (call, request): (Signature, Result<Request>), options: &Options) -> Result<Call> {
        let (group, begun) = (self.group, self.begun.take());
        let (mut engine, reached) = begun.map_or_else(|| (group.engine.lock(), None), |(lock, to)| (lock, Some(to)));
        group.enter(call.collective, engine.calls + 1, engine.calls + 1);
        let number = engine.call(&group.services, call, request, options, None);
        match (&number, reached, self.key.take()) {
            (Ok(number), Some(Reached { failure: Some(failure), .. }), _) => engine.fail(*number, *failure),
            (Ok(_), Some(reached), _) => engine.resume(reached),
            (Ok(_), None, Some(key)) => engine.learn(*key),
            _ => {}
        }
        group.advance_after_call(engine, number)
    }
}

impl Drop for Remainder<'_> {
    /// Fails a call that a replay began and nobody finished. Pieces have gone out under its number, so no other call
    /// may use that.
    #[inline]
    fn drop(&mut self) {
        if let Some((engine, _)) = &mut self.begun {
            engine.calls += 1;
            let number = engine.calls;
            engine.fail(number, Error::invalid("a buffer's `memory` panicked"));
        }
    }
}

impl Engine {
    /// Makes a replay of the call that was just queued.
    #[cold]
    fn learn(&mut self, (key, counts): (Key, [Vec<usize>; 2])) {
        let Some(run) = self.queue.back() else { return };
        if run.partners().into_iter().any(|rank| self.exchange.pair(rank).peer.table().is_none()) {
            return;
        }
        let replay = Replay::of(run, &mut self.exchange, counts);
        let Replays { known, scratch, .. } = &mut self.replays;
        scratch.resize(scratch.len().max(replay.as_ref().map_or(0, |replay| replay.scratch_bytes.div_ceil(8))), 0);
        remember(
            known,
            MOST_REPLAYS,
            key,
            replay.map_or(CachedReplay::Impossible, |replay| CachedReplay::Ready(replay.into())),
        );
    }

    /// Starts the only queued call from where its replay stopped.
    fn resume(&mut self, reached: Reached) {
        if !self.begin() {
            return;
        }
        let run = &mut *self.queue[0];
        let channel = &mut run.channels[0];
        (channel.sends, channel.folds_begun, channel.folds_done) = (reached.sends, reached.folds, reached.folds);
        if let (Backend::Host(host), 1..) = (&mut run.backend, reached.folds)
            && let Some(scratch) = host.scratch.as_deref_mut()
        {
            scratch.copy_from_slice(&bytemuck::cast_slice(&self.replays.scratch)[..scratch.len()]);
        }
        // Work out the scratch chunks' lengths even if there is no scratch memory, or they would still be the last
        // call's.
        for fold in &run.plan.folds[..reached.folds] {
            run.layout.fold_len(fold, &mut channel.scratch_lens);
        }
    }
}
