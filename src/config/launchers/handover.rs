//! On one host, rank 0 makes a root and a key and hands them over a Unix socket. Each side checks the other's user.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::time::Duration;

use conga_sys::net::unix::{Listener, connect, is_same_user};
use conga_transport::Settings;
use conga_transport::alert;
use futures::future::{FutureExt, LocalBoxFuture, pending};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use crate::config::rendezvous::Rendezvous;
use crate::{Error, Result};

const RETRY: Duration = Duration::from_millis(5);
const ADVICE: &str = "set CONGA_ROOT and CONGA_KEY instead";

/// Gives the root and the key, and on rank 0 the future that hands them over.
pub(super) async fn meet(
    identity: &str,
    settings: &Settings,
) -> Result<(String, String, LocalBoxFuture<'static, Infallible>)> {
    let name = format!("conga-{}-{:016x}", rustix::process::geteuid().as_raw(), conga_core::digest([identity]));
    if settings.rank > 0 {
        let waited = settings.start_timeout;
        let late = |_| Error::startup(format!("rank 0 handed over no key within {waited:?} (CONGA_START_TIMEOUT)"));
        let notice = async {
            tokio::time::sleep(Settings::START_NOTICE).await;
            alert!("rank {} is waiting for rank 0 to start on this host", settings.rank);
            pending().await
        };
        let (root, key) = tokio::select! {
            asked = tokio::time::timeout(waited, ask(&name)) => asked.map_err(late)??,
            never = notice => never,
        };
        return Ok((root, key, pending().boxed_local()));
    }
    let taken = |error| Error::startup(format!("cannot open this job's Unix socket ({error}); {ADVICE}"));
    let (listener, rendezvous) =
        (Listener::bind(&name).and_then(Listener::into_tokio).map_err(taken)?, Rendezvous::new()?);
    Ok((rendezvous.root.clone(), rendezvous.key.clone(), serve(listener, rendezvous).boxed_local()))
}

async fn serve(listener: Listener<UnixListener>, rendezvous: Rendezvous) -> Infallible {
    loop {
        match listener.accept().await {
            Ok((mut caller, _)) if is_same_user(&caller) => {
                let _ = caller.write_all(format!("{} {}", rendezvous.root, rendezvous.key).as_bytes()).await;
            }
            Ok(_) => tracing::warn!("another user asked for the job's key"),
            Err(_) => tokio::time::sleep(RETRY).await,
        }
    }
}

async fn ask(name: &str) -> Result<(String, String)> {
    loop {
        let mut answer = String::new();
        match connect(name).and_then(UnixStream::from_std) {
            Ok(socket) if !is_same_user(&socket) => {
                return Err(Error::startup(format!("another user holds this job's Unix socket; {ADVICE}")));
            }
            Ok(mut socket) => drop(socket.read_to_string(&mut answer).await),
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::WouldBlock) => {}
            Err(error) => return Err(Error::system("ask rank 0 for the job's key", error)),
        }
        match answer.split_once(' ') {
            Some((root, key)) => return Ok((root.into(), key.into())),
            None => tokio::time::sleep(RETRY).await,
        }
    }
}
