//! Large payloads in a message, which are sent without being serialised.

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
use rkyv::{Place, Portable};

use super::Data;
use super::decode::Decode;
use super::encode::Encode;
use crate::{Element, Error, Result};

/// Bytes in a message that are not serialised: they go from their [`Bytes`] straight to the lane.
///
/// They arrive aligned to 16, so a tensor can be [viewed](Self::view) in place. The owned copy that
/// [`Incoming::decode`](super::Incoming::decode) gives shares the received memory.
#[derive(Clone)]
pub struct Attachment {
    bytes: Bytes,
    /// Whether it came in a message. Conga then owns the memory, so dropping it runs none of the user's code.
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
    /// Takes the numbers' memory, without a copy. [`view`](Self::view) reads them back.
    ///
    /// ```
    /// let weights = conga::Attachment::from_vec(vec![0.5f32, 1.5]);
    /// assert_eq!(weights.view::<f32>()?, [0.5, 1.5]);
    /// # Ok::<(), conga::Error>(())
    /// ```
    pub fn from_vec<T: Element>(numbers: Vec<T>) -> Self {
        struct Numbers<T>(Vec<T>);
        impl<T: Element> AsRef<[u8]> for Numbers<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice(&self.0)
            }
        }
        Bytes::from_owner(Numbers(numbers)).into()
    }

    /// The bytes as numbers, without a copy. An attachment does not record its type, so this fails only if its length
    /// is not a multiple of `T`'s size, or if it was made on this rank from bytes that are not aligned for `T`.
    pub fn view<T: Element>(&self) -> Result<&[T]> {
        view(self)
    }

    /// The bytes, without a copy.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }
}

fn view<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    bytemuck::try_cast_slice(bytes).map_err(|_| {
        let problem = if bytes.len().is_multiple_of(size_of::<T>()) { "not aligned for" } else { "no whole number of" };
        Error::invalid(format!("the attachment's {} bytes are {problem} `{}`", bytes.len(), std::any::type_name::<T>()))
    })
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

impl ArchivedAttachment {
    /// See [`Attachment::view`].
    pub fn view<T: Element>(&self) -> Result<&[T]> {
        view(self)
    }
}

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

/// `Bytes` travel as an attachment does.
macro_rules! attached {
    ($($type:ty: $parts:expr, $from:expr;)*) => {$(
        impl Data for $type {
            type Archived = ArchivedAttachment;
            type Resolver = VecResolver;

            fn archive_parts<S: Encode + ?Sized>(this: &Self, encoder: &mut S) -> Result<VecResolver, BoxedError> {
                let parts: fn(&Self) -> (&Bytes, bool) = $parts;
                let ((bytes, is_received), position) = (parts(this), encoder.align(16)?);
                encoder.attach(bytes, is_received)?;
                Ok(VecResolver::from_pos(position))
            }

            fn archive_into(this: &Self, resolver: VecResolver, out: Place<ArchivedAttachment>) {
                rkyv::munge::munge!(let ArchivedAttachment(bytes) = out);
                ArchivedVec::resolve_from_len(this.len(), resolver, bytes);
            }

            fn from_archive<D: Decode + ?Sized>(bytes: &ArchivedAttachment, decoder: &mut D) -> Result<Self, BoxedError> {
                Ok($from(Attachment { is_received: true, ..decoder.share(bytes).into() }))
            }
        }
    )*};
}

attached! {
    Attachment: |this| (&this.bytes, this.is_received), std::convert::identity;
    Bytes: |this| (this, false), Attachment::into_bytes;
}
