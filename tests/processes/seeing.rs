//! Traces and counters.

use std::collections::{BTreeMap, BTreeSet};

use conga::prelude::*;
use conga::{Config, Lane};
use metrics_util::debugging::{DebugValue, DebuggingRecorder};
use serde_json::Value;

use crate::support::*;

pub fn events(file: &std::path::Path) -> Vec<Value> {
    let trace: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    trace["traceEvents"].as_array().unwrap().clone()
}

/// Every arrow must have two ends, on the ranks that it names. Returns how long each took, in microseconds.
pub fn flights(events: &[Value]) -> Vec<f64> {
    let ends = |end: &str, rank: &str| -> BTreeMap<_, _> {
        let marked = events.iter().filter(|event| event[end] == true);
        let checked = marked.inspect(|event| assert_eq!(event["pid"], event["args"][rank].as_u64().unwrap() + 1));
        checked.map(|event| (event["bind_id"].to_string(), event["ts"].as_f64().unwrap())).collect()
    };
    let (sent, received) = (ends("flow_out", "from"), ends("flow_in", "to"));
    assert!(!sent.is_empty() && sent.keys().eq(received.keys()));
    sent.values().zip(received.values()).map(|(sent, received)| received - sent).collect()
}

#[test]
fn one_timeline_has_every_ranks_collectives_steps_handlers_and_messages() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for lane in LANES {
        let mut job = launched(3, lane, command(example("hello")));
        run(job.env("CONGA_TRACE", file.path())).succeeded();
        let events = events(file.path());
        for rank in 0..3 {
            let own = || events.iter().filter(|event| event["pid"] == rank + 1);
            let names: BTreeSet<_> =
                own().flat_map(|event| [&event["name"], &event["args"]["name"]]).filter_map(Value::as_str).collect();
            for name in [&format!("rank {rank}"), "group world", "allreduce", "Add", "send ask", "receive reply"] {
                assert!(names.contains(name), "{name} in {names:?}");
            }
            assert!(own().any(|event| event["cat"] == "step"));
            assert_eq!(
                own().filter(|event| event["ph"] == "B").count(),
                own().filter(|event| event["ph"] == "E").count()
            );
        }
        assert!(flights(&events).iter().all(|flight| *flight >= 0.0));
    }
    let mut job = launched(1, "shm", command(example("hello")));
    run(job.env("CONGA_TRACE", "/no/such/folder/trace.json")).failed_with(&["CONGA_TRACE", "/no/such/folder"]);
}

#[test]
fn a_job_that_hangs_leaves_a_timeline_that_shows_where() {
    let rank = as_rank(async |rank: Rank| match rank.id() {
        1 => rank.world().barrier().await,
        _ => std::future::pending().await,
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    let _job = Running::start(launched(2, "shm", rank()).env("CONGA_TRACE", file.path()));
    eventually("the barrier is in the file", || {
        let trace: Value = serde_json::from_slice(&std::fs::read(file.path()).unwrap()).unwrap_or_default();
        trace["traceEvents"]
            .as_array()
            .is_some_and(|events| events.iter().any(|event| event["name"] == "barrier" && event["pid"] == 2))
    });
}

#[test]
fn counters_reach_the_api_and_the_metrics_crate() {
    let job = Config::new().lanes([Lane::Quic]).measure(false).local(2, async |rank| {
        let recorder: &DebuggingRecorder = Box::leak(Box::default());
        std::mem::forget(metrics::set_default_local_recorder(recorder));
        let (bulk, _held) = (rank.world().with_priority(Priority::Bulk), rank.alloc::<u8>(1 << 20)?);
        for _ in 0..3 {
            match rank.id() {
                0 => drop(bulk.send([7u8; 1000], 1, 0).await?),
                _ => drop(bulk.recv([0u8; 1000], 0, 0).await?),
            }
        }
        rank.world().barrier().await?;
        let way = rank.traffic().into_iter().find(|way| way.priority == Priority::Bulk).unwrap();
        Ok((way, recorder.snapshotter()))
    });
    let [(sender, snapshots), (receiver, _)] = &job.unwrap()[..] else { unreachable!() };
    assert_eq!((sender.peer, sender.lane, sender.frames_sent, sender.bytes_sent), (1, Lane::Quic, 3, 3000));
    assert_eq!((receiver.peer, receiver.frames_received, receiver.bytes_received), (0, 3, 3000));
    let published = snapshots.snapshot().into_vec();
    let value = |name: &str, label: &str| {
        let fits = |key: &metrics::Key| key.name() == name && key.labels().any(|each| each.value() == label);
        published.iter().find(|(key, ..)| fits(key.key())).map(|(.., value)| value)
    };
    assert_eq!(value("conga_bytes_sent_total", "bulk"), Some(&DebugValue::Counter(3000)));
    assert_eq!(value("conga_memory_peak_bytes", "user"), Some(&DebugValue::Gauge(1_048_576.0.into())));
}
