//! Opens this rank's part of a window. An opening that fails still counts, and the other ranks hear why.

use std::sync::Arc;

use conga_core::wire::window::WindowId;
use conga_core::{Error, NodeId, Result, digest, limits};

use super::on_device::DevicePart;
use super::{Blueprint, Part, Table, Windows};

const REMEMBERED_FAILURES: usize = 256;

/// A generation that is taken, and whose part is still to come.
pub(super) struct Opening<'a> {
    windows: &'a Windows,
    id: WindowId,
    members: Arc<[NodeId]>,
    /// What to report if it ends now.
    failure: Option<Error>,
}

impl Table {
    /// Whether it has been opened or has failed to be.
    pub fn has_opened(&self, id: WindowId) -> bool {
        self.generations.get(&id.name).is_some_and(|latest| *latest >= id.generation) && !self.opening.contains(&id)
    }
}

impl Windows {
    pub(super) fn begin(&self, Blueprint { name, group, members, .. }: &Blueprint) -> Result<Opening<'_>> {
        let ranks: Vec<_> = members.iter().flat_map(|id| id.0.to_le_bytes()).collect();
        // No text holds that byte.
        let name = digest([name.as_bytes(), &[0xff], group.as_bytes(), &[0xff], &ranks]);
        let mut table = self.table.lock();
        let generation = table.generations.entry(name).or_default();
        limits::check("openings of one window", u32::MAX as usize, *generation as usize + 1)?;
        *generation += 1;
        let id = WindowId { name, generation: *generation };
        table.opening.insert(id);
        Ok(Opening {
            windows: self,
            id,
            members: members.clone(),
            failure: Some(Error::invalid("opening it was cancelled")),
        })
    }

    /// Waits until this rank has opened the window, or never will.
    pub(super) async fn opened(&self, id: WindowId) -> Result<Arc<Part>> {
        self.until(|| {
            let table = self.table.lock();
            Some(match (table.parts.get(&id), table.failures.iter().find(|(failed, _)| *failed == id)) {
                (Some(part), _) => Ok(part.clone()),
                (_, Some((_, error))) => Err(error.clone()),
                _ if table.has_opened(id) => Err(Error::invalid("it is closed")),
                _ => table.left.then(|| Err(Error::invalid("main returned without opening it")))?,
            })
        })
        .await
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
            let early = table.closers.remove(&self.id);
            drop(table);
            early.into_iter().flatten().for_each(|closer| self.windows.closed_by(self.id, closer));
            self.windows.announce_closing(self.id, &self.members);
        }
        self.windows.changed.notify_waiters();
    }
}
