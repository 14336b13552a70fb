//! Drops every async call after 0, 1, 2, … polls, and checks that nothing is lost unless someone gets an error.

mod collectives;
mod grids;
mod groups;
mod lifetime;
mod messages;
mod protocols;
mod sends;
mod services;
mod store;
mod sweep;
mod teams;
mod windows;

use std::path::Path;

/// Calls that are skipped, and why.
const SKIPPED: [(&str, &str); 11] = [
    ("Rank::device", "it needs a GPU"),
    ("Rank::device_at", "it needs a GPU"),
    ("Device::alloc", "it needs a GPU"),
    ("Device::queue", "it needs a GPU"),
    ("StreamQueue::enqueue", "it needs a GPU"),
    ("Device::alloc_in", "it needs a GPU"),
    ("WindowBuilder::open_on", "it needs a GPU"),
    ("kill::kill", "it promises nothing if it is dropped"),
    ("cut_off::cut_off", "it promises nothing if it is dropped"),
    ("Rank::start", "it is `Config::start` with the variables of the whole process"),
    ("Group::stop_requested", "it is an allreduce that catches the signals of the whole process"),
];

/// The functions in docs/api.txt that give a future or a stream, as `Type::function`.
fn async_calls() -> Vec<String> {
    let listing = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/api.txt")).unwrap();
    let (mut calls, mut owner) = (Vec::new(), "");
    for line in listing.lines() {
        if line.starts_with("conga::") {
            owner = line.rsplit("::").next().unwrap();
        } else if ["async fn ", "-> impl Future<", "-> impl Stream<", "-> Operation<"].iter().any(|s| line.contains(s))
        {
            let name = line.split_once("fn ").unwrap().1.split(['(', '<']).next().unwrap();
            calls.push(format!("{owner}::{name}"));
        }
    }
    calls
}

#[test]
fn every_async_call_is_named() {
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("api/cancellation").read_dir().unwrap();
    let sources: String = files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    let calls = async_calls();
    assert!(calls.iter().any(|call| call == "Group::barrier"), "docs/api.txt has changed its form");
    for (call, why) in SKIPPED {
        println!("skipped {call}: {why}");
    }
    let missing: Vec<_> = calls.iter().filter(|call| !sources.contains(&format!("{call:?}"))).collect();
    assert!(missing.is_empty(), "no test drops {missing:?}");
}
