//! Drops users' bytes where no lock is held. Their owner's `drop` is the user's code, which may well send a message,
//! and a link lets go of bytes under its lock.

use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Between two batches, so that a stream of messages does not wake the helper thread for each.
const PAUSE: Duration = Duration::from_millis(1);

pub struct Disposal {
    spent: UnboundedSender<Bytes>,
    receiver: Mutex<Option<UnboundedReceiver<Bytes>>>,
}

struct DeferredDrop {
    bytes: Bytes,
    spent: UnboundedSender<Bytes>,
}

impl AsRef<[u8]> for DeferredDrop {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for DeferredDrop {
    fn drop(&mut self) {
        // Bytes that can be made mutable have no owner but the allocator.
        if let Err(bytes) = std::mem::take(&mut self.bytes).try_into_mut() {
            let _ = self.spent.send(bytes);
        }
    }
}

impl Default for Disposal {
    fn default() -> Self {
        let (spent, receiver) = unbounded_channel();
        Self { spent, receiver: Mutex::new(Some(receiver)) }
    }
}

impl Disposal {
    /// The same bytes, which may now be dropped under any lock.
    pub fn guard(&self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(DeferredDrop { bytes, spent: self.spent.clone() })
    }

    /// Run it once, on the helper thread.
    pub fn run(&self) -> impl Future<Output = ()> + use<> {
        let mut receiver = self.receiver.lock().take().expect("it runs once");
        async move {
            let mut batch = Vec::new();
            while receiver.recv_many(&mut batch, usize::MAX).await > 0 {
                batch.clear();
                tokio::time::sleep(PAUSE).await;
            }
        }
    }
}
