//! rkyv for Conga's own messages, and memory that is aligned for it.

use bytes::{Buf, Bytes};
use rkyv::api::high::{HighDeserializer, HighSerializer, HighValidator};
use rkyv::bytecheck::CheckBytes;
use rkyv::rancor::BoxedError;
use rkyv::ser::allocator::ArenaHandle;
use rkyv::{Archive, Deserialize, Serialize};

use crate::{Error, Result};

/// The strictest alignment of any archived type.
const ALIGNMENT: usize = 16;

pub fn encode<T>(value: &T) -> Vec<u8>
where
    T: for<'a> Serialize<HighSerializer<Vec<u8>, ArenaHandle<'a>, BoxedError>>,
{
    rkyv::api::high::to_bytes_in(value, Vec::new()).expect("Conga's own messages are plain data")
}

pub fn decode<T>(bytes: &[u8]) -> Result<T>
where
    T: Archive,
    T::Archived: for<'a> CheckBytes<HighValidator<'a, BoxedError>> + Deserialize<T, HighDeserializer<BoxedError>>,
{
    rkyv::from_bytes(&aligned_copy(bytes)).map_err(Error::malformed)
}

#[inline]
pub fn aligned_copy(bytes: &[u8]) -> Bytes {
    let mut copy = AlignedBuffer::new(bytes.len());
    copy.extend(bytes);
    copy.freeze()
}

pub fn aligned_concat(parts: &[&[u8]]) -> Bytes {
    let mut whole = AlignedBuffer::new(parts.iter().map(|part| part.len()).sum());
    parts.iter().for_each(|part| whole.extend(part));
    whole.freeze()
}

/// Room for a known number of bytes that become aligned `Bytes` without another copy.
#[derive(Debug)]
struct AlignedBuffer {
    bytes: Vec<u8>,
    padding: usize,
}

impl AlignedBuffer {
    #[inline]
    fn new(len: usize) -> Self {
        // Allocators nearly always align this well, and an exact fit spares `Bytes` a second allocation.
        let mut bytes = Vec::<u8>::with_capacity(len);
        if !bytes.as_ptr().addr().is_multiple_of(ALIGNMENT) {
            bytes = Vec::with_capacity(len + ALIGNMENT);
            bytes.resize(bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT, 0);
        }
        Self { padding: bytes.len(), bytes }
    }

    #[inline]
    fn extend(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
    }

    #[inline]
    fn freeze(self) -> Bytes {
        let mut bytes = Bytes::from(self.bytes);
        bytes.advance(self.padding);
        bytes
    }
}
