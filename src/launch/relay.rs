//! An agent's side of the ranks' output: it reads their pipes, and reports whole lines where it can.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::protocol::{FromAgent, OutputStream};

/// How many reports of a stream may be on their way, so that a slow reader holds up the ranks and not the agent.
const CREDIT: usize = 16;
const READ_BYTES: usize = 32 << 10;
/// A longer line is reported in parts, so that a rank cannot fill the launcher's memory.
const LONGEST_LINE: usize = 1 << 20;
/// How long the start of a line waits for its end. It may be a prompt.
const HOLD: Duration = Duration::from_millis(500);

pub(super) struct Relays {
    reports: UnboundedSender<FromAgent>,
    credit: [Arc<Semaphore>; 2],
    is_over: watch::Sender<bool>,
    tasks: JoinSet<()>,
}

impl Relays {
    pub fn new(reports: UnboundedSender<FromAgent>) -> Self {
        let credit = [(); 2].map(|()| Arc::new(Semaphore::new(CREDIT)));
        Self { reports, credit, is_over: watch::Sender::new(false), tasks: JoinSet::new() }
    }

    pub fn add(&mut self, process: u32, stream: OutputStream, pipe: impl AsyncRead + AsFd + Unpin + 'static) {
        while self.tasks.try_join_next().is_some() {}
        let (reports, credit) = (self.reports.clone(), self.credit[stream as usize].clone());
        let send = async move |bytes: Vec<u8>| {
            if !bytes.is_empty() {
                credit.acquire().await.ok()?.forget();
                reports.send(FromAgent::Output(process, stream, bytes)).ok()?;
            }
            Some(())
        };
        let is_over = self.is_over.subscribe();
        self.tasks.spawn_local(async move { _ = relay(pipe, is_over, send).await });
    }

    pub fn written(&self, stream: OutputStream) {
        self.credit[stream as usize].add_permits(1);
    }

    pub fn close(&self, stream: OutputStream) {
        self.credit[stream as usize].close();
    }

    /// Reports what is in the pipes when it is first polled, without waiting for a daemon that kept one.
    pub fn finish(&mut self) -> impl Future<Output = ()> + use<> {
        let (is_over, tasks) = (self.is_over.clone(), std::mem::take(&mut self.tasks));
        async move {
            is_over.send_replace(true);
            tasks.join_all().await;
        }
    }
}

async fn relay(
    mut pipe: impl AsyncRead + AsFd + Unpin,
    mut is_over: watch::Receiver<bool>,
    send: impl AsyncFn(Vec<u8>) -> Option<()>,
) -> Option<()> {
    let (mut held, mut due) = (Vec::new(), None);
    loop {
        held.reserve(READ_BYTES);
        let before = held.len();
        let ready = tokio::select! {
            biased;
            _ = is_over.wait_for(|is_over| *is_over) => break,
            read = pipe.read_buf(&mut held) => match read {
                Ok(1..) if held.len() >= LONGEST_LINE => held.len(),
                Ok(1..) => ready_len(&held[before..]).map_or(0, |count| before + count),
                _ => break,
            },
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => held.len(),
        };
        send(held.drain(..ready).collect()).await?;
        if ready > 0 || due.is_none() {
            due = (!held.is_empty()).then(|| Instant::now() + HOLD);
        }
    }
    let left = rustix::io::ioctl_fionread(&pipe).unwrap_or(0);
    let _ = pipe.take(left).read_to_end(&mut held).await;
    send(held).await
}

/// How many bytes can be reported at once: all complete lines, or everything if the last line has a `\r`, as a
/// progress bar does.
fn ready_len(bytes: &[u8]) -> Option<usize> {
    let last = bytes.iter().rposition(|byte| matches!(byte, b'\n' | b'\r'))?;
    Some(if bytes[last] == b'\r' { bytes.len() } else { last + 1 })
}
