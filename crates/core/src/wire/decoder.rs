//! Cuts a byte stream into frames.

use std::ops::DerefMut;

use super::{HEADER_BYTES, Header};
use crate::Result;
use crate::limits::Limits;
use crate::memory::MemoryFailure;

/// A larger body is gathered in room that the caller provides.
const SMALL_BYTES: usize = 16 << 10;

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

impl<R: DerefMut<Target = [u8]>> Decoder<R> {
    pub fn new(limits: Limits) -> Self {
        Self { limits, spill: Vec::new(), frame: None }
    }

    /// Hands every frame that `input` completes to `receive`. `room` is asked for a large body's length.
    pub fn feed(
        &mut self,
        mut input: &[u8],
        mut room: impl FnMut(usize) -> Result<R, MemoryFailure>,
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
                    let room = (header.len as usize > SMALL_BYTES).then(|| room(header.len as usize));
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
            if let Ok(room) = large {
                room[frame.filled..][..part.len()].copy_from_slice(part);
            }
            frame.filled += part.len();
            let Some(whole) = self.frame.take_if(|frame| frame.filled == len).and_then(|frame| frame.room) else {
                return Ok(());
            };
            receive(&header, whole.map_or_else(Decoded::Lost, Decoded::Large))?;
        }
    }

    /// The rest of a large body, for reading straight into. Follow with [`filled`](Self::filled) and `feed`.
    pub fn unfilled(&mut self) -> &mut [u8] {
        match &mut self.frame {
            Some(Partial { room: Some(Ok(room)), filled, .. }) => &mut room[*filled..],
            _ => &mut [],
        }
    }

    pub fn filled(&mut self, bytes: usize) {
        self.frame.iter_mut().for_each(|frame| frame.filled += bytes);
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
    use crate::wire::{Control, Kind, Membership, Priority, decode};

    fn header(len: usize) -> Header {
        Header { len: len as u32, sequence: 8, acknowledged: 9, ..Header::new(Kind::Ask, Priority::Bulk, 1, 2, 3) }
    }

    fn refusal(input: &[u8]) -> Option<Error> {
        Decoder::new(Limits::default()).feed(input, |len| Ok(vec![0; len]), |_, _| Ok(())).err()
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
                let direct = if random.bool() { decoder.unfilled() } else { &mut [] };
                let part = take(&mut input, direct.len());
                direct[..part.len()].copy_from_slice(part);
                decoder.filled(part.len());
                let room = |len| if len == NO_ROOM { Err(lost) } else { Ok(vec![0; len]) };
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
