//! A session's task on the helper thread: it wakes the worker for the provider, and reports the session's end.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use conga_core::Departure;
use conga_core::wire::{aligned_copy, decode};
use futures::future::OptionFuture;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::TcpStream;

use super::session::{DROPPED, Session, State};
use crate::lane::{LaneEnd, Report};
use crate::signal::Signal;

/// How often a provider is polled while the helper sleeps, if it cannot be relied on to wake it.
const POLL_TIME: Duration = Duration::from_millis(1);
const LONGEST_GOODBYE: u64 = 1 << 20;

/// `control` carries nothing but a goodbye, and ends when the peer's session does.
pub async fn run(session: Arc<Session>, control: Arc<TcpStream>, signal: Arc<Signal>, report: Report) {
    let ending = tokio::select! {
        biased;
        ending = hear_goodbye(&control) => ending,
        failure = watch(&session, &signal) => LaneEnd::Failed(failure),
    };
    if session.failure.get().is_none_or(|failure| failure != DROPPED) {
        report(ending);
    }
}

async fn hear_goodbye(control: &TcpStream) -> LaneEnd {
    let mut said = Vec::new();
    loop {
        let read = async {
            control.readable().await?;
            control.try_read_buf(&mut said)
        };
        match read.await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            Err(error) => return LaneEnd::Failed(error.to_string()),
            Ok(len) if len == 0 || said.len() as u64 > LONGEST_GOODBYE => {
                return LaneEnd::Failed("the connection ended".into());
            }
            Ok(_) => {}
        }
        let mut rest = &said[..];
        if rest.read_u32().await.is_ok_and(|len| len as usize <= rest.len()) {
            return decode::<Departure>(&aligned_copy(rest)).map_or_else(LaneEnd::Malformed, LaneEnd::Goodbye);
        }
    }
}

/// Gives the session's failure.
async fn watch(session: &Session, signal: &Signal) -> String {
    // The descriptor is duplicated, since the provider closes its own with the session, which may happen on any thread.
    let descriptor = session.look(|state| {
        // SAFETY: it is open while the session is locked.
        let copy = |descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned().ok();
        state.channel.pair.wait_descriptor.and_then(copy)
    });
    let descriptor: Option<OwnedFd> = descriptor.flatten();
    let (mut watched, mut is_armed) = (None, false);
    loop {
        if let Some(failure) = session.failure.get() {
            return failure.clone();
        }
        // The descriptor is in this thread's poll set only while the helper sleeps. Otherwise every packet would wake
        // it.
        if is_armed && watched.is_none() {
            watched = descriptor.as_ref().and_then(|descriptor| {
                // SAFETY: the descriptor outlives the registration.
                unsafe { AsyncFd::register_with_interest(descriptor.as_raw_fd(), Interest::READABLE) }.ok()
            });
        }
        let polls = is_armed && (watched.is_none() || session.look(|state| state.is_busy()) == Some(true));
        let has_news = tokio::select! {
            biased;
            () = session.news.notified() => {
                is_armed = true;
                continue;
            }
            Some(_) = OptionFuture::from(watched.as_ref().map(AsyncFd::readable)) => true,
            () = tokio::time::sleep(POLL_TIME), if polls => {
                let poll = |state: &mut State| {
                    state.progress()?;
                    Ok(state.is_ready() || !state.channel.pair.may_sleep())
                };
                signal.handover.is_attended() || session.attempt(poll) == Some(true)
            }
        };
        if has_news {
            (watched, is_armed) = (None, false);
            signal.post();
        }
    }
}
