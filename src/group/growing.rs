//! Letting new processes into a running job.

use conga_actors::collective::Growing;

use super::Group;
use crate::Result;

impl Group {
    /// Takes in the processes that wait to [join](crate::Config::join), as the last ranks of this handle, and returns
    /// how many there were. It does not wait for any. Each of them starts with the grown group as its world.
    ///
    /// It is a [`commit`](Self::commit) that every living member makes, so lost ranks are left out on the way. Only
    /// the world can grow, or the latest group that it has shrunk or grown into.
    ///
    /// # Cancel safety
    /// As for [`commit`](Self::commit). If the others go on, their calls on the grown group fail.
    pub async fn grow(&mut self) -> Result<usize> {
        let (growing, wishes) = self
            .commit(async |group| {
                let growing = Growing::begin(group.node(), group.members())?;
                let wishes = group.plain().all_gather_messages(&growing.wish()).await?;
                Ok((growing, wishes))
            })
            .await?;
        let Some(grown) = growing.finish(self.members(), &wishes)? else { return Ok(0) };
        let grown = self.child(grown);
        let before = std::mem::replace(self, grown).size();
        Ok(self.size() - before)
    }
}
