//! The launcher's event loop: it connects the [`Supervisor`] to agents, signals, timers and the standard streams.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind, IsTerminal};
use std::time::Duration;

use conga_transport::Key;
use futures::StreamExt;
use tokio::sync::mpsc::{Receiver, UnboundedSender, unbounded_channel};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::hosts::Host;
use super::output::{Output, RankSource, WriteResult};
use super::protocol::{FromAgent, OutputStream, Setup, ToAgent};
use super::supervisor::{Effect, JobOutcome, JobPlan, Supervisor};
use super::{Launch, agent, input, remote};
use crate::signals::{self, DUPLICATE_INTERRUPT_TIME, JobControl};
use crate::{Error, Result};

/// How long the launcher waits for the hosts to suspend their ranks before it suspends itself.
const SUSPEND_TIME: Duration = Duration::from_secs(2);
/// After this long, the launcher says which hosts have not answered.
const LONG_WAIT: Duration = Duration::from_secs(5);

enum HostEvent {
    Report(usize, FromAgent),
    ShellError(usize, String),
    Disconnected(usize, String),
}

struct EventLoop<'a> {
    launch: &'a Launch,
    placement: &'a [(Host, usize)],
    supervisor: Supervisor,
    agents: Vec<UnboundedSender<ToAgent>>,
    output: Output,
    /// For each output stream, whether a write to it has failed.
    closed: [bool; 2],
    /// A write failed for another reason than a closed pipe, so the launcher must not exit with 0.
    has_lost_output: bool,
    relays_input: bool,
    input: Option<Receiver<io::Result<Vec<u8>>>>,
    wants_input: bool,
    job_control: JobControl,
    last_interrupt: Option<Instant>,
    /// The hosts that have yet to suspend their ranks, and until when they are waited for.
    suspending: Option<(BTreeSet<usize>, Instant)>,
    alarm: Option<Instant>,
}

/// Call it inside a `LocalSet`.
pub(super) async fn run(launch: &Launch, placement: &[(Host, usize)]) -> Result<JobOutcome> {
    let failed = |error| Error::system("start the launcher", error);
    let job_control = JobControl::watch().map_err(failed)?;
    let mut caught =
        signals::catch(signals::relayed().filter(|number| !signals::is_ignored(*number))).map_err(failed)?;
    let relays_input = io::stdin().is_terminal() || !placement[0].0.is_local();
    let ((event_sender, mut events), mut connections) = (unbounded_channel(), JoinSet::new());
    let mut agents = Vec::new();
    for (number, (host, ranks)) in placement.iter().enumerate() {
        let setup = Setup { relays_input, ..launch.setup(host, *ranks)? };
        agents.push(connect(launch, (number, host), setup, event_sender.clone(), &mut connections));
    }
    let supervisor = Supervisor::new(JobPlan {
        hosts: placement.iter().map(|(host, ranks)| (host.name.clone(), *ranks)).collect(),
        has_hosts: !launch.hosts.is_empty(),
        key: Key::random_secret(),
        keep_going: launch.keep_going,
        restarts: launch.restarts,
        grace: launch.grace,
        expected_to_die: launch.expected_to_die,
    });
    let mut driver = EventLoop {
        launch,
        placement,
        supervisor,
        agents,
        output: Output::new().map_err(failed)?,
        closed: [false; 2],
        has_lost_output: false,
        relays_input,
        input: None,
        wants_input: true,
        job_control,
        last_interrupt: None,
        suspending: None,
        alarm: None,
    };

    let start_timeout = launch.settings()?.start_timeout;
    let (mut reminder, mut deadline, mut has_ended_lines) = (after(LONG_WAIT), after(start_timeout), false);
    loop {
        driver.act();
        if driver.supervisor.outcome.is_some() {
            if !std::mem::replace(&mut has_ended_lines, true) {
                driver.output.end_lines();
            }
            if driver.output.is_idle() || driver.supervisor.is_abandoned() {
                break;
            }
        }
        tokio::select! {
            biased;
            Some(number) = caught.next() => driver.signal(number),
            () = until(driver.alarm) => {
                driver.alarm = None;
                driver.supervisor.wake();
            }
            () = until(driver.suspending.as_ref().map(|(_, deadline)| *deadline)) => driver.suspend(),
            Some(written) = driver.output.written() => driver.written(written),
            Some(event) = events.recv() => driver.handle(event),
            Some(piece) = async { driver.input.as_mut()?.recv().await }, if driver.wants_input => driver.feed(piece),
            () = until(reminder) => {
                reminder = None;
                driver.remind();
            }
            () = until(deadline) => {
                deadline = None;
                for host in driver.supervisor.awaited() {
                    driver.supervisor.lose(host, &format!("no answer within {start_timeout:?} (CONGA_START_TIMEOUT)"));
                }
            }
        }
    }
    connections.shutdown().await;
    let outcome = driver.supervisor.outcome.take().expect("the loop has ended")?;
    let has_lost_output = driver.has_lost_output || !driver.output.is_idle();
    Ok(JobOutcome { code: outcome.code.max(has_lost_output.into()), ..outcome })
}

fn after(time: Duration) -> Option<Instant> {
    Instant::now().checked_add(time)
}

