//! Peers that break the protocol.

use std::net::UdpSocket;

use conga_core::wire::{Header, Kind, PieceId, Priority, Protocol, TransferMode};
use conga_core::{Collective, DataType, Departure, Error, Signature};
use conga_transport::Body;
use conga_transport::lanes::quic::endpoint;

use crate::Runtime;
use crate::testing::{job, settings};
use conga_core::selection::Lane;

#[test]
fn another_protocol_version_is_a_typed_error() {
    let (settings, _port) = settings(2, Lane::Quic);
    let mut newer = Protocol::current();
    newer.0[4] += 1;
    let newer_rank = async {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let endpoint = endpoint::open(socket, &settings.key).unwrap();
        let connection = endpoint::connect(&endpoint, settings.root.parse().unwrap()).await.unwrap();
        let (mut send, mut receive) = connection.open_bi().await.unwrap();
        send.write_all(&newer.0).await.unwrap();
        let mut answer = Protocol([0; 8]);
        receive.read_exact(&mut answer.0).await.unwrap();
        assert_eq!(answer, Protocol::current());
        connection.closed().await;
    };
    let (root, ()) =
        actix::System::new().block_on(async { tokio::join!(Runtime::start(settings.clone()), newer_rank) });
    let expected = format!("{} (rkyv: little-endian", newer.0[4]);
    assert!(matches!(root, Err(Error::Version { theirs, .. }) if theirs.starts_with(&expected)));
}

/// Rank 1 sends one frame. Returns what each rank then says of the other.
fn after_frame(lane: Lane, header: Header, body: &[u8]) -> Vec<String> {
    job(2, lane, async |node| {
        let other = node.peer(1 - node.id().index()).unwrap();
        if node.id().0 == 1 {
            other.send(header, Body::Borrowed(body));
        }
        match other.lookup("nobody").await {
            Err(Error::RankLost { how: Departure::Unreachable(why), .. }) => why,
            other => panic!("{other:?}"),
        }
    })
}

#[test]
fn a_malformed_or_oversized_frame_ends_the_link_with_its_cause() {
    let header = |kind, token| Header::new(kind, Priority::Critical, 0, 0, token);
    let frames = [
        (header(Kind::Control, 0), vec![0xff; 90], "malformed"),
        (header(Kind::Piece, u64::MAX), vec![], "malformed"),
        (header(Kind::Taken, 99), vec![], "no channel 99"),
        (header(Kind::Control, 0), vec![0; 17 << 20], "over the limit"),
    ];
    for lane in [Lane::Shm, Lane::Quic] {
        for (header, body, cause) in &frames {
            let said = after_frame(lane, *header, body);
            assert!(said.iter().all(|why| why.contains(cause)), "over {lane}: {said:?}");
        }
    }
}

#[test]
fn an_address_from_the_network_is_refused() {
    let call = Signature::new(Collective::AllReduce, DataType::U8, 16);
    let mode = TransferMode::HeapLoan;
    let id = PieceId { group: 0, number: 1, call, channel: 0, mode, confirm: true, refunds: false };
    let said = after_frame(Lane::Quic, id.header(Priority::Critical), &[1; 16]);
    assert!(said[0].contains("an address came over the network"), "{said:?}");
}
