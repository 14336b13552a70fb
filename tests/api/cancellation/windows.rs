//! A dropped operation is applied once, or its failure is reported. A dropped wait takes nothing with it.

use conga::prelude::*;
use conga::window::{DuctKind, Ducts, Locked, Operation, SharedGuard, Topology};
use conga::{Error, Result};
use futures::future::{join_all, ok, try_join, try_join_all};
use futures::{FutureExt, StreamExt, TryFutureExt};

use super::sweep::{BOTH, Boxed, DROPPER, OTHERS, SMALL, Trial, boxed, is_cancelled, is_revoked, sweep, sweep_each};

type Pointer = GlobalPtr<u64>;

/// Each rank's handle, and the dropper's pointer to rank 0's part, which holds seed 1.
async fn open(trial: &Trial, groups: &[Group]) -> Result<(Vec<Window<u64>>, Pointer)> {
    let windows =
        groups.iter().map(|group| group.window(&trial.name(), trial.len).open()).collect::<Result<Vec<_>>>()?;
    windows[0].put(windows[0].local(), &trial.data(1)).await?;
    let part = windows[DROPPER].part(0).await?;
    Ok((windows, part))
}

fn worlds(trial: &Trial) -> Vec<Group> {
    trial.job.ranks.iter().map(|rank| rank.world().clone()).collect()
}

#[derive(Clone, Copy)]
enum Effect {
    Reads,
    Writes,
    Adds,
    WritesFirst,
    AddsFirst,
}

impl Effect {
    /// Of an operation with seed 2 on seed 1.
    fn outcome(self, trial: &Trial) -> Vec<u64> {
        let (mut old, new) = (trial.data(1), trial.data(2));
        match self {
            Self::Reads => {}
            Self::Writes => old = new,
            Self::Adds => old = [0, 1, 2, 3].map(|place| old[place] + new[place]).repeat(trial.len / 4),
            Self::WritesFirst => old[0] = new[0],
            Self::AddsFirst => old[0] += new[0],
        }
        old
    }
}

/// Gives the elements that it fetched.
type Operate = fn(&Trial, &Window<u64>, Pointer) -> Boxed<'static, Vec<u64>>;

fn nothing<T>(operation: impl Future<Output = Result<T>> + 'static) -> Boxed<'static, Vec<u64>> {
    boxed(operation.map_ok(|_| Vec::new()))
}

fn one(operation: Operation<u64>) -> Boxed<'static, Vec<u64>> {
    boxed(operation.map_ok(|old| vec![old]))
}

const OF_MANY: [(&str, (Effect, Operate)); 5] = [
    ("Access::put", (Effect::Writes, |t, window, to| nothing(window.put(to, &t.data(2))))),
    ("Access::get_into", (Effect::Reads, |t, window, from| boxed(window.get_into(from, vec![0; t.len])))),
    ("Access::get_accumulate", (Effect::Adds, |t, window, at| boxed(window.get_accumulate(at, &t.data(2), Sum)))),
    ("Access::put_notify", (Effect::Writes, |t, window, to| nothing(window.put_notify(to, &t.data(2), 7)))),
    ("Operation::issue", (Effect::Adds, |t, window, to| nothing(window.accumulate(to, &t.data(2), Sum).issue()))),
];

const OF_FEW: [(&str, (Effect, Operate)); 9] = [
    ("Access::put_from", (Effect::Writes, |t, window, to| nothing(window.put_from(to, t.data(2))))),
    ("Access::put_vectored", (Effect::Writes, |t, window, to| nothing(window.put_vectored(&[(to, &t.data(2))])))),
    ("Access::get", (Effect::Reads, |_, window, from| boxed(window.get(from)))),
    ("Access::get_vectored", (Effect::Reads, |_, window, from| boxed(window.get_vectored(&[from])))),
    ("Access::accumulate", (Effect::Adds, |t, window, to| nothing(window.accumulate(to, &t.data(2), Sum)))),
    ("Access::accumulate_from", (Effect::Adds, |t, window, to| nothing(window.accumulate_from(to, t.data(2), Sum)))),
    ("Access::fetch_op", (Effect::AddsFirst, |t, window, at| one(window.fetch_op(at, t.pattern(2)[0], Sum)))),
    ("Access::swap", (Effect::WritesFirst, |t, window, at| one(window.swap(at, t.pattern(2)[0])))),
    (
        "Access::compare_swap",
        (Effect::WritesFirst, |t, window, at| one(window.compare_swap(at, t.pattern(1)[0], t.pattern(2)[0]))),
    ),
];

