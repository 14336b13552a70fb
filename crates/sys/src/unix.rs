//! What Unix sockets have in common on both sides.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::net::{NO_SIGNAL, close_on_fork};
use crate::side::names;

/// A listening socket, which keeps its name until it is dropped.
#[derive(Debug)]
pub struct Listener<L = UnixListener> {
    socket: L,
    _claim: Option<names::Claim>,
}

impl Listener {
    pub fn bind(name: &str) -> io::Result<Self> {
        let (address, claim) = names::reserve(name)?;
        let socket = socket(Type::STREAM)?;
        socket.bind(&address)?;
        // The kernel caps the backlog.
        socket.listen(i32::MAX)?;
        Ok(Self { socket: socket.into(), _claim: claim })
    }

    /// Call it inside the runtime that will accept.
    pub fn into_tokio(self) -> io::Result<Listener<tokio::net::UnixListener>> {
        Ok(Listener { socket: self.socket.try_into()?, _claim: self._claim })
    }
}

impl<L> Deref for Listener<L> {
    type Target = L;

    fn deref(&self) -> &L {
        &self.socket
    }
}

pub(crate) fn socket(kind: Type) -> io::Result<Socket> {
    let socket = Socket::new(Domain::UNIX, kind, None)?;
    close_on_fork(&socket);
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// A Unix socket connects or fails at once.
pub(crate) fn connect_to(address: &SockAddr) -> io::Result<UnixStream> {
    let socket = socket(Type::STREAM)?;
    socket.connect(address)?;
    Ok(socket.into())
}

/// The number that tells a socket from others, if this descriptor is open and is one.
pub fn inode(descriptor: RawFd) -> Option<u64> {
    let mut status = MaybeUninit::uninit();
    // SAFETY: it fills in the structure if it succeeds, and a closed descriptor only makes it fail.
    let status = unsafe { (libc::fstat(descriptor, status.as_mut_ptr()) == 0).then(|| status.assume_init()) }?;
    (status.st_mode & libc::S_IFMT == libc::S_IFSOCK).then_some(status.st_ino)
}

/// Sends one byte, and the file with it.
pub fn send_file(socket: impl AsFd, file: BorrowedFd<'_>) -> io::Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [file]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    Ok(net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, NO_SIGNAL).map(drop)?)
}

/// Fails with `EMFILE` if this process has no number for the file.
pub fn receive_file(socket: impl AsFd) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = match net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, names::RECEIVING_FILES) {
        // This is how macOS says it. Linux drops the file, and delivers the byte.
        Err(Errno::MSGSIZE) => return Err(Errno::MFILE.into()),
        received => received?,
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    match file {
        Some(file) => Ok(fcntl_setfd(&file, FdFlags::CLOEXEC).map(|()| file)?),
        None if received.bytes == 0 => Err(io::ErrorKind::UnexpectedEof.into()),
        None => Err(Errno::MFILE.into()),
    }
}
