//! A lane's bytes give the same frames however they are cut, and no frame's fields panic their readers.
#![no_main]

use conga_core::limits::Limits;
use conga_core::wire::{Control, Decoded, Decoder, Header, Kind, PieceId, ReadyToSend, decode};

fn frames(stream: &[u8], cut: usize) -> (Vec<(Header, Vec<u8>)>, bool) {
    let (mut decoder, mut frames) = (Decoder::new(Limits { message_bytes: 1 << 16, ..Limits::default() }), Vec::new());
    let mut receive = |header: &Header, body: Decoded<'_, Vec<u8>>| {
        let body = match body {
            Decoded::Small(bytes) => bytes.to_vec(),
            Decoded::Large(bytes) => bytes,
            Decoded::Lost(_) => unreachable!("there is always room"),
        };
        assert_eq!(body.len(), header.len as usize);
        frames.push((*header, body));
        Ok(())
    };
    let room = |header: &Header| Ok(vec![0; header.len as usize]);
    let is_whole = stream.chunks(cut).all(|chunk| decoder.feed(chunk, room, &mut receive).is_ok());
    (frames, is_whole)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((cut, stream)) = bytes.split_first() else { return };
    let at_once = frames(stream, usize::MAX);
    assert_eq!(frames(stream, usize::from(*cut) + 1), at_once);
    for (header, body) in at_once.0 {
        match header.kind {
            Kind::Piece => drop(PieceId::parse(&header)),
            Kind::ReadyToSend => drop(ReadyToSend::parse(&header)),
            Kind::Goodbye => drop(decode::<conga_core::Departure>(&body)),
            _ => drop(decode::<Control>(&body)),
        }
    }
});
