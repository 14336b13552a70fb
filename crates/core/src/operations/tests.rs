use std::collections::BTreeMap;
use std::sync::Arc;

use super::*;
use crate::pending::tests::Wakes;
use crate::selection::Lane;
use crate::wire::window::{PACKED_BYTES, Request, WindowId, unpack};
use crate::{DataType, Departure, ReduceOp};

type Queue = Operations<()>;

fn died() -> Error {
    Error::RankLost { rank: 1, how: Departure::Died }
}

/// The request's offset is its operation's number.
fn issue(queue: &mut Queue, verb: Verb, priority: Priority, body: &[u8]) -> Result<(u64, usize)> {
    let (op, data_type, window) = (ReduceOp::Sum, DataType::U8, WindowId::default());
    queue.issue(verb, priority, |offset, batch| {
        batch.push(&Request { verb, op, data_type, more: false, lent: false, window, shape: 0, offset, bytes: 8 }, body)
    })
}

fn call(queue: &mut Queue, verb: Verb) -> u64 {
    let (number, _) = issue(queue, verb, Priority::Realtime, &[]).unwrap();
    queue.attend(number, verb);
    number
}

fn next(queue: &mut Queue, is_quiet: bool) -> Option<Outgoing<()>> {
    let Poll::Ready(part) = queue.poll_next(is_quiet, Waker::noop()) else { return None };
    part
}

/// Takes the next part, with the body that follows it if there is one. Returns each request's operation and body, and
/// the bytes by which the backlog shrank.
fn send(queue: &mut Queue, is_quiet: bool) -> (Vec<(u64, Vec<u8>)>, usize) {
    let Some(part) = next(queue, is_quiet) else { return (Vec::new(), 0) };
    let Outgoing::Packed { bytes, .. } = part else { panic!("a body came without its request") };
    assert!(bytes.len() <= Lane::Shm.capabilities().most_inline);
    let (mut rest, mut requests, mut written) = (&bytes[..], Vec::new(), queue.written(bytes.len()));
    while !rest.is_empty() {
        let (request, len) = Request::read(&mut rest).unwrap();
        let body = unpack(&mut rest, len).unwrap().map(<[u8]>::to_vec).unwrap_or_else(|| {
            let Some(Outgoing::Body(body, _)) = next(queue, false) else { panic!("a body was held back") };
            written += queue.written(body.len());
            body.to_vec()
        });
        requests.push((request.offset, body));
    }
    (requests, written)
}

/// What a target that echoes each body, and fails every seventh operation, must make of it.
fn outcome(number: u64, body: &[u8]) -> Result<Vec<u8>> {
    if number.is_multiple_of(7) { Err(Error::invalid(number)) } else { Ok(body.to_vec()) }
}

