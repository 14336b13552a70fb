//! How the data of a tagged send, or of a collective's piece, gets across.

use strum::FromRepr;

/// Only a shared-memory link accepts loans. The body of a piece's loan is a [`Loan`](super::Loan). That of a send's
/// lists [`Segment`](super::Segment)s, and then an empty one whose `at` is the loan's ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u8)]
pub enum TransferMode {
    /// It is the frame's body.
    Buffered,
    /// It is in the sender's shared memory.
    SharedLoan,
    /// It is in the sender's heap, for `process_vm_readv`.
    HeapLoan,
    /// It is on the sender's GPU. A piece's body names the allocation. A send is as `Pulled`, but a receive on a GPU
    /// may pull loans of it.
    DeviceLoan,
    /// Only for a send: the receiver asks for it in pieces. The body is one segment, for its length.
    Pulled,
    /// Only for a piece: it is already in the memory that the receiver lent. The body is a loan, for its length.
    Delivered,
}
