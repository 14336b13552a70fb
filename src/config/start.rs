//! Checks a configuration as a whole, and starts a rank from it.

use std::sync::Arc;
use std::time::Duration;

use conga_actors::Runtime;
use conga_core::limits::{MESSAGE_BYTES_CEILING, RANKS};
use conga_transport::Key;
use conga_transport::Settings;
use conga_transport::net::interfaces;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::launchers::{self, Pmix};
use super::{Config, Launcher, network, rules};
use crate::local_job::LocalJob;
use crate::{Error, Lane, Result};

/// Anyone who sees the public key that is derived from a key can test guesses offline, so a short key is refused.
pub(crate) const SHORTEST_KEY: usize = 16;

pub(crate) struct Start {
    /// A launcher may have yet to give the root and the key.
    pub settings: Settings,
    pub local_job: Option<Arc<LocalJob>>,
    launcher: Option<Launcher>,
    session: Option<Pmix>,
    marks: Vec<u64>,
    has_key: bool,
    log: Option<LevelFilter>,
}

fn require(holds: bool, name: &'static str, problem: String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::setting(name, problem)) }
}

impl Config {
    /// Checks what is the same for every rank and host, so that a launcher can do it once.
    pub(crate) fn job_settings(&self) -> Result<Settings> {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        let mut settings = self.settings.clone();
        settings.algorithms = rules::algorithms(self.algorithms.as_deref().unwrap_or_default())
            .map_err(|problem| Error::setting("CONGA_ALGORITHMS", problem))?;
        settings.costs = rules::costs(self.costs.as_deref().unwrap_or_default())
            .map_err(|problem| Error::setting("CONGA_COSTS", problem))?;
        rules::budgets(self.memory.as_deref().unwrap_or_default(), &mut settings.budgets)
            .map_err(|problem| Error::setting("CONGA_MEMORY", problem))?;
        require(!settings.lanes.is_empty(), "CONGA_LANES", "names no lane".into())?;
        let bytes = settings.limits.message_bytes;
        require(
            (1..=MESSAGE_BYTES_CEILING).contains(&bytes),
            "CONGA_MAX_MESSAGE",
            format!("{bytes} is not from 1 to 1 GiB"),
        )?;
        let timeouts = [("CONGA_TIMEOUT", settings.silence), ("CONGA_START_TIMEOUT", Some(settings.start_timeout))];
        for (name, time) in timeouts.into_iter().filter_map(|(name, time)| Some((name, time?))) {
            require(
                (Duration::from_millis(10)..=YEAR).contains(&time),
                name,
                format!("{time:?} is not from 10 ms to a year"),
            )?;
        }
        let ports = settings.ports.clone().unwrap_or(1..=1);
        require(
            !ports.is_empty() && *ports.start() > 0,
            "CONGA_PORTS",
            format!("{ports:?} is not a range of ports from 1 up"),
        )?;
        Ok(settings)
    }

    pub(crate) fn prepare_client(self, address: &str) -> Result<Start> {
        if !network::is_address(address.trim()) {
            return Err(Error::invalid(format!("{address:?} is not a rank's `host:port`, such as node0:29500")));
        }
        let mut config = Self { marks: Vec::new(), ..self.join(address.trim()) };
        (config.settings.is_client, config.settings.trace) = (true, None);
        config.settings.lanes.retain(|lane| Lane::OF_CLIENTS.contains(lane));
        require(
            !config.settings.lanes.is_empty(),
            "CONGA_LANES",
            "leaves a client no lane: it needs quic, tls or tcp".into(),
        )?;
        config.prepare()
    }

    pub(crate) fn prepare(self) -> Result<Start> {
        let mut settings = self.job_settings()?;
        let Self { key, interface, log, launcher, marks, .. } = self;
        let (mut launcher, mut session) = (launcher.transpose()?, None);
        if let Some(launcher) = &mut launcher {
            session = launcher.ask_size(&settings)?;
            settings.size = launcher.size.unwrap_or(settings.size);
        }
        let chosen = interface.map(|choices| network::address(&choices, &interfaces())).transpose();
        settings.address = chosen.map_err(|problem| Error::setting("CONGA_INTERFACE", problem))?;
        let Settings { rank, size, ref root, .. } = settings;
        require((1..=RANKS).contains(&size), "CONGA_WORLD_SIZE", format!("{size} is not from 1 to {RANKS}"))?;
        require(
            rank < size,
            "CONGA_RANK",
            format!("{rank} is not below CONGA_WORLD_SIZE, {size}; ranks count from 0"),
        )?;
        let (has_key, is_alone) =
            (key.as_ref().is_some_and(|key| key.len() >= SHORTEST_KEY), size == 1 && !settings.is_newcomer);
        let launcher = launcher.filter(|_| !is_alone);
        if is_alone {
            // A world of one listens only if it has both a key and a root, so that others can join it later.
            settings.root = if has_key && network::is_address(root) { settings.root } else { String::new() };
        } else {
            let (name, whose) =
                if settings.is_newcomer { ("CONGA_JOIN", "a rank's") } else { ("CONGA_ROOT", "rank 0's") };
            let is_found = network::is_address(root) || (root.is_empty() && launcher.is_some());
            require(is_found, name, format!("{root:?} is not {whose} `host:port`, such as node0:29500"))?;
            let is_shared = key.is_none() && launcher.as_ref().is_some_and(Launcher::can_share_key);
            let advice = "make one with `conga keygen`, and give it to all ranks here or in CONGA_KEY_FILE";
            require(
                has_key || is_shared,
                "CONGA_KEY",
                format!("is missing or under {SHORTEST_KEY} characters: {advice}"),
            )?;
        }
        settings.key = key.filter(|_| has_key).map_or(settings.key, |key| Key::new(&key));
        Ok(Start { settings, local_job: None, launcher, session, marks, has_key, log })
    }
}

impl Start {
    /// Returns once every rank has joined. Call it on the rank's thread.
    pub async fn run(self) -> Result<Runtime> {
        let Self { mut settings, launcher, session, marks, has_key, log, .. } = self;
        launchers::mark(&marks)?;
        if let Some(level) = log {
            let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr);
            // A subscriber that the program has set stays.
            let _ =
                tracing_subscriber::registry().with(lines).with(Targets::new().with_target("conga", level)).try_init();
        }
        let Some(launcher) = launcher else {
            drop(session);
            return Runtime::start(settings).await;
        };
        let serving = launcher.meet(&mut settings, has_key, session).await?;
        tokio::select! {
            started = Runtime::start(settings) => started,
            never = serving => match never {},
        }
    }
}
