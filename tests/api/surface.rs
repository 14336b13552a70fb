//! Promises of the API that its listing, docs/api.txt, cannot show.

use std::io::ErrorKind;
use std::path::Path;

use conga::prelude::*;
use conga::protocols::{CompressedAllReduce, Gossip, QuorumAllReduce};
use conga::window::{ExclusiveGuard, Inlet, Locked};
use conga::{Collective, Config, Device, Error, Lane, Revocation, Spawn};

fn is_send(_: impl Future + Send) {}

#[expect(dead_code, reason = "it only has to compile")]
fn every_async_fn_is_send<A: Spawn<Arguments: Sync>>(
    (rank, mut group, device, arguments): (Rank, Group, Device, A::Arguments),
    (window, mut guard, mut inlet): (Window<u8, Locked>, ExclusiveGuard<u8>, Inlet<u8>),
    (mut compressed, mut quorum, gossip): (CompressedAllReduce, QuorumAllReduce, Gossip),
) {
    is_send(Rank::start());
    is_send(Config::new().start());
    is_send(Config::new().start_local(1));
    is_send(rank.lookup::<A>(0, ""));
    is_send(rank.spawn_on::<A>(0, "", &arguments));
    is_send(rank.lookup_or_spawn::<A>(0, "", &arguments));
    is_send(rank.device());
    is_send(rank.device_at(0));
    is_send(device.alloc::<u8>(1));
    is_send(group.spawn_on_all::<A>("", &arguments));
    is_send(group.lookup_all::<A>(""));
    is_send(group.subgroup_among(&[0], ""));
    is_send(group.commit(async |group| group.barrier().await));
    is_send(group.grow());
    is_send(group.window::<u8>("", 1).open_on(&device));
    is_send(window.part(0));
    is_send(window.regions_at(0));
    is_send(window.fence());
    is_send(window.lock(0));
    is_send(window.lock_shared(0));
    is_send(guard.slice_mut());
    is_send(inlet.flush());
    is_send(compressed.all_reduce(Vec::new()));
    is_send(compressed.residual());
    is_send(quorum.all_reduce(Vec::new()));
    is_send(gossip.add(Vec::new()));
    is_send(gossip.step());
}

#[test]
fn lanes_print_and_parse() {
    assert!(Lane::ALL.iter().all(|lane| lane.to_string().to_uppercase().parse() == Ok(*lane)));
    crate::assert_says("rdma".parse::<Lane>().unwrap_err(), &["not a lane", "shm, quic, tls, tcp"]);
}

#[test]
fn an_error_reads_the_same_in_debug_and_as_an_io_error() {
    let deadline = std::time::Duration::from_secs(1);
    let late = Revocation::Deadline { deadline, absent: vec![1] };
    for (error, kind) in [
        (Error::NoSuchRank { rank: 4, size: 2 }, ErrorKind::InvalidInput),
        (Error::RankLost { rank: 1, how: conga::Departure::Died }, ErrorKind::ConnectionAborted),
        (Error::Revoked { group: "world".into(), cause: late }, ErrorKind::TimedOut),
        (Error::Startup { problem: "no root".into() }, ErrorKind::Other),
    ] {
        assert_eq!(format!("{error:?}"), error.to_string());
        let converted = std::io::Error::from(error.clone());
        assert_eq!((converted.kind(), converted.to_string()), (kind, error.to_string()));
        assert_eq!(converted.downcast::<Error>().unwrap(), error);
    }
}

#[test]
fn a_mismatch_gives_both_calls() {
    let job = conga::local(2, async |rank| rank.world().all_reduce(vec![0u8; 3 + rank.id()], Sum).await);
    let Err(Error::Collective { cause: Revocation::Mismatch { ranks, calls }, .. }) = job else { panic!("{job:?}") };
    for (rank, call) in ranks.into_iter().zip(calls) {
        assert_eq!((call.collective, call.count(), call.root()), (Collective::AllReduce, Some(3 + rank), None));
    }
}

#[test]
fn blocking_calls_work_in_place_and_apart() {
    let calls = |group: conga::blocking::Group| {
        let (own, mut blocks, mut sum) = ([group.rank() as u32 + 1], vec![0; group.size()], [0]);
        blocks[group.rank()] = own[0];
        group.all_gather_in_place(&mut blocks)?;
        group.scan_into(&own, &mut sum, Sum)?;
        Ok((blocks, sum))
    };
    let results = conga::local(2, async move |rank| {
        tokio::task::spawn_blocking(move || calls(rank.world().clone().into())).await.unwrap()
    });
    assert_eq!(results, Ok(vec![(vec![1, 2], [1]), (vec![1, 2], [3])]));
}

#[test]
fn all_rust_in_the_manual_is_a_doc_test() {
    for page in Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").read_dir().unwrap().map(Result::unwrap) {
        let name = format!("include_str!(\"../docs/{}\")", page.file_name().to_string_lossy());
        let has_rust = std::fs::read_to_string(page.path()).is_ok_and(|text| text.contains("```rust"));
        assert!(!has_rust || include_str!("../../src/lib.rs").contains(&name), "src/lib.rs lacks {name}");
    }
}
