//! What all ranks must agree on in one collective call.

use strum::{Display, FromRepr};

use crate::{DataType, ReduceOp};

/// A kind of collective.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Display, FromRepr, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize,
)]
#[strum(serialize_all = "lowercase")]
#[repr(u8)]
#[non_exhaustive]
pub enum Collective {
    Barrier,
    Broadcast,
    AllGather,
    AllReduce,
}

/// One rank's arguments to a collective. Those that the collective does not take have fixed values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
#[non_exhaustive]
pub struct Signature {
    pub collective: Collective,
    pub data_type: DataType,
    pub op: ReduceOp,
    pub root: u16,
    /// Elements that each rank passes.
    pub count: u64,
    /// Whether the buffers are in a GPU's memory.
    pub on_device: bool,
}

impl Signature {
    #[doc(hidden)]
    pub fn new(collective: Collective, data_type: DataType, count: usize) -> Self {
        Self { collective, data_type, op: ReduceOp::Sum, root: 0, count: count as u64, on_device: false }
    }

    /// What this call did that `other` did not.
    pub(crate) fn beside(&self, other: &Self) -> String {
        if self.collective != other.collective {
            format!("called {}", self.collective)
        } else if (self.count, self.data_type) != (other.count, other.data_type) {
            format!("passed {} × {}", self.count, self.data_type)
        } else if self.op != other.op {
            format!("asked for {}", self.op)
        } else if self.root != other.root {
            format!("named root {}", self.root)
        } else {
            format!("passed {} memory", if self.on_device { "GPU" } else { "host" })
        }
    }
}