async fn until(time: Option<Instant>) {
    match time {
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}

/// Starts the host's agent, and returns the channel for its orders.
fn connect(
    launch: &Launch,
    (number, host): (usize, &Host),
    setup: Setup,
    events: UnboundedSender<HostEvent>,
    tasks: &mut JoinSet<()>,
) -> UnboundedSender<ToAgent> {
    let (silence_limit, (agent, orders)) = (setup.silence_limit.map(Duration::from_millis), unbounded_channel());
    let _ = agent.send(ToAgent::Prepare(setup));
    let send = move |event| drop(events.send(event));
    if host.is_local() {
        let (sender, mut reports) = unbounded_channel();
        tasks.spawn_local(agent::run(orders, sender));
        tasks.spawn_local(async move {
            while let Some(report) = reports.recv().await {
                send(HostEvent::Report(number, report));
            }
            send(HostEvent::Disconnected(number, "the launcher's agent has ended".into()));
        });
    } else {
        let (shell, name) = (launch.remote_shell.clone(), host.name.clone());
        tasks.spawn_local(async move {
            let deliver = |report| send(HostEvent::Report(number, report));
            let say = |line| send(HostEvent::ShellError(number, line));
            send(HostEvent::Disconnected(
                number,
                remote::connect(&shell, &name, silence_limit, orders, deliver, say).await,
            ));
        });
    }
    agent
}

impl EventLoop<'_> {
    fn order(&self, host: usize, order: ToAgent) {
        let _ = self.agents[host].send(order);
    }

    fn act(&mut self) {
        for effect in std::mem::take(&mut self.supervisor.effects) {
            match effect {
                Effect::Send(host, order) => {
                    // The input is read only once rank 0 starts, so that a job that cannot start consumes none.
                    if self.relays_input && matches!(order, ToAgent::Start { process: 0, .. }) {
                        self.order(host, order);
                        match input::read() {
                            Ok(input) => self.input = Some(input),
                            Err(error) => self.feed(Err(error)),
                        }
                    } else {
                        self.order(host, order);
                    }
                }
                Effect::Log(line) => self.output.say(&line),
                Effect::Wake(time) => self.alarm = after(time),
            }
        }
    }

    fn handle(&mut self, event: HostEvent) {
        match event {
            HostEvent::Report(host, FromAgent::Output(process, stream, bytes)) => {
                let tag = || self.supervisor.id(process).map_or("[new] ".into(), |id| format!("[{id}] "));
                self.output.write(RankSource { host, process, tag: self.launch.tag_output.then(tag) }, stream, bytes);
            }
            HostEvent::Report(_, FromAgent::InputTaken) => self.wants_input = true,
            HostEvent::Report(host, FromAgent::Suspended) => {
                if let Some((hosts, _)) = &mut self.suspending
                    && hosts.remove(&host)
                    && hosts.is_empty()
                {
                    self.suspend();
                }
            }
            HostEvent::Report(host, report) => self.supervisor.hear(host, report),
            HostEvent::ShellError(host, line) => self.output.say(&format!("{}: {line}", self.placement[host].0.name)),
            HostEvent::Disconnected(host, why) => self.supervisor.lose(host, &why),
        }
    }

    fn written(&mut self, WriteResult { host, stream, outcome }: WriteResult) {
        let Some(host) = host else { return };
        self.order(host, ToAgent::Written(stream));
        if let Err(error) = outcome
            && !std::mem::replace(&mut self.closed[stream as usize], true)
        {
            for host in 0..self.agents.len() {
                self.order(host, ToAgent::Close(stream));
            }
            // A closed pipe is no error: its reader, such as `head`, wanted no more.
            if error.kind() != ErrorKind::BrokenPipe {
                self.has_lost_output = true;
                let name = if stream == OutputStream::Out { "output" } else { "errors" };
                self.output.say(&format!("cannot write the ranks' {name}: {error}"));
            }
        }
    }

    fn feed(&mut self, piece: io::Result<Vec<u8>>) {
        self.wants_input = false;
        if let Err(error) = &piece {
            self.output.say(&format!("cannot read the input: {error}"));
        }
        self.order(0, ToAgent::Input(piece.unwrap_or_default()));
    }

    fn remind(&mut self) {
        const NAMED: usize = 16;
        let awaited = self.supervisor.awaited();
        let names: Vec<_> = awaited.iter().take(NAMED).map(|host| &*self.placement[*host].0.name).collect();
        if !names.is_empty() {
            self.output.say(&format!("still waiting for {} to answer", names.join(", ")));
        }
    }

    fn signal(&mut self, number: i32) {
        if self.job_control.is_outdated(number) {
            return;
        } else if number == libc::SIGINT {
            if self.last_interrupt.is_some_and(|last| last.elapsed() < DUPLICATE_INTERRUPT_TIME) {
                return;
            }
            self.last_interrupt = Some(Instant::now());
        }
        self.supervisor.signal(number);
        if number == libc::SIGTSTP {
            let hosts: BTreeSet<_> = self.supervisor.active().collect();
            let deadline = Instant::now() + if hosts.is_empty() { Duration::ZERO } else { SUSPEND_TIME };
            self.suspending = Some((hosts, deadline));
        }
    }

    /// Returns when the launcher is continued.
    fn suspend(&mut self) {
        self.suspending = None;
        if !self.job_control.is_outdated(libc::SIGTSTP) {
            let since = Instant::now();
            signals::raise_unhandled(libc::SIGTSTP);
            // Suspended ranks could not use their grace period.
            self.alarm = self.alarm.and_then(|alarm| alarm.checked_add(since.elapsed()));
            // The kernel does not stop a job that no shell is there to continue, and then no SIGCONT comes.
            self.supervisor.signal(libc::SIGCONT);
        }
    }
}
