//! The bytes between two ranks. docs/architecture.md describes them.

mod archive;
mod control;
mod decoder;
mod header;
mod mode;
mod piece;
mod startup;
mod tagged;
pub mod window;

pub use archive::{aligned_concat, aligned_copy, decode, encode};
pub use control::{Control, CycleSearch, FlowName, Found, LookupWait, Refusal, SearchPath};
pub use decoder::{Decoded, Decoder, Room};
pub use header::{HEADER_BYTES, Header, Kind, Priority};
pub use mode::TransferMode;
pub use piece::{Loan, PieceId};
pub use startup::{
    Admission, Directory, ListenAddresses, Loss, Member, Membership, Profile, Protocol, Quota, RankActivity, Round,
};
pub use tagged::{FinishReason, LENT_PIECE, ReadyToSend, Segment};
