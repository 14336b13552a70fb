//! How a rank's neighbours learn whom it has outvoted, since they may have to prove its death.
//!
//! It leaves a note in the backlog of a Unix socket that each of them listens on. That needs no answer, works while the
//! neighbour is stopped or the network is down, and outlasts the writer. A neighbour reads all its notes before it
//! vouches for a death.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixDatagram;

use conga_core::NodeId;
use conga_sys::net::unix::{Listener, connect};
use conga_sys::net::{FAILED_ACCEPT_DROPS, NO_SIGNAL};
use conga_transport::Key;

const PURPOSE: &str = "outvoted";
/// Keeps a note well within a socket's buffer, which on macOS has 8 KiB.
const RANKS_IN_A_NOTE: usize = 1024;
const SIGNATURE_BYTES: usize = 32;

/// A note is a signature, the writer's number and those of the outvoted.
pub(crate) struct Notes {
    /// That of this rank's exit watch.
    name: u128,
    listener: Listener,
    key: Key,
    /// Closed for as long as notes are read or written, so that a rank with no descriptor left can still agree.
    spare: Option<UnixDatagram>,
    read: HashMap<NodeId, BTreeSet<NodeId>>,
    /// A note may have been dropped unread, so this rank can vouch for no death.
    has_lost_one: bool,
}

fn address(name: u128) -> String {
    format!("conga-{name:032x}-notes")
}

impl Notes {
    pub fn open(name: u128, key: Key) -> io::Result<Self> {
        let (listener, spare) = (Listener::bind(&address(name))?, Some(UnixDatagram::unbound()?));
        Ok(Self { name, listener, key, spare, read: HashMap::new(), has_lost_one: false })
    }

    fn with_spare<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        self.spare = None;
        let result = work(self);
        self.spare = UnixDatagram::unbound().ok();
        result
    }

    /// Succeeds too if that neighbour has ended.
    pub fn leave(&mut self, neighbour: u128, me: NodeId, outvoted: &[NodeId]) -> io::Result<()> {
        self.leave_signed(neighbour, &self.key.clone(), me, outvoted)
    }

    pub fn leave_signed(&mut self, neighbour: u128, key: &Key, me: NodeId, outvoted: &[NodeId]) -> io::Result<()> {
        let leave_one = |ranks: &[NodeId]| {
            let body: Vec<_> = [me].iter().chain(ranks).flat_map(|id| id.0.to_le_bytes()).collect();
            let note = [&key.derive(PURPOSE, &[&neighbour.to_le_bytes(), &body])[..], &body].concat();
            let socket = match connect(&address(neighbour)) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok(()),
                connected => connected?,
            };
            let is_whole = rustix::net::send(&socket, &note, NO_SIGNAL)? == note.len();
            // The neighbour hangs up before it reads. If it has not yet, it will find the note.
            let is_in_time = (&socket).read(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            if is_whole && is_in_time { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
        };
        self.with_spare(|_| outvoted.chunks(RANKS_IN_A_NOTE).try_for_each(leave_one))
    }

    /// Reads every note that has been left.
    pub fn collect(&mut self) -> io::Result<()> {
        self.with_spare(|notes| {
            loop {
                let stream = match notes.listener.accept() {
                    Ok((stream, _)) => stream,
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                    Err(error) => {
                        notes.has_lost_one |= FAILED_ACCEPT_DROPS;
                        return Err(error);
                    }
                };
                // A note that is not there yet now fails its writer, who leaves it again. On macOS this call fails if
                // the writer has gone, and shutting the other direction would discard the note.
                let _ = stream.shutdown(Shutdown::Write);
                stream.set_nonblocking(true)?;
                let mut note = Vec::new();
                match stream.take((SIGNATURE_BYTES + 4 + 4 * RANKS_IN_A_NOTE) as u64).read_to_end(&mut note) {
                    Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                    _ => {}
                }
                notes.keep(&note);
            }
        })
    }

    fn keep(&mut self, note: &[u8]) {
        let Some((signature, body)) = note.split_at_checked(SIGNATURE_BYTES) else { return };
        let mut ranks = body.as_chunks().0.iter().map(|id| NodeId(u32::from_le_bytes(*id)));
        if self.key.verify(PURPOSE, &[&self.name.to_le_bytes(), body], signature)
            && let Some(writer) = ranks.next()
        {
            self.read.entry(writer).or_default().extend(ranks);
        }
    }

    /// All whom a neighbour that has ended had outvoted. `None` if a note may be unread.
    pub fn proof(&mut self, id: NodeId) -> Option<Vec<NodeId>> {
        self.collect()
            .ok()
            .filter(|()| !self.has_lost_one)
            .map(|()| self.read.remove(&id).into_iter().flatten().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use conga_transport::random;

    #[test]
    fn notes_outlast_their_writer_and_only_a_holder_of_the_key_can_leave_one() {
        let open = |key| Notes::open(random(), Key::new(key)).unwrap();
        let (mut witness, mut writer, mut stranger) = (open("the job's"), open("the job's"), open("another"));
        let outvoted: Vec<_> = (3..9003).map(NodeId).collect();
        writer.leave(witness.name, NodeId(1), &outvoted).unwrap();
        stranger.leave(witness.name, NodeId(2), &outvoted).unwrap();
        let _idle = connect(&address(witness.name)).unwrap();
        let ended = writer.name;
        drop(writer);
        assert_eq!((witness.proof(NodeId(1)), witness.proof(NodeId(2))), (Some(outvoted), Some(Vec::new())));
        witness.leave(ended, NodeId(0), &[NodeId(1)]).unwrap();
    }
}
