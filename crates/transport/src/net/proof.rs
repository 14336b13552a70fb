//! Proves the job's key in both directions over a stream that has no TLS, without sending it.

use std::io;

use conga_core::NodeId;
use conga_core::selection::Lane;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::Settings;
use crate::settings::random;

/// Returns who is at the other end. It reads nothing beyond the proof.
pub async fn authenticate<S>(settings: &Settings, lane: Lane, socket: &mut S, dialling: bool) -> io::Result<NodeId>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let ours = [&(settings.rank as u32).to_le_bytes()[..], &random().to_le_bytes()].concat();
    let mut theirs = vec![0; ours.len()];
    socket.write_all(&ours).await?;
    socket.read_exact(&mut theirs).await?;
    let (key, purpose, mut given) = (&settings.key, lane.to_string(), [0; 32]);
    let proof = key.derive(&purpose, &[&[u8::from(dialling)], &ours, &theirs]);
    // The dialler proves first. An unknown caller could otherwise use the listener's proof to guess the key offline.
    if dialling {
        socket.write_all(&proof).await?;
    }
    socket.read_exact(&mut given).await?;
    if !key.verify(&purpose, &[&[u8::from(!dialling)], &theirs, &ours], &given) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it does not hold the job's key"));
    }
    if !dialling {
        socket.write_all(&proof).await?;
    }
    Ok(NodeId(u32::from_le_bytes([theirs[0], theirs[1], theirs[2], theirs[3]])))
}
