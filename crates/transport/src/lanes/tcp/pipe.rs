//! One TCP connection's unsent bytes, and its cipher if it has one.

use std::io::{self, BufRead, IoSlice, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::task::Waker;

use bytes::Buf;
use conga_core::limits::SLICE_BYTES;
use conga_core::selection::Protocol;
use conga_core::wire::{Decoder, HEADER_BYTES, Header};
use conga_core::{Error, Result};
use smallvec::SmallVec;

use super::quiet::send_vectored;
use crate::Body;
use crate::lanes::batch::Batch;
use crate::memory::{Memories, Pooled};

/// Encrypted at a time, so that the peer decrypts while this rank goes on.
const ENCRYPTED_BYTES: usize = 64 << 10;
/// A frame's first write may be this long, which takes a collective's piece without a copy.
const AT_ONCE_BYTES: usize = SLICE_BYTES + HEADER_BYTES;
const MOST_PARTS: usize = 64;
/// Up to this, joining the parts costs less than the kernel takes to gather them.
const JOINED_BYTES: usize = 1024;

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

pub(super) struct Pipe {
    tls: Option<Box<rustls::Connection>>,
    batch: Batch,
    /// A small frame was written in this turn, so the next ones wait for each other.
    pub corked: bool,
    pub waker: Option<Waker>,
    pub closed: bool,
}

impl Pipe {
    pub fn new(mut tls: Option<Box<rustls::Connection>>, memory: Arc<Memories>) -> Self {
        tls.iter_mut().for_each(|tls| tls.set_buffer_limit(None));
        Self { tls, batch: Batch::new(memory), corked: false, waker: None, closed: false }
    }

    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// What is read or written before other work gets a turn: about 50 µs of it.
    pub fn turn_bytes(&self) -> usize {
        if self.is_encrypted() { ENCRYPTED_BYTES } else { 2 * ENCRYPTED_BYTES }
    }

    pub fn is_flushed(&self) -> bool {
        self.batch.is_empty() && !self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    pub fn send(&mut self, socket: &TcpStream, header: &Header, body: Body<'_>, protocol: Protocol) {
        let at_once = match protocol {
            Protocol::Inline => !std::mem::replace(&mut self.corked, true) && self.is_flushed(),
            Protocol::Streamed if !body.is_borrowed() => self.is_flushed(),
            _ => self.flush(socket).is_ok() && self.is_flushed(),
        };
        let mut sent = 0;
        if at_once {
            // The writing task meets any error again.
            let _ = write(
                &mut self.tls,
                socket,
                std::iter::once(&header.to_bytes()[..]).chain(body.parts()),
                AT_ONCE_BYTES,
                &mut sent,
            );
        }
        self.batch.push(header, body, protocol, sent);
    }

    /// Writes for one turn.
    pub fn flush(&mut self, socket: &TcpStream) -> io::Result<()> {
        let (turn, chunks, mut sent) = (self.turn_bytes(), self.batch.chunks(), 0);
        let result = write(&mut self.tls, socket, chunks.iter().map(|chunk| &chunk[..]), turn, &mut sent);
        while let Some(chunk) = chunks.front_mut().filter(|_| sent > 0) {
            let part = sent.min(chunk.len());
            chunk.advance(part);
            sent -= part;
            if chunk.is_empty() {
                chunks.pop_front();
            }
        }
        result
    }

    /// Decrypts from the front of `input` until a record is out: into the decoder's large body as far as that
    /// goes, and the rest into `plain`. Returns whether one was.
    pub fn decrypt(&mut self, input: &mut &[u8], decoder: &mut Decoder<Pooled>, plain: &mut Vec<u8>) -> Result<bool> {
        let Some(tls) = &mut self.tls else { return Ok(false) };
        loop {
            let mut reader = tls.reader();
            if let Ok(record @ [_, ..]) = reader.fill_buf() {
                let (room, len) = (decoder.unfilled(), record.len());
                let (direct, rest) = record.split_at(room.len().min(len));
                room[..direct.len()].copy_from_slice(direct);
                decoder.filled(direct.len());
                rest.clone_into(plain);
                reader.consume(len);
                return Ok(true);
            }
            if input.is_empty() || tls.read_tls(input).map_err(Error::malformed)? == 0 {
                return Ok(false);
            }
            tls.process_new_packets().map_err(Error::malformed)?;
        }
    }
}

/// Writes up to `turn` bytes from the front of `parts`, and counts in `sent` what was taken.
fn write<'a>(
    tls: &mut Option<Box<rustls::Connection>>,
    socket: &TcpStream,
    parts: impl Iterator<Item = &'a [u8]>,
    turn: usize,
    sent: &mut usize,
) -> io::Result<()> {
    let mut parts: SmallVec<[_; 8]> = parts.take(MOST_PARTS).map(IoSlice::new).collect();
    let mut parts = &mut parts[..];
    let step = if tls.is_some() { ENCRYPTED_BYTES } else { turn };
    loop {
        while let Some(tls) = tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(&mut Raw(socket))?;
        }
        if parts.is_empty() || *sent >= turn {
            return Ok(());
        }
        let mut room = step.min(turn - *sent);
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
