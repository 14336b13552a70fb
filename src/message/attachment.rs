//! Large payloads that ride beside a message's fields.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;

use actix::dev::{MessageResponse, OneshotSender};
use actix::{Actor, Message};
use bytes::Bytes;
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use rkyv::ser::WriterExt;
use rkyv::vec::{ArchivedVec, VecResolver};
use rkyv::{Archive, Deserialize, Place, Portable, Serialize};

use super::decode::Decode;
use super::encode::Encode;

/// Bytes in a message that are not serialised: they go from their [`Bytes`] straight to the lane.
///
/// They arrive aligned to 16, so a tensor can be cast in place. The owned copy that
/// [`Incoming::decode`](super::Incoming::decode) gives shares the received memory.
#[derive(Clone)]
pub struct Attachment {
    bytes: Bytes,
    /// Conga owns the memory, so dropping it runs none of the user's code.
    is_received: bool,
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Attachment").field(&self.bytes).finish()
    }
}

impl PartialEq for Attachment {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Eq for Attachment {}

impl Hash for Attachment {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes.hash(state);
    }
}

impl Default for Attachment {
    /// Empty, and aligned like any other. An empty `Bytes` lies at address 1, where a cast to floats would fail.
    fn default() -> Self {
        #[repr(align(16))]
        struct Aligned([u8; 0]);
        static NOTHING: Aligned = Aligned([]);
        Self { bytes: Bytes::from_static(&NOTHING.0), is_received: false }
    }
}

impl Attachment {
    /// The bytes, without a copy.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }
}

impl<T: Into<Bytes>> From<T> for Attachment {
    fn from(bytes: T) -> Self {
        let bytes = bytes.into();
        if bytes.is_empty() { Self::default() } else { Self { bytes, is_received: false } }
    }
}

impl<A: Actor, M: Message<Result = Self>> MessageResponse<A, M> for Attachment {
    fn handle(self, _: &mut A::Context, answer: Option<OneshotSender<Self>>) {
        if let Some(answer) = answer {
            let _ = answer.send(self);
        }
    }
}

impl Deref for Attachment {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Attachment {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// An [`Attachment`] as a handler sees it.
#[derive(Debug, Portable, CheckBytes)]
#[bytecheck(crate = rkyv::bytecheck)]
#[repr(transparent)]
pub struct ArchivedAttachment(ArchivedVec<u8>);

impl Deref for ArchivedAttachment {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for ArchivedAttachment {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Archive for Attachment {
    type Archived = ArchivedAttachment;
    type Resolver = VecResolver;

    fn resolve(&self, resolver: VecResolver, out: Place<ArchivedAttachment>) {
        rkyv::munge::munge!(let ArchivedAttachment(bytes) = out);
        ArchivedVec::resolve_from_len(self.len(), resolver, bytes);
    }
}

impl<S: Encode + ?Sized> Serialize<S> for Attachment {
    fn serialize(&self, serializer: &mut S) -> Result<VecResolver, BoxedError> {
        let position = serializer.align(16)?;
        serializer.attach(&self.bytes, self.is_received)?;
        Ok(VecResolver::from_pos(position))
    }
}

impl<D: Decode + ?Sized> Deserialize<Attachment, D> for ArchivedAttachment {
    fn deserialize(&self, deserializer: &mut D) -> Result<Attachment, BoxedError> {
        Ok(Attachment { is_received: true, ..deserializer.share(self).into() })
    }
}