#[test]
fn operations_go_once_and_in_order_and_each_failure_is_heard_once() {
    for seed in 0..60 {
        let (mut random, mut queue) = (fastrand::Rng::with_seed(seed), Queue::new(None));
        let (mut bodies, mut attended, mut arrived) = (vec![Vec::new()], BTreeMap::new(), VecDeque::new());
        let (mut sent, mut applied, mut backlog, mut failures) = (0, 0, 0, Vec::new());
        for step in 0.. {
            let is_ending = step > 300;
            match random.u8(if is_ending { 3..9 } else { 0..10 }) {
                0..3 => {
                    let most = [8, 500, 2 * PACKED_BYTES][random.usize(..3)];
                    let body = vec![random.u8(..); random.usize(..most)];
                    let (number, bytes) =
                        issue(&mut queue, Verb::Swap, Priority::ALL[random.usize(..3)], &body).unwrap();
                    assert_eq!(number, bodies.len() as u64);
                    queue.attend(number, Verb::Swap);
                    attended.insert(number, outcome(number, &body));
                    bodies.push(body);
                    backlog += bytes;
                }
                3..5 => {
                    let (requests, written) = send(&mut queue, sent == applied);
                    backlog -= written;
                    for (number, body) in requests {
                        sent += 1;
                        assert!(number == sent && body == bodies[sent as usize], "seed {seed}");
                        arrived.push_back((number, body));
                    }
                }
                5..7 if !arrived.is_empty() => {
                    for (number, body) in arrived.drain(..random.usize(1..=arrived.len())) {
                        match outcome(number, &body) {
                            Ok(body) => body.chunks(1000).for_each(|chunk| queue.fetched(number, chunk, false)),
                            Err(error) => failures.extend(queue.fail(number, error)),
                        }
                        applied = number;
                    }
                    queue.applied(applied).unwrap();
                }
                9 => {
                    if let Some((number, _)) = attended.pop_first() {
                        failures.extend(queue.abandon(number, Verb::Swap));
                    }
                }
                _ => attended.retain(|number, expected| {
                    let polled = queue.poll(*number, Waker::noop());
                    assert_eq!(polled.is_ready(), *number <= applied, "seed {seed}");
                    let Poll::Ready(found) = polled else { return true };
                    assert!(found == *expected, "seed {seed}");
                    failures.extend(found.err());
                    false
                }),
            }
            assert_eq!(queue.is_busy(), applied + 1 < bodies.len() as u64, "seed {seed}");
            assert!(step < 10_000, "seed {seed} is stuck");
            if is_ending && !queue.is_busy() && attended.is_empty() {
                break;
            }
        }
        let mut failed: Vec<u64> = failures.iter().map(|error| error.to_string().parse().unwrap()).collect();
        failed.sort_unstable();
        assert_eq!((failed, backlog), ((7..=applied).step_by(7).collect(), 0), "seed {seed}");
    }
}

#[test]
fn bulk_requests_wait_for_company_until_something_hurries_them() {
    let reasons: [fn(&mut Queue); 4] = [
        |queue| _ = issue(queue, Verb::Put, Priority::Realtime, &[]),
        |queue| _ = issue(queue, Verb::Put, Priority::Bulk, &[0; BATCH_BYTES]),
        |queue| _ = queue.poll_applied(1, Waker::noop()),
        |queue| _ = queue.outlive_accesses(()),
    ];
    for hurry in reasons {
        let (mut queue, (wakes, waker)) = (Queue::new(None), Wakes::new());
        issue(&mut queue, Verb::Put, Priority::Bulk, &[1]).unwrap();
        assert!(queue.poll_next(false, &waker).is_pending());
        hurry(&mut queue);
        assert_eq!((wakes.count(), send(&mut queue, false).0[0].0), (1, 1));
    }
}

#[test]
fn a_part_is_as_urgent_as_any_of_its_requests_and_costs_what_they_fetch() {
    let mut queue = Queue::new(None);
    for priority in [Priority::Bulk, Priority::Critical, Priority::Realtime] {
        issue(&mut queue, Verb::Get, priority, &[]).unwrap();
    }
    let Some(Outgoing::Packed { bytes, priority, cost }) = next(&mut queue, false) else { panic!() };
    assert_eq!((bytes.len(), priority, cost), (3 * 40, Priority::Critical, 3 * (40 + 8)));
}

#[test]
fn a_deferred_operation_ends_with_its_answer_and_holds_up_no_flush() {
    let mut queue = Queue::new(None);
    let [lock, put, fence] = [Verb::Lock, Verb::Put, Verb::Fence].map(|verb| call(&mut queue, verb));
    queue.applied(put).unwrap();
    assert_eq!((queue.has_ended(lock), queue.has_ended(put), queue.is_busy()), (false, true, false));
    queue.fetched(lock, &[3], true);
    assert_eq!(queue.fail(fence, died()), None);
    assert_eq!(
        [lock, fence].map(|number| queue.poll(number, Waker::noop())),
        [Ok(vec![3]), Err(died())].map(Poll::Ready)
    );
    assert!(queue.applied(put).is_err() && queue.applied(fence + 1).is_err());
}

