//! Cuts a byte stream into frames.

use std::ops::DerefMut;

use super::{HEADER_BYTES, Header, Kind};
use crate::Result;
use crate::limits::Limits;
use crate::memory::MemoryFailure;

/// A larger body is gathered in room that the caller provides. A buffered send that has come whole needs none, since it
/// is usually copied straight to its receive.
const SMALL_BYTES: usize = 16 << 10;

/// Where a large body is gathered.
pub trait Room {
    /// Shows `write` the body's place from byte `start` on, unless the body is no longer wanted.
    fn open(&mut self, start: usize, write: &mut dyn FnMut(&mut [u8]));
}

impl<B: DerefMut<Target = [u8]>> Room for B {
    fn open(&mut self, start: usize, write: &mut dyn FnMut(&mut [u8])) {
        write(&mut self[start..]);
    }
}

/// A frame's body.
#[derive(Debug)]
pub enum Decoded<'a, R> {
    Small(&'a [u8]),
    Large(R),
    /// There was no room for it, so it was skipped.
    Lost(MemoryFailure),
}

#[derive(Debug)]
struct Partial<R> {
    header: Header,
    filled: usize,
    /// `None` for a small body.
    room: Option<Result<R, MemoryFailure>>,
}

#[derive(Debug)]
pub struct Decoder<R> {
    limits: Limits,
    /// The start of a header or of a small body that was cut.
    spill: Vec<u8>,
    frame: Option<Partial<R>>,
}

impl<R: Room> Decoder<R> {
    pub fn new(limits: Limits) -> Self {
        Self { limits, spill: Vec::new(), frame: None }
    }

    /// Whether the next byte begins a frame.
    #[inline]
    pub fn is_between_frames(&self) -> bool {
        self.frame.is_none() && self.spill.is_empty()
    }

    /// Hands every frame that `input` completes to `receive`. `room` is asked for each large body.
    pub fn feed(
        &mut self,
        mut input: &[u8],
        mut room: impl FnMut(&Header) -> Result<R, MemoryFailure>,
        mut receive: impl FnMut(&Header, Decoded<'_, R>) -> Result<()>,
    ) -> Result<()> {
        loop {
            let frame = match &mut self.frame {
                Some(frame) => frame,
                None => {
                    let Some(bytes) = gather(&mut self.spill, &mut input, HEADER_BYTES) else { return Ok(()) };
                    let header =
                        Header::parse(bytes.try_into().expect("it is whole"), &self.limits).map_err(|error| *error)?;
                    self.spill.clear();
                    let most =
                        if header.kind == Kind::ReadyToSend { SMALL_BYTES.max(input.len()) } else { SMALL_BYTES };
                    let room = (header.len as usize > most).then(|| room(&header));
                    self.frame.insert(Partial { header, filled: 0, room })
                }
            };
            let (header, len) = (frame.header, frame.header.len as usize);
            let Some(large) = &mut frame.room else {
                let Some(bytes) = gather(&mut self.spill, &mut input, len) else { return Ok(()) };
                self.frame = None;
                receive(&header, Decoded::Small(bytes))?;
                self.spill.clear();
                continue;
            };
            let part = take(&mut input, len - frame.filled);
            if let (Ok(room), [_, ..]) = (large, part) {
                room.open(frame.filled, &mut |rest| rest[..part.len()].copy_from_slice(part));
            }
            frame.filled += part.len();
            let Some(whole) = self.frame.take_if(|frame| frame.filled == len).and_then(|frame| frame.room) else {
                return Ok(());
            };
            receive(&header, whole.map_or_else(Decoded::Lost, Decoded::Large))?;
        }
    }

    /// If a large body has room that waits to be filled, lets `read` write to the front of that and say how much it
    /// wrote. Follow with `feed`.
    pub fn read_with(&mut self, mut read: impl FnMut(&mut [u8]) -> usize) {
        if let Some(Partial { room: Some(Ok(room)), filled, .. }) = &mut self.frame {
            room.open(*filled, &mut |rest| *filled += read(rest));
        }
    }
}

/// The next `len` bytes once they are all there, with no copy unless they were cut.
fn gather<'a, 'b: 'a>(spill: &'a mut Vec<u8>, input: &mut &'b [u8], len: usize) -> Option<&'a [u8]> {
    let part = take(input, len - spill.len());
    if part.len() == len {
        return Some(part);
    }
    spill.extend_from_slice(part);
    (spill.len() == len).then_some(spill)
}

fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (front, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    front
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::memory::MemoryKind;
    use crate::wire::{Control, Membership, Priority, decode};

    fn header(len: usize) -> Header {
        Header { len: len as u32, sequence: 8, acknowledged: 9, ..Header::new(Kind::Ask, Priority::Bulk, 1, 2, 3) }
    }

    fn refusal(input: &[u8]) -> Option<Error> {
        Decoder::new(Limits::default()).feed(input, |header| Ok(vec![0; header.len as usize]), |_, _| Ok(())).err()
    }

    #[test]
    fn frames_survive_any_cutting_and_one_with_no_room_is_skipped() {
        const NO_ROOM: usize = 20_001;
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut frame = |_| {
                let len = [0, NO_ROOM, random.usize(..200), random.usize(..40_000)][random.usize(..4)];
                (header(len), (0..len).map(|_| random.u8(..)).collect::<Vec<_>>())
            };
            let frames: Vec<_> = (0..20).map(&mut frame).collect();
            let stream: Vec<u8> =
                frames.iter().flat_map(|(head, body)| [&head.to_bytes(), &body[..]].concat()).collect();
            let (mut decoder, mut decoded) = (Decoder::new(Limits::default()), Vec::new());
            let lost = MemoryFailure::physical(MemoryKind::Host, NO_ROOM, None);
            for mut input in stream.chunks(random.usize(1..[300, 50_000][seed as usize % 2])) {
                if random.bool() {
                    decoder.read_with(|room| std::io::Read::read(&mut input, room).unwrap());
                }
                let room = |header: &Header| match header.len as usize {
                    NO_ROOM => Err(lost),
                    len => Ok(vec![0; len]),
                };
                let fed = decoder.feed(input, room, |header, body| {
                    decoded.push(match body {
                        Decoded::Small(body) => (*header, Some(body.to_vec())),
                        Decoded::Large(body) => (*header, Some(body)),
                        Decoded::Lost(_) => (*header, None),
                    });
                    Ok(())
                });
                fed.unwrap();
            }
            let expected =
                frames.into_iter().map(|(head, body)| (head, Some(body).filter(|body| body.len() != NO_ROOM)));
            assert!(decoded.into_iter().eq(expected), "seed {seed}");
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_at_its_header() {
        assert!(matches!(refusal(&header(3 << 30).to_bytes()), Some(Error::Limit { limit: "CONGA_MAX_MESSAGE", .. })));
    }

    #[test]
    fn noise_gives_typed_errors() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..5000 {
            let top = random.u8(1..);
            let noise: Vec<u8> = (0..random.usize(..200)).map(|_| random.u8(..=top)).collect();
            let frame = refusal(&noise);
            for error in [frame, decode::<Control>(&noise).err(), decode::<Membership>(&noise).err()].iter().flatten() {
                assert!(matches!(error, Error::Malformed { .. } | Error::Limit { .. }));
                refused += 1;
            }
        }
        assert!(refused > 10_000);
    }
}
