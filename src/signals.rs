//! The signals that the launcher passes on, and those that ask a program to stop.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures::stream::{LocalBoxStream, StreamExt, poll_fn, select_all};
use libc::{
    SIG_DFL, SIG_IGN, SIGABRT, SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGIO, SIGPROF, SIGQUIT, SIGTERM, SIGTSTP,
    SIGTTIN, SIGTTOU, SIGURG, SIGUSR1, SIGUSR2, SIGVTALRM, SIGWINCH, SIGXCPU, sighandler_t,
};
use signal_hook::flag;
use tokio::signal::unix::{SignalKind, signal};

use crate::{Error, Result};

/// These begin the grace period.
pub(crate) const STOPS: [i32; 3] = [SIGINT, SIGTERM, SIGHUP];
/// These do not end a program that has no handler.
pub(crate) const HARMLESS: [i32; 4] = [SIGCONT, SIGTSTP, SIGURG, SIGWINCH];
/// One Ctrl-C can come twice in this time: from the terminal, and from a parent such as `timeout` that passes it on.
pub(crate) const DUPLICATE_INTERRUPT_TIME: Duration = Duration::from_millis(100);

/// The relayed signals whose numbers differ between Linux and macOS, each with its number on Linux.
const LINUX_NUMBERS: [(i32, i32); 6] =
    [(SIGUSR1, 10), (SIGUSR2, 12), (SIGCONT, 18), (SIGTSTP, 20), (SIGURG, 23), (SIGIO, 29)];

/// The number by which another host is told of this signal. Sent as it is, macOS's SIGCONT would be Linux's SIGSTOP.
pub(crate) fn to_linux(number: i32) -> i32 {
    LINUX_NUMBERS.into_iter().find_map(|(local, linux)| (local == number).then_some(linux)).unwrap_or(number)
}

/// The reverse of [`to_linux`]. `None` if this system gives the number to a different signal.
pub(crate) fn from_linux(number: i32) -> Option<i32> {
    let local = LINUX_NUMBERS.into_iter().find_map(|(local, linux)| (linux == number).then_some(local));
    local.or((to_linux(number) == number).then_some(number))
}

/// The signals that the launcher passes on. It leaves out those that cannot be caught, and those that report the
/// launcher's own faults, children and files.
pub(crate) fn relayed() -> impl Iterator<Item = i32> {
    let others = [SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGXCPU, SIGABRT, SIGIO];
    STOPS.into_iter().chain(HARMLESS).chain(others).chain(conga_sys::process::extra_signals())
}

/// Sets what the signal does if `new` is given, and returns what it did. A child may call it before `exec`.
fn swap_action(number: i32, new: Option<&libc::sigaction>) -> libc::sigaction {
    let mut old = action(SIG_DFL);
    // SAFETY: both pointers are valid or null, and a handler is only ever put back where it was.
    unsafe { libc::sigaction(number, new.map_or(std::ptr::null(), std::ptr::from_ref), &mut old) };
    old
}

fn action(handler: sighandler_t) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, with no flags and an empty mask.
    libc::sigaction { sa_sigaction: handler, ..unsafe { std::mem::zeroed() } }
}

/// Whether the signal is ignored, as SIGHUP is under `nohup`. Conga leaves such a signal ignored.
pub(crate) fn is_ignored(number: i32) -> bool {
    swap_action(number, None).sa_sigaction == SIG_IGN
}

/// Call it between `fork` and `exec` in the launcher's own children, such as ssh, which must survive any signal that
/// the ranks may handle.
pub(crate) fn ignore_relayed() {
    for number in relayed() {
        swap_action(number, Some(&action(SIG_IGN)));
    }
}

/// Catches these signals from now on. Children start with their default actions.
pub(crate) fn catch(numbers: impl Iterator<Item = i32>) -> io::Result<LocalBoxStream<'static, i32>> {
    // If SIGCHLD were ignored, the kernel would throw the ranks' exit codes away.
    drop(signal(SignalKind::from_raw(SIGCHLD))?);
    // The ranks are never the terminal's foreground group, so these signals would stop them for good. The ranks
    // inherit the ignoring.
    for number in [SIGTTIN, SIGTTOU] {
        swap_action(number, Some(&action(SIG_IGN)));
    }
    let arrivals = |number| {
        let mut arrivals = signal(SignalKind::from_raw(number))?;
        Ok(poll_fn(move |context| arrivals.poll_recv(context).map(|_| Some(number))))
    };
    Ok(select_all(numbers.map(arrivals).collect::<io::Result<Vec<_>>>()?).boxed_local())
}

/// Raises the signal with its default action. If the process survives, its handler is restored.
pub(crate) fn raise_unhandled(number: i32) {
    let handler = swap_action(number, Some(&action(SIG_DFL)));
    let _ = signal_hook::low_level::raise(number);
    swap_action(number, Some(&handler));
}

/// Which of SIGTSTP and SIGCONT came last. [`catch`] does not keep the order of signals that come together.
pub(crate) struct JobControl(Arc<AtomicUsize>);

impl JobControl {
    pub fn watch() -> io::Result<Self> {
        let last = Arc::new(AtomicUsize::new(0));
        for number in [SIGTSTP, SIGCONT].into_iter().filter(|number| !is_ignored(*number)) {
            flag::register_usize(number, last.clone(), number as usize)?;
        }
        Ok(Self(last))
    }

    pub fn is_outdated(&self, number: i32) -> bool {
        matches!(number, SIGTSTP | SIGCONT) && self.0.load(SeqCst) != number as usize
    }
}

fn end_at_second_interrupt() -> io::Result<()> {
    let (start, first) = (Instant::now(), AtomicU64::new(u64::MAX));
    let handler = move || {
        let now = start.elapsed().as_millis() as u64;
        if Duration::from_millis(now.saturating_sub(first.fetch_min(now, SeqCst))) >= DUPLICATE_INTERRUPT_TIME {
            let _ = signal_hook::low_level::emulate_default_handler(SIGINT);
        }
    };
    // SAFETY: it reads the clock, changes an atomic and raises a signal, all of which a signal handler may.
    unsafe { signal_hook::low_level::register(SIGINT, handler) }.map(drop)
}

/// Whether this process has been asked to stop since the first call, which installs the handlers.
pub(crate) fn stop_requested() -> Result<bool> {
    static REQUESTED: LazyLock<io::Result<Arc<AtomicBool>>> = LazyLock::new(|| {
        if swap_action(SIGINT, None).sa_sigaction == SIG_DFL {
            end_at_second_interrupt()?;
        }
        let requested = Arc::<AtomicBool>::default();
        for number in STOPS.into_iter().chain([SIGUSR1]).filter(|number| !is_ignored(*number)) {
            flag::register(number, requested.clone())?;
        }
        Ok(requested)
    });
    REQUESTED.as_ref().map(|requested| requested.load(SeqCst)).map_err(|error| Error::system("catch signals", error))
}

#[test]
fn a_relayed_signal_survives_the_way_between_hosts() {
    for number in relayed().chain([libc::SIGKILL]) {
        assert_eq!(from_linux(to_linux(number)), Some(number));
        assert!(!cfg!(target_os = "linux") || to_linux(number) == number);
    }
}