#[test]
fn an_operation_is_applied_once() {
    for (calls, lens) in [(&OF_MANY[..], BOTH), (&OF_FEW, SMALL)] {
        sweep_each(calls, lens, async |trial, (effect, operate)| {
            let (windows, part) = open(trial, &worlds(trial)).await?;
            let fetched = trial.cut(|| operate(trial, &windows[DROPPER], part), boxed(ok(()))).await.0;
            assert!(fetched.transpose()?.is_none_or(|fetched| trial.data(1).starts_with(&fetched)));
            windows[DROPPER].flush().await?;
            assert!(windows[0].get(windows[0].local()).await? == effect.outcome(trial));
            Ok(())
        });
    }
}

#[test]
fn an_operation_that_is_refused_is_reported_once() {
    sweep_each(&[&OF_MANY[..], &OF_FEW].concat(), SMALL, async |trial, (_, operate)| {
        let open = |name: &str| trial.dropper().window_with::<u64>(DROPPER, name, trial.len)?.open();
        let (window, another) = (open(&trial.name())?, open("another")?);
        let result = trial.cut(|| operate(trial, &window, another.local()), boxed(ok(()))).await.0;
        let errors: Vec<_> = result.map(Result::unwrap_err).into_iter().chain(window.flush().await.err()).collect();
        assert!(matches!(errors[..], [Error::Window { .. }]), "{errors:?}");
        Ok(())
    });
}

/// A call that waits for a window's operations.
type Flush = fn(&Window<u64>) -> Boxed<'_, ()>;

const FLUSH: (&str, Flush) = ("Window::flush", |window| boxed(window.flush()));
const CLOSE: (&str, Flush) = ("Window::close", |window| boxed(window.clone().close()));

#[test]
fn a_flush_leaves_the_operations_alone() {
    sweep_each(&[FLUSH, CLOSE], BOTH, async |trial, flush| {
        let (windows, part) = open(trial, &worlds(trial)).await?;
        windows[DROPPER].accumulate(part, &trial.data(2), Sum).issue().await?;
        trial.cut(|| flush(&windows[DROPPER]), boxed(ok(()))).await.0.transpose()?;
        windows[DROPPER].flush().await?;
        assert!(windows[0].get(windows[0].local()).await? == Effect::Adds.outcome(trial));
        Ok(())
    });
}

#[test]
fn an_earlier_failure_is_reported_by_the_call_or_after_it() {
    let calls = [(FLUSH.0, (FLUSH.1, false)), (CLOSE.0, (CLOSE.1, true))];
    sweep_each(&calls, SMALL, async |trial, (flush, closes)| {
        let (windows, part) = open(trial, &worlds(trial)).await?;
        windows[DROPPER].put(part, &trial.data(2)).issue().await?;
        drop(windows[DROPPER].put(part, &vec![0; trial.len + 1]));
        match trial.cut(|| flush(&windows[DROPPER]), boxed(ok(()))).await.0 {
            None if closes => trial.expect_shutdown("lie outside"),
            None => assert!(matches!(windows[DROPPER].flush().await, Err(Error::OutOfBounds { .. }))),
            Some(flushed) => assert!(matches!(flushed, Err(Error::OutOfBounds { .. }))),
        }
        Ok(())
    });
}

/// Leaves an accumulation on its way, and a failure that nobody has heard of.
async fn operate_and_fail(trial: &Trial, window: &Window<u64>, part: Pointer) -> Result<()> {
    window.accumulate(part, &trial.data(2), Sum).issue().await?;
    drop(window.put(part, &vec![0; trial.len + 1]));
    Ok(())
}

async fn check_failure(window: &Window<u64>, fenced: Option<Result<()>>) {
    let errors: Vec<_> = fenced.map(Result::unwrap_err).into_iter().chain(window.flush().await.err()).collect();
    assert!(matches!(errors[..], [Error::OutOfBounds { .. }]), "{errors:?}");
}

