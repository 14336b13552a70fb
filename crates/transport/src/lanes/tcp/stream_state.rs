//! One TCP connection's unsent bytes, and its cipher if it has one.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::task::Waker;

use conga_core::selection::Protocol;
use conga_core::wire::{HEADER_BYTES, Header, Kind};
use smallvec::SmallVec;

use super::no_sigpipe::send_vectored;
use crate::Body;
use crate::lanes::batch::Batch;
use crate::memory::RankMemory;

/// The bytes that are written before other work gets a turn. With TLS's headers they just fit two of the segments that
/// the kernel makes, each of which has a fixed cost. The peer decrypts them while this rank encrypts the next.
const TURN_BYTES: usize = 130_000;
/// Without encryption and with no urgent messages about, a whole piece of a call's buffer is written or read at once.
const LONG_TURN_BYTES: usize = 4 * TURN_BYTES;
/// A write takes this much more rather than leave it for another. Round lengths then need no write for their ends.
pub(super) const SLACK_BYTES: usize = 12 << 10;
const MOST_PARTS: usize = 64;
/// Up to this, joining the parts costs less than the kernel takes to gather them.
const JOINED_BYTES: usize = 1024;

pub(super) fn turn_bytes(is_long: bool) -> usize {
    if is_long { LONG_TURN_BYTES } else { TURN_BYTES }
}

/// Whether the kernel would be slow to copy `body`, if it came right after its header.
///
/// An idle socket begins a new page. AMD's Zen 3 copies sixteen times more slowly to a place that lies 1 to 31 bytes
/// further into a page than the source, and glibc puts every large allocation 16 bytes into one.
#[inline]
fn needs_padding(body: &[u8]) -> bool {
    body.len() > JOINED_BYTES && (1..32).contains(&(HEADER_BYTES.wrapping_sub(body.as_ptr().addr()) % 4096))
}

struct Raw<'a>(&'a TcpStream);

impl Write for Raw<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if parts.iter().map(|part| part.len()).sum::<usize>() > JOINED_BYTES {
            return send_vectored(self.0, parts);
        }
        let mut joined = SmallVec::<[u8; JOINED_BYTES]>::new();
        parts.iter().for_each(|part| joined.extend_from_slice(part));
        self.write(&joined)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) struct StreamState {
    tls: Option<Box<rustls::Connection>>,
    pub batch: Batch,
    /// A small frame was written in this pass, so the next ones are batched.
    pub corked: bool,
    /// The last frame may be written in long turns.
    pub is_unhurried: bool,
    pub waker: Option<Waker>,
    pub closed: bool,
}

impl StreamState {
    pub fn new(mut tls: Option<Box<rustls::Connection>>, memory: Arc<RankMemory>) -> Self {
        if let Some(tls) = &mut tls {
            tls.set_buffer_limit(None);
        }
        Self { tls, batch: Batch::new(memory), corked: false, is_unhurried: false, waker: None, closed: false }
    }

    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    fn write_turn(&self) -> usize {
        turn_bytes(self.is_unhurried && !self.is_encrypted())
    }

