//! Settings, from code or from `CONGA_*` variables.

mod rules;
pub(crate) mod variables;

use std::fmt;
use std::num::NonZeroUsize;
use std::time::Duration;

use conga_actors::{Key, Settings};
use conga_core::limits::{MESSAGE_BYTES_CEILING, RANKS};
use variables::{Variables, duration, lanes, number, read_key, switch};

use crate::{Error, Lane, Result};

/// The public half of a key can be guessed at offline, so a short one is refused.
const SHORTEST_KEY: usize = 16;

/// How to start a rank. Each method stands for the `CONGA_*` variable that its errors name.
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    settings: Settings,
    key: Option<String>,
    costs: Option<String>,
    memory: Option<String>,
    algorithms: Option<String>,
}

impl Config {
    /// A world of one, with the defaults. It reads no variable.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults, changed by whichever variables are set.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&Variables::of_process())
    }

    /// `CONGA_RANK` and `CONGA_WORLD_SIZE`.
    pub fn rank(mut self, rank: usize, size: usize) -> Self {
        (self.settings.rank, self.settings.size) = (rank, size);
        self
    }

    /// `CONGA_ROOT`: the `host:port` where rank 0 listens on UDP.
    pub fn root(mut self, address: &str) -> Self {
        self.settings.root = address.into();
        self
    }

    /// `CONGA_KEY`: random text of at least 16 characters that all ranks share.
    pub fn key(mut self, key: &str) -> Self {
        self.key = Some(key.trim().into());
        self
    }

    /// `CONGA_LANES`: where data may go.
    pub fn lanes(mut self, lanes: impl IntoIterator<Item = Lane>) -> Self {
        self.settings.lanes = lanes.into_iter().collect();
        self
    }

    /// `CONGA_MAX_MESSAGE`: the largest message or reply, with its attachments. All ranks must agree on it.
    pub fn max_message_bytes(mut self, bytes: usize) -> Self {
        self.settings.limits.message_bytes = bytes;
        self
    }

    /// `CONGA_MAX_NESTING`: how many pointers deep a received message may be.
    pub fn max_nesting(mut self, depth: NonZeroUsize) -> Self {
        self.settings.limits.nesting = depth;
        self
    }

    /// `CONGA_START_TIMEOUT`: how long to wait for all ranks to join.
    pub fn start_timeout(mut self, timeout: Duration) -> Self {
        self.settings.start_timeout = timeout;
        self
    }

    /// `CONGA_TIMEOUT`: how long a process may be silent before it counts as dead. `None` suits a debugger.
    pub fn timeout(mut self, timeout: Option<Duration>) -> Self {
        self.settings.silence = timeout;
        self
    }

    /// `CONGA_MEASURE`: whether rank 0 measures the protocols at start-up, in place of using estimates.
    pub fn measure(mut self, measure: bool) -> Self {
        self.settings.measure = measure;
        self
    }

    /// `CONGA_COSTS`: overrides of what protocols cost, such as `single-copy=off, tls=20us+1.2GB/s`.
    pub fn costs(mut self, rules: &str) -> Self {
        self.costs = Some(rules.into());
        self
    }

    /// `CONGA_MEMORY`: limits of Conga's own memory domains, such as `queues=32MiB, scratch=1GiB`.
    pub fn memory(mut self, limits: &str) -> Self {
        self.memory = Some(limits.into());
        self
    }

    /// `CONGA_ALGORITHMS`: built-ins to use in place of the cost model's choice, such as `allreduce=ring`.
    /// All ranks must agree on it.
    pub fn algorithms(mut self, choices: &str) -> Self {
        self.algorithms = Some(choices.into());
        self
    }

    fn from_variables(variables: &Variables) -> Result<Self> {
        let mut config = Self::new();
        match (variables.parse("CONGA_RANK", number)?, variables.parse("CONGA_WORLD_SIZE", number)?) {
            (Some(rank), Some(size)) => config = config.rank(rank, size),
            (Some(_), None) => return Err(Error::setting("CONGA_WORLD_SIZE", "must be set along with CONGA_RANK")),
            (None, Some(2..)) => return Err(Error::setting("CONGA_RANK", "must be set along with CONGA_WORLD_SIZE")),
            (None, size) => config = config.rank(0, size.unwrap_or(1)),
        }
        config.key = match (variables.get("CONGA_KEY")?, variables.parse("CONGA_KEY_FILE", read_key)?) {
            (Some(_), Some(_)) => {
                return Err(Error::setting("CONGA_KEY_FILE", "is set, and so is CONGA_KEY: keep one"));
            }
            (key, from_file) => key.or(from_file),
        };
        let settings = &mut config.settings;
        settings.root = variables.get("CONGA_ROOT")?.unwrap_or_default();
        settings.gpu = variables.parse("CONGA_GPU", number)?;
        variables.update("CONGA_LANES", lanes, &mut settings.lanes)?;
        let size = |text: &str| parse_size::parse_size(text).map(|bytes| bytes as usize);
        variables.update("CONGA_MAX_MESSAGE", size, &mut settings.limits.message_bytes)?;
        variables.update("CONGA_MAX_NESTING", str::parse, &mut settings.limits.nesting)?;
        variables.update("CONGA_START_TIMEOUT", duration, &mut settings.start_timeout)?;
        let timeout = |text: &str| if switch(text) == Ok(false) { Ok(None) } else { duration(text).map(Some) };
        variables.update("CONGA_TIMEOUT", timeout, &mut settings.silence)?;
        variables.update("CONGA_MEASURE", switch, &mut settings.measure)?;
        (config.costs, config.memory) = (variables.get("CONGA_COSTS")?, variables.get("CONGA_MEMORY")?);
        config.algorithms = variables.get("CONGA_ALGORITHMS")?;
        Ok(config)
    }

    pub(crate) fn into_settings(self) -> Result<Settings> {
        const YEAR: Duration = Duration::from_secs(365 * 86_400);
        let Self { mut settings, key, costs, memory, algorithms } = self;
        settings.algorithms = rules::algorithms(&algorithms.unwrap_or_default())
            .map_err(|problem| Error::setting("CONGA_ALGORITHMS", problem))?;
        settings.costs =
            rules::costs(&costs.unwrap_or_default()).map_err(|problem| Error::setting("CONGA_COSTS", problem))?;
        rules::budgets(&memory.unwrap_or_default(), &mut settings.budgets)
            .map_err(|problem| Error::setting("CONGA_MEMORY", problem))?;
        let Settings { rank, size, ref root, .. } = settings;
        let require =
            |holds: bool, name, problem: String| if holds { Ok(()) } else { Err(Error::setting(name, problem)) };
        require((1..=RANKS).contains(&size), "CONGA_WORLD_SIZE", format!("{size} is not from 1 to {RANKS}"))?;
        require(
            rank < size,
            "CONGA_RANK",
            format!("{rank} is not below CONGA_WORLD_SIZE, {size}; ranks count from 0"),
        )?;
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
        if size > 1 {
            let port = root.rsplit_once(':').and_then(|(_, port)| port.parse::<std::num::NonZeroU16>().ok());
            require(
                port.is_some(),
                "CONGA_ROOT",
                format!("{root:?} is not rank 0's `host:port`, such as node0:29500"),
            )?;
            let key = key.unwrap_or_default();
            let advice = "give all ranks one random key here or in CONGA_KEY_FILE, such as from `openssl rand -hex 32`";
            require(
                key.len() >= SHORTEST_KEY,
                "CONGA_KEY",
                format!("is missing or under {SHORTEST_KEY} characters: {advice}"),
            )?;
            settings.key = Key::new(&key);
        }
        Ok(settings)
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { settings, costs, memory, .. } = self;
        f.debug_struct("Config")
            .field("settings", settings)
            .field("costs", costs)
            .field("memory", memory)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use conga_core::selection::{Protocol, Verdict};

    use super::*;

    const KEY: &str = "0123456789abcdef0123";

    fn read(changes: &[(&str, &str)]) -> Result<Config> {
        let base = [("RANK", "1"), ("WORLD_SIZE", "2"), ("ROOT", "127.0.0.1:9"), ("KEY", KEY)];
        let variables = base.iter().chain(changes).map(|(name, value)| (format!("CONGA_{name}").into(), value.into()));
        Config::from_variables(&Variables(variables.collect()))
    }

    #[test]
    fn settings_work_as_people_type_them() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("\u{feff}{KEY}\r\n")).unwrap();
        let typed = [
            ("RANK", " 01\r"),
            ("LANES", "\"QUIC, shm,\""),
            ("MAX_MESSAGE", "2 mib"),
            ("TIMEOUT", "Off"),
            ("START_TIMEOUT", "1.5"),
            ("COSTS", " Single_Copy = OFF; tls / eager=1.5 µs + 2 GB/s,"),
            ("MEMORY", "Queues=32 MiB,\nscratch = 1gb"),
            ("KEY", ""),
            ("KEY_FILE", file.path().to_str().unwrap()),
        ];
        let config = read(&typed).unwrap();
        assert_eq!(config.key.as_deref(), Some(KEY));
        assert!(!format!("{config:?}").contains(KEY));
        let settings = config.into_settings().unwrap();
        assert_eq!((settings.rank, settings.lanes), (1, vec![Lane::Quic, Lane::Shm]));
        assert_eq!((settings.limits.message_bytes, settings.silence), (2 << 20, None));
        assert_eq!(settings.start_timeout, Duration::from_millis(1500));
        assert_eq!((settings.budgets.queues, settings.budgets.scratch), (32 << 20, Some(1_000_000_000)));
        let verdicts: Vec<_> = settings.costs.iter().map(|rule| (rule.lane, rule.protocol, rule.verdict)).collect();
        let set = Verdict::Set { nanoseconds: 1500.0, bytes_per_second: 2e9 };
        assert_eq!(
            verdicts,
            [(None, Some(Protocol::SingleCopy), Verdict::Off), (Some(Lane::Tls), Some(Protocol::Eager), set)]
        );
    }

    #[test]
    fn a_bad_setting_is_named() {
        let bad = [
            ("RANK", "two"),
            ("RANK", "2"),
            ("RANK", ""),
            ("WORLD_SIZE", "65537"),
            ("WORLD_SIZE", ""),
            ("ROOT", "node0"),
            ("ROOT", "node0:0"),
            ("KEY", "secret"),
            ("KEY_FILE", "/no/such/file"),
            ("LANES", "shm,rdma"),
            ("LANES", ","),
            ("MAX_MESSAGE", "2GiB"),
            ("MAX_NESTING", "0"),
            ("TIMEOUT", "soon"),
            ("START_TIMEOUT", "1e18"),
            ("MEASURE", "maybe"),
            ("ALGORITHMS", "allreduce=bruck"),
            ("ALGORITHMS", "ring"),
            ("COSTS", "rdma=off"),
            ("COSTS", "shm/eager"),
            ("COSTS", "tls=5us"),
            ("COSTS", "tls=5us+0GB/s"),
            ("MEMORY", "heap=1GiB"),
            ("MEMORY", "queues=lots"),
            ("GPU", "-1"),
        ];
        for (name, value) in bad {
            let error = read(&[(name, value)]).and_then(Config::into_settings).unwrap_err();
            assert!(error.to_string().starts_with(&format!("CONGA_{name}: ")), "{name}={value}: {error}");
        }
    }
}