#[test]
fn a_long_backlog_makes_callers_wait_and_a_longer_one_refuses_accesses() {
    let (mut queue, (wakes, waker)) = (Queue::new(None), Wakes::new());
    issue(&mut queue, Verb::Put, Priority::Bulk, &vec![0; WINDOW_BACKLOG]).unwrap();
    assert!(queue.poll_room(&waker).is_pending());
    send(&mut queue, false);
    assert_eq!((wakes.count(), queue.poll_room(&waker)), (1, Poll::Ready(())));
    queue
        .issue(Verb::Put, Priority::Bulk, |_, batch| batch.append((VecDeque::new(), WINDOW_BACKLOG_CEILING + 1)))
        .unwrap();
    assert!(matches!(issue(&mut queue, Verb::Put, Priority::Bulk, &[]), Err(Error::Limit { .. })));
    assert_eq!(issue(&mut queue, Verb::Unlock, Priority::Realtime, &[]).unwrap().0, 3);
}

#[test]
fn a_cut_fails_what_was_not_applied_and_is_a_loss_only_if_nobody_waited() {
    let (mut queue, (wakes, waker)) = (Queue::new(None), Wakes::new());
    let [done, awaited, dropped] = [(); 3].map(|()| call(&mut queue, Verb::Put));
    queue.abandon(done, Verb::Put);
    queue.applied(done).unwrap();
    assert!(queue.poll_applied(dropped, &waker).is_pending() && queue.park_writer(&waker).is_pending());
    assert_eq!((queue.cut(&died()).0, queue.written(40), wakes.count()), (3 * 40, 0, 2));
    queue.cut(&Error::ShutDown { rank: 0 });
    assert_eq!(queue.poll(awaited, &waker), Poll::Ready(Err(died())));
    assert_eq!([done, dropped].map(|last| queue.poll_applied(last, &waker)), [Ok(()), Err(died())].map(Poll::Ready));
    assert!(matches!(queue.poll_next(true, &waker), Poll::Ready(None)));
    assert_eq!(issue(&mut queue, Verb::Put, Priority::Bulk, &[]), Err(died()));
    assert_eq!(queue.unreported_loss(), None);
    assert_eq!((queue.abandon(dropped, Verb::Put), queue.unreported_loss()), (None, Some(&died())));
    queue.note_reported();
    assert_eq!(queue.unreported_loss(), None);
}

#[test]
fn a_value_outlives_the_accesses_before_it_unless_the_target_is_dead() {
    let (mut queue, value) = (Queue::new(None), Arc::new(()));
    let kept = || Arc::strong_count(&value) - 1;
    call(&mut queue, Verb::Notify);
    assert!(queue.outlive_accesses(value.clone()).is_some());
    let [first, _] = [(); 2].map(|()| (call(&mut queue, Verb::Get), queue.outlive_accesses(value.clone())).0);
    queue.applied(first).unwrap();
    queue.cut(&died());
    assert_eq!(kept(), 1);
    queue.target_died();
    assert!(queue.outlive_accesses(value.clone()).is_some() && kept() == 0);

    let mut silent = Queue::new(None);
    call(&mut silent, Verb::Get);
    silent.outlive_accesses(value.clone());
    drop(silent);
    assert_eq!(kept(), 1);
}

#[test]
fn a_rank_that_is_left_out_is_no_loss_and_hides_no_other() {
    let other = Error::RankLost { rank: 2, how: Departure::Died };
    for (failures, expected) in [(vec![died()], Ok(())), (vec![died(), other.clone()], Err(other))] {
        let mut unreported = Unreported::default();
        unreported.left_out.insert(1);
        unreported.by_target.insert(crate::NodeId(1), died());
        failures.into_iter().for_each(|failure| unreported.keep(failure));
        assert_eq!([(); 2].map(|()| unreported.report()), [expected, Ok(())]);
    }
}
