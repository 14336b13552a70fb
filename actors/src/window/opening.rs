//! Opens this rank's part of a window. An opening that fails still counts, and the other ranks hear why.

use std::sync::Arc;

use conga_core::openings::Owner;
use conga_core::wire::window::WindowId;
use conga_core::{Error, Result};
use ring::digest::{SHA256, digest};

use super::on_device::DevicePart;
use super::{Part, PartSpec, Windows};

/// An opening that has its generation, but not yet its part.
pub(super) struct Opening<'a> {
    windows: &'a Windows,
    id: WindowId,
    /// What to report if it ends now.
    failure: Option<Error>,
}

impl Windows {
    pub(super) fn begin(&self, PartSpec { name, group, members, .. }: &PartSpec) -> Result<Opening<'_>> {
        let (first, last) = (members[0], members[members.len() - 1]);
        let (owner, identity) = match group {
            Some(group) => (Owner::Group(group.id_at(group.me)), [0, group.identity()]),
            None => {
                let identity = [1, u64::from(first.0) << 32 | u64::from(last.0)];
                (Owner::Pair(if first == self.me { last } else { first }), identity)
            }
        };
        // A cryptographic digest, so that no choice of names makes two alike.
        let digest = digest(&SHA256, &[bytemuck::bytes_of(&identity.map(u64::to_le)), name.as_bytes()].concat());
        let name = u64::from_le_bytes(*digest.as_ref().first_chunk().expect("it has 32 bytes"));
        let mut table = self.table.lock();
        let is_lost = matches!(owner, Owner::Pair(peer) if table.lost.contains_key(&peer));
        let id = table.openings.begin(if is_lost { Owner::LostPair } else { owner }, name)?;
        Ok(Opening { windows: self, id, failure: Some(Error::invalid("opening it was cancelled")) })
    }

    /// Waits until this rank has opened the window, or never will. `group` is its number for the window's group.
    pub(super) async fn opened(&self, id: WindowId, group: u32) -> Result<Arc<Part>> {
        self.until(|| {
            // Asked first, since a window may be opened just before its group is dropped.
            let has_group = self.groups.has(group);
            let table = self.table.lock();
            let part = table.parts.get(&id).cloned();
            part.map(Ok).or_else(|| table.openings.why_never(id, has_group, table.left).map(Err))
        })
        .await
    }

    /// This rank has no handle left to the group that it numbered so.
    pub(crate) fn end_group(&self, group: u32) {
        self.table.lock().openings.forget(Owner::Group(group));
        self.changed.notify_waiters();
    }
}

impl Opening<'_> {
    pub fn publish(mut self, spec: PartSpec, on_device: Result<Option<DevicePart>>) -> Result<Arc<Part>> {
        let part = on_device.and_then(|on_device| Part::new(self.windows, self.id, spec, on_device));
        let published = part.map(Arc::new).and_then(|part| {
            let mut table = self.windows.table.lock();
            table.stopped.clone().map_or(Ok(()), Err)?;
            table.parts.insert(self.id, part.clone());
            Ok(part)
        });
        self.failure = published.as_ref().err().cloned();
        published
    }
}

impl Drop for Opening<'_> {
    fn drop(&mut self) {
        self.windows.table.lock().openings.end(self.id, self.failure.take());
        self.windows.changed.notify_waiters();
    }
}
