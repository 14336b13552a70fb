//! Cuts a byte stream into frames.

use bytes::Bytes;

use super::archive::AlignedBuffer;
use super::{HEADER_BYTES, Header};
use crate::Result;
use crate::limits::Limits;

#[derive(Debug)]
pub struct Decoder {
    limits: Limits,
    header: [u8; HEADER_BYTES],
    header_len: usize,
    frame: Option<(Header, AlignedBuffer)>,
}

impl Decoder {
    pub fn new(limits: Limits) -> Self {
        Self { limits, header: [0; HEADER_BYTES], header_len: 0, frame: None }
    }

    /// Takes bytes from the front of `input` until a frame is whole, or `input` is empty. Bodies are aligned.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<(Header, Bytes)>> {
        let (header, body) = match &mut self.frame {
            Some(frame) => frame,
            None => {
                let part = take(input, HEADER_BYTES - self.header_len);
                self.header[self.header_len..][..part.len()].copy_from_slice(part);
                self.header_len += part.len();
                if self.header_len < HEADER_BYTES {
                    return Ok(None);
                }
                self.header_len = 0;
                let header = Header::parse(&self.header, &self.limits)?;
                self.frame.insert((header, AlignedBuffer::new(header.len as usize)))
            }
        };
        body.extend(take(input, header.len as usize - body.len()));
        let whole = self.frame.take_if(|(header, body)| body.len() == header.len as usize);
        Ok(whole.map(|(header, body)| (header, body.freeze())))
    }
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
    use crate::wire::{Control, Kind, Membership, Priority, decode};

    fn header(len: usize) -> Header {
        Header { len: len as u32, epoch: 7, sequence: 8, trace: 9, ..Header::new(Kind::Ask, Priority::Bulk, 1, 2, 3) }
    }

    #[test]
    fn frames_survive_any_cutting() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut body = |_| (0..random.usize(..200)).map(|_| random.u8(..)).collect::<Bytes>();
            let frames: Vec<_> = (0..20).map(&mut body).map(|body| (header(body.len()), body)).collect();
            let stream: Vec<u8> =
                frames.iter().flat_map(|(head, body)| [&head.to_bytes(), &body[..]].concat()).collect();
            let (mut decoder, mut decoded) = (Decoder::new(Limits::default()), Vec::new());
            for mut input in stream.chunks(random.usize(1..300)) {
                while let Some(frame) = decoder.next(&mut input).unwrap() {
                    assert!(frame.1.is_empty() || frame.1.as_ptr().addr().is_multiple_of(16));
                    decoded.push(frame);
                }
            }
            assert_eq!(decoded, frames, "seed {seed}");
        }
    }

    #[test]
    fn an_oversized_frame_is_refused_at_its_header() {
        let result = Decoder::new(Limits::default()).next(&mut &header(3 << 30).to_bytes()[..]);
        assert!(matches!(result, Err(Error::Limit { limit: "CONGA_MAX_MESSAGE", .. })));
    }

    #[test]
    fn noise_gives_typed_errors() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..5000 {
            let top = random.u8(1..);
            let noise: Vec<u8> = (0..random.usize(..200)).map(|_| random.u8(..=top)).collect();
            let frame = Decoder::new(Limits::default()).next(&mut &noise[..]).err();
            for error in [frame, decode::<Control>(&noise).err(), decode::<Membership>(&noise).err()].iter().flatten() {
                assert!(matches!(error, Error::Malformed { .. } | Error::Limit { .. }));
                refused += 1;
            }
        }
        assert!(refused > 10_000);
    }
}
