//! While the job forms, the root also answers on TCP. A rank that gets an answer there, but none over UDP, knows that
//! UDP is blocked and that the root is not merely late.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quinn::Endpoint;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use conga_transport::Settings;
use conga_transport::net::Scope;

const LOOK_TIME: Duration = Duration::from_secs(1);

/// What the root answers with. It depends on the job's name, since another job's root may hold the port that a rank
/// tries.
fn job_digest(settings: &Settings) -> [u8; 8] {
    conga_core::digest(["root of", &settings.job]).to_le_bytes()
}

/// Answers callers until it is dropped. It does nothing if the TCP port is taken, as it is under torchrun.
pub(super) async fn serve(settings: &Settings, endpoint: &Endpoint) -> Infallible {
    let address = endpoint.local_addr().ok().filter(|address| !address.ip().is_loopback());
    if let Some(Ok(listener)) = address.map(|address| TcpListener::from_std(Scope::tcp_beside(address)?)) {
        while let Ok((mut caller, _)) = listener.accept().await {
            let _ = caller.write_all(&job_digest(settings)).await;
        }
    }
    std::future::pending().await
}

pub(super) async fn is_seen(settings: &Settings, addresses: &[SocketAddr]) -> bool {
    let look = async |address| {
        let mut answer = [0; 8];
        TcpStream::connect(address).await.ok()?.read_exact(&mut answer).await.ok().map(|_| answer)
    };
    let looks: FuturesUnordered<_> = addresses.iter().map(look).collect();
    tokio::time::timeout(LOOK_TIME, looks.any(async |seen| seen == Some(job_digest(settings)))).await == Ok(true)
}
