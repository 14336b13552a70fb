//! One TCP connection over loopback, with or without rustls.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use conga_core::limits::FAR_PIECE;
use conga_transport::Key;
use rustls::{ClientConnection, Connection, ServerConnection};

use crate::Pipe;

/// The peer decrypts one such part while this end encrypts the next. It fills two segments, as the lane's does.
const ENCRYPTED_BYTES: usize = 130_000;

/// What precedes unencrypted data. With a shorter header, the kernel would copy to just beyond the source's place in its
/// page, which Zen 3 does twenty times more slowly.
const HEADER_BYTES: usize = 112;

/// How much was moved, which is nothing if the socket was not ready.
fn moved(result: io::Result<usize>) -> usize {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
        result => result.expect("loopback does not fail"),
    }
}

struct Plain(TcpStream);

impl Pipe for Plain {
    fn exchange(&mut self, out: &[u8], into: &mut [u8]) {
        let (header, mut found) = ([0; HEADER_BYTES], [0; HEADER_BYTES]);
        let (sends, receives) = (2 * usize::from(!out.is_empty()), 2 * usize::from(!into.is_empty()));
        let mut out = &mut [IoSlice::new(&header), IoSlice::new(out)][..sends];
        let mut into = &mut [IoSliceMut::new(&mut found), IoSliceMut::new(into)][..receives];
        while !(out.is_empty() && into.is_empty()) {
            if !out.is_empty() {
                let sent = moved(self.0.write_vectored(out));
                IoSlice::advance_slices(&mut out, sent);
            }
            if !into.is_empty() {
                let received = moved(self.0.read_vectored(into));
                IoSliceMut::advance_slices(&mut into, received);
            }
        }
    }

    fn piece_bytes(&self) -> usize {
        FAR_PIECE
    }
}

struct Encrypted {
    socket: TcpStream,
    tls: Connection,
    /// rustls reads 4 KiB at a time, so the socket is read through this.
    received: Vec<u8>,
    unread: std::ops::Range<usize>,
}

impl Pipe for Encrypted {
    fn exchange(&mut self, mut out: &[u8], mut into: &mut [u8]) {
        let Self { socket, tls, received, unread } = self;
        while !(out.is_empty() && into.is_empty()) || tls.wants_write() {
            if !tls.wants_write() {
                let part = out.split_off(..out.len().min(ENCRYPTED_BYTES)).expect("it is within the length");
                tls.writer().write_all(part).expect("it has no limit");
            }
            if tls.wants_write() {
                moved(tls.write_tls(socket));
            }
            if !into.is_empty() && unread.start == unread.end {
                *unread = 0..moved(socket.read(received));
            }
            while !into.is_empty() {
                let len = moved(tls.reader().read(into));
                into = &mut into[len..];
                if into.is_empty() || unread.start == unread.end {
                    break;
                }
                unread.start += moved(tls.read_tls(&mut &received[unread.clone()]));
                tls.process_new_packets().expect("the peer is rustls");
            }
        }
    }

    fn piece_bytes(&self) -> usize {
        FAR_PIECE
    }
}

pub fn pair(is_encrypted: bool) -> [Box<dyn Pipe>; 2] {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("loopback is up");
    let dialled = listener.local_addr().and_then(TcpStream::connect).expect("it listens");
    let sockets = [dialled, listener.accept().expect("it was dialled").0];
    for socket in &sockets {
        socket.set_nodelay(true).and(socket.set_nonblocking(true)).expect("it is a TCP socket");
        conga_sys::net::stop_pacing(socket);
    }
    if !is_encrypted {
        return sockets.map(|socket| Box::new(Plain(socket)) as _);
    }
    let (client, server) = conga_transport::net::crypto::configure(&Key::new("floors")).expect("the key is valid");
    let client = ClientConnection::new(client, "conga".try_into().expect("it is a name")).map(Connection::from);
    let ([one, other], server) = (sockets, ServerConnection::new(server).map(Connection::from));
    let mut ends = [(one, client), (other, server)].map(|(socket, tls)| {
        let mut tls = tls.expect("the configuration is valid");
        tls.set_buffer_limit(None);
        Encrypted { socket, tls, received: vec![0; 2 * ENCRYPTED_BYTES], unread: 0..0 }
    });
    while ends.iter().any(|end| end.tls.is_handshaking()) {
        for Encrypted { socket, tls, .. } in &mut ends {
            moved(tls.complete_io(socket).map(|_| 0));
        }
    }
    ends.map(|end| Box::new(end) as _)
}