#[test]
fn a_groups_fence_holds_or_revokes_the_group() {
    sweep("Window::fence", BOTH, async |trial| {
        let groups = trial.groups().await?;
        let (windows, part) = open(trial, &groups).await?;
        operate_and_fail(trial, &windows[DROPPER], part).await?;
        let others = async {
            let fenced = join_all(OTHERS.map(|other| windows[other].fence())).await;
            Ok((fenced, windows[0].get(windows[0].local()).await?))
        };
        let (own, others) = trial.cut(|| boxed(windows[DROPPER].fence()), boxed(others)).await;
        let rest = async { Ok(if trial.polls() == 0 { Some(windows[DROPPER].fence().await) } else { own }) };
        let (own, (fenced, seen)) = try_join(rest, others).await?;
        let is_revoked = is_revoked(&groups).await;
        assert!(own.is_none() || !is_revoked);
        for fenced in fenced {
            let holds = seen == Effect::Adds.outcome(trial);
            assert!(fenced.map_or_else(|error| is_revoked && is_cancelled(&error), |()| holds));
        }
        check_failure(&windows[DROPPER], own).await;
        Ok(())
    });
}

#[test]
fn a_pairs_fence_counts() {
    sweep("Window::fence", BOTH, async |trial| {
        let open = |rank: usize, peer| trial.job.ranks[rank].window_with::<u64>(peer, &trial.name(), trial.len)?.open();
        let (window, theirs) = (open(DROPPER, 0)?, open(0, DROPPER)?);
        theirs.put(theirs.local(), &trial.data(1)).await?;
        let part = window.part(0).await?;
        operate_and_fail(trial, &window, part).await?;
        let others = async { theirs.fence().await.and(theirs.get(theirs.local()).await) };
        let (own, others) = trial.cut(|| boxed(window.fence()), boxed(others)).await;
        let rest = async { Ok(if trial.polls() == 0 { Some(window.fence().await) } else { own }) };
        let (own, seen) = try_join(rest, others).await?;
        assert!(seen == Effect::Adds.outcome(trial));
        check_failure(&window, own).await;
        theirs.put(theirs.part(DROPPER).await?, &trial.data(3)).issue().await?;
        let (seen, ()) = try_join(window.fence().and_then(|()| window.get(window.local())), theirs.fence()).await?;
        assert!(seen == trial.data(3));
        Ok(())
    });
}

#[test]
fn waiting_for_a_part_has_no_effect() {
    type Find = fn(&Window<u64>) -> Boxed<'_, Pointer>;
    let calls: [(_, Find); 2] = [
        ("Window::part", |window| boxed(window.part(0))),
        ("Window::regions_at", |window| boxed(window.regions_at(0).map_ok(|regions| regions[0]))),
    ];
    sweep_each(&calls, SMALL, async |trial, find| {
        let builder = |rank: usize, peer| trial.job.ranks[rank].window_with::<u64>(peer, &trial.name(), 0);
        let (window, theirs) = (builder(DROPPER, 0)?.open()?, builder(0, DROPPER)?);
        theirs.acquire(DROPPER, &trial.data(1))?;
        let (found, opening) = trial.cut(|| find(&window), boxed(async { theirs.open() })).await;
        let (_theirs, again) = (opening.await?, find(&window).await?);
        assert!(found.transpose()?.is_none_or(|found| found == again) && window.get(again).await? == trial.data(1));
        Ok(())
    });
}

#[test]
fn unread_notices_are_left_for_another_stream() {
    sweep("Window::notices", SMALL, async |trial| {
        let (windows, _) = open(trial, &worlds(trial)).await?;
        let puts = async {
            let part = windows[0].part(DROPPER).await?;
            try_join_all([1, 2].map(|tag| windows[0].put_notify(part, &[tag], tag))).await
        };
        let tags = |count| windows[DROPPER].notices().take(count).map(|notice| notice.tag).collect::<Vec<_>>();
        let (first, puts) = trial.cut(|| boxed(tags(1).map(Ok)), boxed(puts)).await;
        let first = puts.await.and(first.transpose())?.unwrap_or_default();
        assert_eq!([first.clone(), tags(2 - first.len()).await].concat(), [1, 2]);
        Ok(())
    });
}

fn open_locked(trial: &Trial) -> Result<Vec<Window<u64, Locked>>> {
    trial.job.ranks.iter().map(|rank| rank.world().window(&trial.name(), trial.len).locked().open()).collect()
}

