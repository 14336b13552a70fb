//! The helper thread drives the worker when no other thread does.

use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use conga_sys::time::Timer;
use futures::future::OptionFuture;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{PassKind, State, Worker};
use crate::spinning::{Spin, Spinner};
use crate::turns::Turn;

/// How often the helper checks that some other thread is still driving. Each check may take 20 µs from that thread, and
/// a call that nobody drives waits for up to two ticks.
const TICK: Duration = Duration::from_millis(1);
/// Where ranks share a CPU, their ticks add up, and a thread that is merely descheduled looks absent.
const CROWDED_TICK: Duration = Duration::from_millis(2);

/// During back-to-back calls, a check also holds up the peers. So the tick is this long after one in which at least
/// `BUSY_PASSES` passes did work.
const BUSY_TICK: Duration = Duration::from_millis(4);
const BUSY_PASSES: u64 = 64;
/// With no CPU to spare, every check takes the driver's, so the few passes of bulk count as busy too.
const BUSY_PASSES_ON_ONE_CPU: u64 = 4;

impl Worker {
    /// Call it on the helper thread, and run the result there for as long as the rank lives.
    pub fn help(self: Arc<Self>) -> io::Result<impl Future<Output = ()>> {
        let ticks = self.polls.then(Timer::new).transpose()?;
        let sockets = self.lock().selector.as_ref().map(|selector| selector.descriptor());
        Ok(async move {
            loop {
                if let Some(ticks) = &ticks {
                    self.watch_drivers(ticks).await;
                }
                // This thread watches the sockets only while no other drives, or every packet would wake it.
                // SAFETY: the selector lasts as long as the worker, which this future holds.
                let watched =
                    sockets.map(|sockets| Ok(unsafe { AsyncFd::register_with_interest(sockets, Interest::READABLE) }?));
                while !self.signal.handover.is_attended() {
                    self.drive_until_idle().await;
                    self.sleep(&watched).await;
                }
            }
        })
    }

    async fn watch_drivers(&self, ticks: &Timer) {
        let tick = if self.is_crowded { CROWDED_TICK } else { TICK };
        let busy_passes = if self.has_spare_cpu { BUSY_PASSES } else { BUSY_PASSES_ON_ONE_CPU };
        let mut seen = self.progress.load(Relaxed);
        while self.signal.handover.is_attended() {
            let progress = self.progress.load(Relaxed);
            let is_busy = progress - std::mem::replace(&mut seen, progress) >= busy_passes;
            tokio::select! {
                biased;
                () = self.signal.helper.notified() => {}
                () = ticks.sleep(if is_busy { BUSY_TICK } else { tick }) => {
                    if let Some(mut state) = self.try_lock() {
                        self.check_on_drivers(&mut state);
                    }
                    self.signal.handover.tick();
                }
            }
        }
    }

    /// Makes a thorough pass, because replays count as driving but read only their own pieces. A driver that has
    /// looked at all sockets has missed nothing, and a pass here would only take its CPU to move bulk data.
    fn check_on_drivers(&self, state: &mut State) {
        if !state.selector.as_ref().is_some_and(|selector| selector.has_seen_all) {
            self.pass(state, PassKind::Thorough);
        }
        if let Some(selector) = &mut state.selector {
            selector.has_seen_all = false;
        }
    }

    async fn drive_until_idle(&self) {
        let (mut spin, mut kind) = (Spin::new(Spinner::Helper, self.is_crowded), PassKind::Thorough);
        let mut has_worked = false;
        while !self.signal.handover.is_attended() {
            if self.try_lock().is_some_and(|mut state| {
                state.rings.disarm();
                self.pass(&mut state, kind)
            }) {
                has_worked = true;
                spin.restart();
            } else if !(has_worked && self.polls && spin.again()) {
                return;
            }
            // Until a socket has been used, only a thorough pass polls the sockets. So one is made regularly, however
            // busy the rings are.
            let is_overdue = Turn::is_overdue();
            kind = if is_overdue { PassKind::Thorough } else { PassKind::Plain };
            if self.polls && is_overdue { Turn::Runtime } else { Turn::Tasks }.give().await;
        }
    }

    async fn sleep(&self, sockets: &Option<io::Result<AsyncFd<RawFd>>>) {
        let handover = &self.signal.handover;
        // If the kernel has no memory to watch the sockets with, they are polled.
        let may_sleep = !handover.is_attended() && !matches!(sockets, Some(Err(_)));
        let is_asleep = self.try_lock().filter(|_| may_sleep).is_some_and(|mut state| {
            state.rings.arm();
            !self.pass(&mut state, PassKind::Thorough) && handover.fall_asleep()
        });
        if is_asleep {
            let news = OptionFuture::from(sockets.iter().flatten().next().map(AsyncFd::readable));
            tokio::select! {
                biased;
                () = self.signal.helper.notified() => {}
                Some(Ok(mut ready)) = news => ready.clear_ready(),
            }
        } else if !handover.is_attended() {
            if self.polls {
                std::thread::yield_now();
            }
            Turn::Runtime.give().await;
        }
        handover.wake_up();
    }
}
