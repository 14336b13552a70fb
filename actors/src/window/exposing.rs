//! The keys by which an origin reaches a target's part with RDMA. A key lasts as long as the lane that it was made for.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use conga_core::NodeId;
use conga_core::wire::window::{PACKED_BYTES, RemoteKey, Verb};
use conga_core::wire::{Priority, aligned_copy};
use conga_transport::Link;
use conga_transport::lane::RemoteMemory;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::opened::Target;
use super::{Action, Opened, Part, Piece};

/// After this, a target that gave no key is asked again. Its lane may not have been open yet, or it may have had no
/// locked memory to spare.
const RETRY_TIME: Duration = Duration::from_millis(100);

/// What an origin has of one target's key.
#[derive(Default)]
pub(super) enum Key {
    #[default]
    Unasked,
    Asked,
    Refused(Instant),
    /// The id of the lane that the key is valid on, and the key.
    Given(u64, RemoteKey),
}

impl Action {
    /// Whether RDMA should make this access. It does not for a single number, which must be atomic, or for many short
    /// stretches, which the target's worker applies faster.
    fn suits_rdma(self, pieces: &[Piece<'_>], priority: Priority) -> bool {
        let may_be_short = pieces.len() == 1 && priority != Priority::Bulk;
        let too_short = if may_be_short { self.data_type.size() } else { PACKED_BYTES } as u64;
        let has_any = matches!(self.verb, Verb::Put | Verb::Get) && !pieces.is_empty();
        has_any && pieces.iter().all(|piece| piece.bytes > too_short)
    }
}

impl Opened {
    /// The lane and key for making an access by RDMA, or `None` if the target has to serve it. If only the key is
    /// missing, this asks for one for later accesses.
    pub(super) fn rdma_route(
        &self,
        target: &Target,
        (action, pieces): (Action, &[Piece<'_>]),
        priority: Priority,
    ) -> Option<(Arc<dyn RemoteMemory>, RemoteKey)> {
        let is_on_host = target.attached.get().is_some_and(|attached| !attached.description.on_device);
        let lane = (is_on_host && action.suits_rdma(pieces, priority)).then(|| target.queue.link.remote_memory())??;
        let (id, mut key) = (lane.id(), target.key.lock());
        match *key {
            Key::Given(of, key) if of == id => return Some((lane, key)),
            Key::Asked => return None,
            Key::Refused(at) if at.elapsed() < RETRY_TIME => return None,
            _ => *key = Key::Asked,
        }
        drop(key);
        let asked = target.queue.ask(&self.part, self.part.request(Verb::Expose, id, 0), &[]).ok()?;
        let key: Arc<Mutex<Key>> = target.key.clone();
        self.windows.spawn(async move {
            let given = asked.await.ok().and_then(|answer| bytemuck::try_pod_read_unaligned(&answer).ok());
            *key.lock() = given.map_or_else(|| Key::Refused(Instant::now()), |given| Key::Given(id, given));
        });
        None
    }

    /// Copies a put's operands. Long ones go to the arena, which stays registered for RDMA. The queue charges for the
    /// memory.
    pub(super) fn copy_operands(&self, operands: &[u8]) -> Bytes {
        let arena = &self.windows.services.memory.arena;
        let Some(Ok(mut block)) = (operands.len() > PACKED_BYTES).then(|| arena.allocate(operands.len())) else {
            return aligned_copy(operands);
        };
        block.copy_from_slice(operands);
        Bytes::from_owner(block)
    }
}

impl Part {
    /// The answer to an origin that asks for a key, on the lane with this id.
    pub(super) fn expose(&self, link: &Link, id: u64) -> Vec<u8> {
        self.hide_from(link.id);
        let lane = link.remote_memory().filter(|lane| lane.id() == id && !self.is_on_device());
        let Some(exposure) = lane.and_then(|lane| lane.expose(self.memory.clone())) else { return Vec::new() };
        let answer = bytemuck::bytes_of(&exposure.key).to_vec();
        self.exposures.lock().insert(link.id, exposure);
        answer
    }

    pub(super) fn hide_from(&self, origin: NodeId) {
        self.exposures.lock().remove(&origin);
    }
}