#[test]
fn a_request_for_a_lock_gives_up_its_place() {
    type Lock = fn(&Window<u64, Locked>, Pointer) -> Boxed<'_, Boxed<'static, Vec<u64>>>;
    let calls: [(_, Lock); 2] = [
        ("Window::lock", |window, part| boxed(window.lock(0).map_ok(move |guard| boxed(guard.get(part))))),
        ("Window::lock_shared", |window, part| {
            boxed(window.lock_shared(0).map_ok(move |guard| boxed(guard.get(part))))
        }),
    ];
    sweep_each(&calls, SMALL, async |trial, lock| {
        let windows = open_locked(trial)?;
        let (holder, part, theirs) = (windows[2].lock(0).await?, windows[DROPPER].part(0).await?, windows[0].local());
        let release = async move { holder.put(theirs, &trial.data(1)).await };
        let (read, release) = trial.cut(|| lock(&windows[DROPPER], part), boxed(release)).await;
        release.await?;
        if let Some(read) = read {
            assert!(read?.await? == trial.data(1));
        }
        for window in &windows {
            assert!(window.lock(0).await?.get(theirs).await? == trial.data(1));
        }
        Ok(())
    });
}

#[test]
fn a_guards_read_leaves_the_lock_working() {
    type Get = fn(&SharedGuard<u64>, Pointer) -> Boxed<'static, Vec<u64>>;
    let calls: [(_, Get); 3] = [
        ("SharedGuard::get", |guard, part| boxed(guard.get(part))),
        ("SharedGuard::get_vectored", |guard, part| boxed(guard.get_vectored(&[part]))),
        ("SharedGuard::get_into", |guard, part| boxed(guard.get_into(part, vec![0; part.len()]))),
    ];
    sweep_each(&calls, SMALL, async |trial, get| {
        let windows = open_locked(trial)?;
        let part = windows[0].local();
        windows[0].lock(0).await?.put(part, &trial.data(1)).await?;
        let guard = windows[DROPPER].lock_shared(0).await?;
        let write = async { windows[2].lock(0).await?.put(part, &trial.data(2)).await };
        let (read, write) = trial.cut(|| get(&guard, part), boxed(write)).await;
        drop(guard);
        assert!(write.await.and(read.transpose())?.is_none_or(|read| read == trial.data(1)));
        assert!(get(&windows[DROPPER].lock_shared(0).await?, part).await? == trial.data(2));
        windows[DROPPER].flush().await
    });
}

#[test]
fn slice_mut() {
    sweep("ExclusiveGuard::slice_mut", BOTH, async |trial| {
        let windows = open_locked(trial)?;
        let mut guard = windows[DROPPER].lock(DROPPER).await?;
        guard.put(windows[DROPPER].local(), &trial.data(1)).issue().await?;
        let first = trial.cut(|| boxed(guard.slice_mut().map_ok(|slice| slice.to_vec())), boxed(ok(()))).await.0;
        assert!(first.transpose()?.is_none_or(|first| first == trial.data(1)));
        assert!(guard.slice_mut().await? == trial.data(1));
        Ok(())
    });
}

fn ducts(trial: &Trial, rank: usize) -> Boxed<'static, Ducts<u64>> {
    boxed(trial.job.ranks[rank].world().ducts(&trial.name(), DuctKind::Accumulating, &Topology::ring()))
}

#[test]
fn the_other_ducts_work_without_the_droppers_ends() {
    sweep("Group::ducts", SMALL, async |trial| {
        let others = async { try_join_all(OTHERS.map(|other| ducts(trial, other))).await };
        let (own, others) = trial.cut(|| ducts(trial, DROPPER), boxed(others)).await;
        let (own, mut others) = (own.transpose()?, others.await?);
        for inlet in &mut others[0].inlets {
            inlet.put(&5).and(inlet.flush().await)?;
        }
        assert_eq!((others[1].outlets[1].take(), others[1].outlets[0].take()), (Some(5), None));
        assert!(own.is_none_or(|mut own| own.outlets[0].take() == Some(5)));
        Ok(())
    });
}

#[test]
fn an_inlets_flush_leaves_the_values_alone() {
    sweep("Inlet::flush", SMALL, async |trial| {
        let mut all = try_join_all([0, 1, 2].map(|rank| ducts(trial, rank))).await?;
        let inlet = &mut all[DROPPER].inlets[0];
        inlet.put(&1)?;
        trial.cut(|| boxed(inlet.flush()), boxed(ok(()))).await.0.transpose()?;
        inlet.put(&2).and(inlet.flush().await)?;
        assert_eq!(all[0].outlets[1].take(), Some(3));
        Ok(())
    });
}
