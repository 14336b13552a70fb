//! Letting new processes into a running job.

use conga_actors::collective::Growing;

use super::Group;
use crate::Result;

/// Who joins if a step of [`Group::grow`] is committed.
pub(super) struct Growth {
    pub growing: Growing,
    pub wishes: Vec<Vec<u8>>,
}

impl Group {
    /// Takes in the processes that wait to [join](crate::Config::join), as the last ranks of this handle, and returns
    /// how many there were. It does not wait for any. Each of them starts with the grown group as its world.
    ///
    /// It is a [`commit`](Self::commit) that every living member makes, so lost ranks are left out on the way. Only
    /// the world can grow, or the latest group that it has shrunk or grown into.
    ///
    /// # Cancel safety
    /// As for [`commit`](Self::commit). If the others have grown, this handle's next `commit` or `grow` follows them.
    pub async fn grow(&mut self) -> Result<usize> {
        let step = async |group: &Self| {
            let growing = Growing::begin(&group.node().groups, group.members())?;
            let wishes = group.plain().all_gather_messages(&growing.wish()).await?;
            Ok((group.size(), Some(Growth { growing, wishes })))
        };
        let (before, _) = self.commit_growing(step, |(_, growth)| growth.take()).await?;
        Ok(self.size() - before)
    }
}
