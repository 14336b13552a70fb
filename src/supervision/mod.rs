//! Actors across ranks: starting them elsewhere, reaching many at once, watching them and restarting them.

mod branches;
mod exit;
mod mesh;
pub(crate) mod relay;
mod restart;
mod spawn;

pub use exit::Exit;
pub use mesh::Mesh;
pub use restart::Restart;
pub use spawn::Spawn;
