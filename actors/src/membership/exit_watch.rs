//! An exit watch is a Unix socket that a rank holds for as long as it lives. Ranks on its host connect and wait in its
//! backlog, so the kernel tells them at once when it ends. They are accepted only to be told goodbye. No network can
//! forge either.

use std::io::{self, ErrorKind, Write};
use std::time::Duration;

use conga_core::wire::{Loss, decode, encode};
use conga_core::{Departure, NodeId};
use conga_sys::net::unix::{Listener, is_same_user};
use conga_transport::net::unix;
use conga_transport::{Settings, WitnessAddress};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;

use super::outvoted::Notes;

/// How long a rank that could not say goodbye here is given to do so another way.
const LAST_WORDS: Duration = Duration::from_millis(50);
/// Between tries, while this rank has no descriptor or that one's backlog is full.
const PAUSE: Duration = Duration::from_millis(100);
/// More than any goodbye needs.
const MOST_BYTES: u64 = 64 << 10;

/// How the rank went, and the first that it had lost.
pub(super) type Goodbye = (Departure, Option<Loss>);

pub(crate) struct ExitWatch {
    pub name: u128,
    listener: Listener,
    pub(super) notes: Mutex<Notes>,
    witness: Option<WitnessAddress>,
}

impl ExitWatch {
    pub fn open(Settings { key, witness, .. }: &Settings) -> io::Result<Self> {
        let (name, listener) = unix::listen()?;
        let notes = Notes::open(name, key.clone())?.into();
        Ok(Self { name, listener, notes, witness: witness.clone() })
    }

    pub(super) fn tell_witness(&self, me: NodeId, outvoted: &[NodeId]) -> io::Result<()> {
        let Some(WitnessAddress { name, key }) = &self.witness else { return Ok(()) };
        self.notes.lock().leave_signed(*name, key, me, outvoted)
    }

    pub(super) fn say(&self, goodbye: &Goodbye) {
        let bytes = encode(goodbye);
        for mut watcher in self.listener.incoming().map_while(Result::ok).filter(|watcher| is_same_user(watcher)) {
            let _ = watcher.set_nonblocking(true).and_then(|()| watcher.write_all(&bytes));
        }
    }
}

/// Returns when that rank has gone.
pub(super) async fn follow(name: u128) -> Goodbye {
    loop {
        match unix::connect(name).await {
            Ok(socket) => {
                let (is_trusted, mut said) = (is_same_user(&socket), Vec::new());
                let _ = socket.take(MOST_BYTES).read_to_end(&mut said).await;
                if is_trusted {
                    return decode(&said).unwrap_or((Departure::Died, None));
                }
                break;
            }
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => break,
            Err(_) => tokio::time::sleep(PAUSE).await,
        }
    }
    tokio::time::sleep(LAST_WORDS).await;
    (Departure::Died, None)
}
