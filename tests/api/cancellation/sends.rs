//! A dropped receive leaves its send for the next. A dropped send arrives whole or not at all.

use conga::prelude::*;
use conga::{Error, Result};
use futures::TryFutureExt;
use futures::future::{try_join, try_join_all};

use super::sweep::{BOTH, Boxed, DROPPER, Trial, boxed, sweep, sweep_each};

/// Sends to rank 0, or receives from it, and gives the buffer back.
type Transfer = fn(&Group, Vec<u64>) -> Boxed<'static, Vec<u64>>;

fn halves(mut buffer: Vec<u64>) -> Vec<Vec<u64>> {
    let second = buffer.split_off(buffer.len() / 2);
    vec![buffer, second]
}

fn receive(trial: &Trial, group: &Group, from: usize) -> Boxed<'static, Vec<u64>> {
    boxed(group.recv(vec![0; trial.len], from, 0).map_ok(|(buffer, _)| buffer))
}

/// Receives until the send of seed 2, and gives whether that of seed 1 came before it.
async fn receive_second(trial: &Trial, group: &Group) -> Result<bool> {
    let has_first = match receive(trial, group, DROPPER).await {
        Ok(data) if data == trial.data(2) => return Ok(false),
        Ok(data) => {
            assert!(data == trial.data(1));
            true
        }
        Err(Error::SendCancelled { rank: DROPPER, tag: 0 }) => false,
        Err(error) => return Err(error),
    };
    assert!(receive(trial, group, DROPPER).await? == trial.data(2));
    Ok(has_first)
}

#[test]
fn send() {
    let calls: [(_, Transfer); 2] = [
        ("Group::send", |group, buffer| boxed(group.send(buffer, 0, 0))),
        ("Group::send_vectored", |group, buffer| {
            boxed(group.send_vectored(halves(buffer), 0, 0).map_ok(|b| b.concat()))
        }),
    ];
    sweep_each(&calls, BOTH, async |trial, send| {
        let groups = trial.groups().await?;
        let (sent, receiving) =
            trial.cut(|| send(&groups[DROPPER], trial.data(1)), boxed(receive_second(trial, &groups[0]))).await;
        let (_, has_first) = try_join(send(&groups[DROPPER], trial.data(2)), receiving).await?;
        // Only a send that waits for its receive is taken back.
        assert!(has_first || (sent.is_none() && trial.len > BOTH[0]));
        assert!(sent.transpose()?.is_none_or(|buffer| buffer == trial.data(1)));
        Ok(())
    });
}

#[test]
fn recv() {
    let calls: [(_, Transfer); 2] = [
        ("Group::recv", |group, buffer| boxed(group.recv(buffer, None, None).map_ok(|(buffer, _)| buffer))),
        ("Group::recv_vectored", |group, buffer| {
            boxed(group.recv_vectored(halves(buffer), 0, 0).map_ok(|(buffers, _)| buffers.concat()))
        }),
    ];
    sweep_each(&calls, BOTH, async |trial, recv| {
        let groups = trial.groups().await?;
        let sends = async { try_join_all([1, 2].map(|seed| groups[0].send(trial.data(seed), DROPPER, 0))).await };
        let (first, sending) = trial.cut(|| recv(&groups[DROPPER], vec![0; trial.len]), boxed(sends)).await;
        try_join(sending, receive_both(trial, &groups[DROPPER], first)).await.map(drop)
    });
}

/// The sends of seeds 1 and 2 come in that order, after what the dropped call gave.
async fn receive_both(trial: &Trial, group: &Group, first: Option<Result<Vec<u64>>>) -> Result<()> {
    let first = match first {
        Some(first) => first?,
        None => receive(trial, group, 0).await?,
    };
    assert!(first == trial.data(1) && receive(trial, group, 0).await? == trial.data(2));
    Ok(())
}

#[test]
fn send_recv() {
    // Either half may finish long before the other.
    for (receives_late, sends_late) in [(false, true), (true, false)] {
        sweep("Group::send_recv", BOTH, async move |trial| {
            let groups = trial.groups().await?;
            let lag = async |is_late: bool| {
                for _ in 0..3 * usize::from(is_late) {
                    trial.job.stir().await;
                }
            };
            let sends = async {
                lag(sends_late).await;
                try_join_all([1, 2].map(|seed| groups[0].send(trial.data(seed), DROPPER, 0))).await
            };
            let receives = async {
                lag(receives_late).await;
                receive_second(trial, &groups[2]).await
            };
            let own = &groups[DROPPER];
            let call = || boxed(own.send_recv(trial.data(1), 2, vec![0; trial.len], 0, 0).map_ok(|(_, got, _)| got));
            let (first, others) = trial.cut(call, boxed(try_join(sends, receives))).await;
            let has_completed = first.is_some();
            let later = try_join(receive_both(trial, own, first), own.send(trial.data(2), 2, 0));
            let ((_, has_first), _) = try_join(others, later).await?;
            assert!(has_first || !has_completed);
            Ok(())
        });
    }
}

#[test]
fn probe() {
    sweep("Group::probe", BOTH, async |trial| {
        let groups = trial.groups().await?;
        let sends = async { try_join_all([1, 2].map(|seed| groups[0].send(trial.data(seed), DROPPER, 0))).await };
        let (status, sending) = trial.cut(|| boxed(groups[DROPPER].probe(None, None)), boxed(sends)).await;
        assert!(status.transpose()?.is_none_or(|status| (status.from, status.len) == (0, trial.len)));
        try_join(sending, receive_both(trial, &groups[DROPPER], None)).await.map(drop)
    });
}