    #[inline]
    pub fn is_flushed(&self) -> bool {
        self.batch.is_empty() && !self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    pub fn send(&mut self, socket: &TcpStream, header: &Header, body: Body<'_>, protocol: Protocol) {
        let at_once = match protocol {
            Protocol::Inline => !std::mem::replace(&mut self.corked, true) && self.is_flushed(),
            Protocol::Streamed => self.is_flushed(),
            _ => self.flush(socket).is_ok() && self.is_flushed(),
        };
        let mut sent = 0;
        if at_once {
            let (parts, turn) = (body.parts(), self.write_turn());
            let is_padded = !self.is_encrypted() && parts.first().is_some_and(|first| needs_padding(first));
            let padding = Header::new(Kind::Padding, header.priority, 0, 0, 0);
            let heads = [padding.to_bytes(), header.to_bytes()];
            let heads = heads[usize::from(!is_padded)..].as_flattened();
            // An error is ignored here, since the connection's task will get it again.
            let _ = write(&mut self.tls, socket, std::iter::once(heads).chain(parts), turn, &mut sent);
            if is_padded {
                self.batch.push(&padding, Body::EMPTY, protocol, sent);
                sent = sent.saturating_sub(HEADER_BYTES);
            }
        }
        self.batch.push(header, body, protocol, sent);
    }

    /// Writes for one turn.
    pub fn flush(&mut self, socket: &TcpStream) -> io::Result<()> {
        let (turn, chunks, mut sent) = (self.write_turn(), self.batch.chunks(), 0);
        let result = write(&mut self.tls, socket, chunks.iter().map(|chunk| &chunk[..]), turn, &mut sent);
        self.batch.advance(sent);
        result
    }

    /// Decrypts from the front of `input` until that is used up or `into` is full. Returns how much came out.
    pub fn decrypt(&mut self, input: &mut &[u8], into: &mut [u8]) -> io::Result<usize> {
        let (tls, mut len) = (self.tls.as_mut().expect("it is encrypted"), 0);
        loop {
            match tls.reader().read(&mut into[len..]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => len += read?,
            }
            if len == into.len() || input.is_empty() {
                return Ok(len);
            } else if tls.read_tls(input)? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            tls.process_new_packets().map_err(io::Error::other)?;
        }
    }
}

/// Writes about `turn` bytes from the front of `parts`, and counts in `sent` what was taken.
fn write<'a>(
    tls: &mut Option<Box<rustls::Connection>>,
    socket: &TcpStream,
    parts: impl Iterator<Item = &'a [u8]>,
    turn: usize,
    sent: &mut usize,
) -> io::Result<()> {
    let mut parts: SmallVec<[_; 8]> = parts.take(MOST_PARTS).map(IoSlice::new).collect();
    let mut parts = &mut parts[..];
    loop {
        while let Some(tls) = tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut Raw(socket))?;
        }
        if parts.is_empty() || *sent >= turn {
            return Ok(());
        }
        let left = parts.iter().map(|part| part.len()).sum::<usize>();
        let room = turn - *sent;
        let mut room = if left <= room + SLACK_BYTES { left } else { room };
        let front = parts.iter().map_while(|part| {
            let len = (room > 0).then(|| part.len().min(room))?;
            room -= len;
            Some(IoSlice::new(&part[..len]))
        });
        let front: SmallVec<[_; 8]> = front.collect();
        let taken = match tls {
            Some(tls) => tls.writer().write_vectored(&front)?,
            None => Raw(socket).write_vectored(&front)?,
        };
        drop(front);
        *sent += taken;
        IoSlice::advance_slices(&mut parts, taken);
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use conga_core::wire::Priority;

    use super::*;
    use crate::Settings;

    #[test]
    fn padding_comes_once_and_whole_even_if_the_socket_is_full() {
        let bytes: Vec<u8> = (0..20_000u32).map(|index| (index % 251) as u8).collect();
        let header = Header { len: 5001, ..Header::new(Kind::Piece, Priority::Bulk, 1, 2, 3) };
        let padding = Header::new(Kind::Padding, Priority::Bulk, 0, 0, 0).to_bytes();
        for (offset, paddings) in [(8, 0), (9, 1), (16, 1), (39, 1), (40, 0), (2048, 0)] {
            for is_full in [false, true] {
                let listener = TcpListener::bind("127.0.0.1:0").unwrap();
                let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                let mut peer = listener.accept().unwrap().0;
                socket.set_nonblocking(true).unwrap();
                let mut filler = 0;
                while let Some(Ok(len)) = is_full.then(|| socket.write(&bytes)) {
                    filler += len;
                }

                let body = &bytes[bytes.as_ptr().align_offset(4096) + offset..][..5001];
                let mut state = StreamState::new(None, Arc::new(RankMemory::new(&Settings::default()).unwrap()));
                state.send(&socket, &header, Body::Borrowed(body), Protocol::Eager);

                peer.read_exact(&mut vec![0; filler]).unwrap();
                socket.set_nonblocking(false).unwrap();
                state.flush(&socket).unwrap();
                drop(socket);
                let mut stream = Vec::new();
                peer.read_to_end(&mut stream).unwrap();
                assert!(stream == [&padding.repeat(paddings)[..], &header.to_bytes(), body].concat(), "{offset}");
            }
        }
    }
}
