//! While the job forms, the root also answers on TCP, by which a rank tells blocked UDP from a root that is late.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::Settings;
use crate::lanes::Scope;

const SIGN: [u8; 8] = *b"conga 0\n";
const LOOK_TIME: Duration = Duration::from_secs(1);

/// It does without if the port is taken, as under torchrun.
pub(super) async fn shine(settings: &Settings) -> Infallible {
    let scope = Scope::of(settings).filter(|scope| !scope.is_loopback());
    if let Some(Ok(listener)) = scope.map(|scope| TcpListener::from_std(scope.root_tcp()?)) {
        while let Ok((mut caller, _)) = listener.accept().await {
            let _ = caller.write_all(&SIGN).await;
        }
    }
    std::future::pending().await
}

pub(super) async fn is_seen(addresses: &[SocketAddr]) -> bool {
    let look = async |address| {
        let mut sign = [0; SIGN.len()];
        TcpStream::connect(address).await.ok()?.read_exact(&mut sign).await.ok().map(|_| sign)
    };
    let looks: FuturesUnordered<_> = addresses.iter().map(look).collect();
    tokio::time::timeout(LOOK_TIME, looks.any(async |sign| sign == Some(SIGN))).await == Ok(true)
}
