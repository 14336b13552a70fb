//! Opens this rank's part of a window. An opening that fails still counts, and the other ranks hear why.

use std::sync::Arc;

use conga_core::wire::window::WindowId;
use conga_core::{Error, NodeId, Result, limits};
use ring::digest::{SHA256, digest};

use super::on_device::DevicePart;
use super::{Blueprint, Part, Table, Windows};

const REMEMBERED_FAILURES: usize = 256;

/// A generation that is taken, and whose part is still to come.
pub(super) struct Opening<'a> {
    windows: &'a Windows,
    id: WindowId,
    /// What to report if it ends now.
    failure: Option<Error>,
}

/// Whose window it is. Its generations are counted for as long as that lasts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    /// By this rank's number for it.
    Group(u32),
    /// This rank and that one.
    Pair(NodeId),
}

impl Table {
    fn next_generation(&mut self, owner: Owner, name: u64) -> Result<u32> {
        let generation = match owner {
            Owner::Pair(peer) if self.lost.contains_key(&peer) => &mut self.lost_pairs_generation,
            _ => &mut self.generations.entry(name).or_insert((owner, 0)).1,
        };
        limits::check("openings of one window", u32::MAX as usize, *generation as usize + 1)?;
        *generation += 1;
        Ok(*generation)
    }

    pub fn forget(&mut self, ended: Owner) {
        self.generations.retain(|_, (owner, generation)| {
            if *owner == ended && matches!(ended, Owner::Pair(_)) {
                self.lost_pairs_generation = self.lost_pairs_generation.max(*generation);
            }
            *owner != ended
        });
    }
}

impl Windows {
    pub(super) fn begin(&self, Blueprint { name, group, members, .. }: &Blueprint) -> Result<Opening<'_>> {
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
        let id = WindowId { name, generation: table.next_generation(owner, name)? };
        table.opening.insert(id);
        Ok(Opening { windows: self, id, failure: Some(Error::invalid("opening it was cancelled")) })
    }

    /// Waits until this rank has opened the window, or never will. `group` is its number for the window's group.
    pub(super) async fn opened(&self, id: WindowId, group: u32) -> Result<Arc<Part>> {
        self.until(|| {
            // Asked first, since a window may be opened just before its group is dropped.
            let has_group = self.groups.has(group);
            let table = self.table.lock();
            let was_opened = table.generations.get(&id.name).is_some_and(|(_, latest)| *latest >= id.generation);
            Some(match (table.parts.get(&id), table.failures.iter().find(|(failed, _)| *failed == id)) {
                (Some(part), _) => Ok(part.clone()),
                (_, Some((_, error))) => Err(error.clone()),
                _ if table.opening.contains(&id) => return None,
                _ if was_opened => Err(Error::invalid("it is closed")),
                _ if !has_group => Err(Error::invalid("it is not open, and its group has been dropped")),
                _ => table.left.then(|| Err(Error::invalid("main returned without opening it")))?,
            })
        })
        .await
    }

    /// This rank has no handle left to the group that it numbered so.
    pub(crate) fn end_group(&self, group: u32) {
        self.table.lock().forget(Owner::Group(group));
        self.changed.notify_waiters();
    }
}

impl Opening<'_> {
    pub fn publish(mut self, blueprint: Blueprint, on_device: Result<Option<DevicePart>>) -> Result<Arc<Part>> {
        let part = on_device.and_then(|on_device| Part::new(self.windows, self.id, blueprint, on_device));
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
        let mut table = self.windows.table.lock();
        table.opening.remove(&self.id);
        if let Some(failure) = self.failure.take() {
            table.failures.push_front((self.id, failure));
            table.failures.truncate(REMEMBERED_FAILURES);
        }
        drop(table);
        self.windows.changed.notify_waiters();
    }
}
