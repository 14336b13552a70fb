//! Settings, from code or from `CONGA_*` variables.

mod launchers;
mod network;
pub(crate) mod rendezvous;
mod rules;
mod start;
#[cfg(test)]
mod tests;
pub(crate) mod variables;

use std::fmt;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use conga_transport::Settings;
use launchers::{Ancestry, Identity, Launcher};
pub(crate) use start::{SHORTEST_KEY, Start};
use tracing::level_filters::LevelFilter;
use variables::{Variables, duration, lanes, names, number, read_key, switch};

use crate::{Error, Lane, Result};

/// How to start a rank. Each method sets what a `CONGA_*` variable does, and errors name that variable. Values are
/// checked when the rank starts.
///
/// ```
/// use conga::{Config, Lane};
///
/// let over_quic = Config::new().lanes([Lane::Quic]).algorithms("allreduce=ring");
/// over_quic.local(2, async |rank| rank.world().barrier().await)?;
/// # Ok::<(), conga::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Config {
    pub(crate) settings: Settings,
    pub(crate) key: Option<String>,
    costs: Option<String>,
    memory: Option<String>,
    algorithms: Option<String>,
    interface: Option<String>,
    log: Option<LevelFilter>,
    launcher: Option<Result<Launcher>>,
    /// Hashes of the variables that gave this process its rank, so that its children know to ignore those.
    marks: Vec<u64>,
}

impl Config {
    /// A world of one, with the defaults. It reads no variable.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults, changed by whichever variables are set: Conga's own, or a launcher's.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&Variables::of_process())
    }

    /// `CONGA_RANK` and `CONGA_WORLD_SIZE`.
    pub fn rank(mut self, rank: usize, size: usize) -> Self {
        (self.settings.rank, self.settings.size) = (rank, size);
        self.launcher
            .take_if(|found| !found.as_ref().is_ok_and(|found| (found.rank, found.size) == (rank, Some(size))));
        // Forget the launcher's name for the job, since a program that numbers its own ranks may combine launches.
        self.settings.job.clear();
        self
    }

    /// `CONGA_ROOT`: the `host:port` where rank 0 listens on UDP.
    pub fn root(mut self, address: &str) -> Self {
        (self.settings.root, self.settings.is_newcomer) = (address.into(), false);
        self.settings.job.clear();
        self
    }

    /// `CONGA_JOIN`: joins a running job through the rank at this `host:port`, in place of starting one. The rank
    /// starts once the job calls [`Group::grow`](crate::Group::grow), or at once if it [admits](Self::admit) newcomers.
    pub fn join(mut self, address: &str) -> Self {
        (self.settings.root, self.settings.is_newcomer) = (address.into(), true);
        self.launcher = None;
        self.rank(0, 1)
    }

    /// `CONGA_ADMIT`: whether the job lets newcomers [join](Self::join) as they come, with no rank calling
    /// [`grow`](crate::Group::grow). They are then in no group, and deal with the others through actors. Only rank 0's
    /// setting counts.
    pub fn admit(mut self, admit: bool) -> Self {
        self.settings.admits = admit;
        self
    }

    /// `CONGA_INTERFACE`: the interface, subnet or address on which this rank listens, such as `ib0` or
    /// `10.1.0.0/16`. Of several with commas between, the first that the host has counts.
    pub fn interface(mut self, choices: &str) -> Self {
        self.interface = Some(choices.into());
        self
    }

    /// `CONGA_PORTS`: the ports that ranks may listen on. Each rank takes up to four for UDP and two for TCP.
    pub fn ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.settings.ports = Some(ports);
        self
    }

    /// `CONGA_TRACE`: the file in which rank 0 writes a timeline of the whole job, for Perfetto.
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.trace = Some(file.into());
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

    /// `CONGA_FABRIC`: the libfabric providers or devices that [`Lane::Fabric`] may use, such as `mlx5_0, mlx5_1` or
    /// `tcp`. A host's ranks take the devices in turn. By default they are all of the host's RDMA cards.
    pub fn fabric(mut self, choices: &str) -> Self {
        self.settings.fabric = names(choices).map(Into::into).collect();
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

    /// `CONGA_LINGER`: how long actors may go on messaging each other once every rank has returned from main. The job
    /// is then ended, and the shutdown of the ranks that were still sending fails.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.settings.linger = linger;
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

    pub(crate) fn from_variables(variables: &Variables) -> Result<Self> {
        let Identity { own, launcher, is_in_other_job, is_newcomer, marks } =
            Identity::find(variables, Ancestry::of_process)?;
        let mut config = Self { marks, ..Self::new() };
        let size = variables.parse("CONGA_WORLD_SIZE", number)?;
        if !is_in_other_job {
            config.settings.root = variables.get("CONGA_ROOT")?.unwrap_or_default();
        }
        match (own, launcher) {
            _ if is_newcomer => config = config.join(&variables.get("CONGA_JOIN")?.unwrap_or_default()),
            (Some((rank, size)), _) => config = config.rank(rank, size),
            (None, Some(launcher)) => {
                if let Ok(Launcher { rank, size, job, .. }) = &launcher {
                    config = config.rank(*rank, size.unwrap_or(1));
                    config.settings.job.clone_from(job);
                }
                config.launcher = Some(launcher);
            }
            (None, None) if is_in_other_job => {}
            (None, None) if size > Some(1) => {
                return Err(Error::setting("CONGA_RANK", "must be set along with CONGA_WORLD_SIZE"));
            }
            (None, None) => config = config.rank(0, size.unwrap_or(1)),
        }
        (config.interface, config.log) = (variables.get("CONGA_INTERFACE")?, variables.parse("CONGA_LOG", str::parse)?);
        config.key = match (variables.get("CONGA_KEY")?, variables.parse("CONGA_KEY_FILE", read_key)?) {
            (Some(_), Some(_)) => {
                return Err(Error::setting("CONGA_KEY_FILE", "is set, and so is CONGA_KEY: keep one"));
            }
            (key, from_file) => key.or(from_file),
        };
        let settings = &mut config.settings;
        settings.ports = variables.parse("CONGA_PORTS", network::ports)?;
        settings.trace = variables.get("CONGA_TRACE")?.filter(|_| !is_in_other_job).map(Into::into);
        settings.gpu = variables.parse("CONGA_GPU", number)?;
        variables.update("CONGA_LANES", lanes, &mut settings.lanes)?;
        settings.fabric = names(&variables.get("CONGA_FABRIC")?.unwrap_or_default()).map(Into::into).collect();
        let size = |text: &str| parse_size::parse_size(text).map(|bytes| bytes as usize);
        variables.update("CONGA_MAX_MESSAGE", size, &mut settings.limits.message_bytes)?;
        variables.update("CONGA_MAX_NESTING", str::parse, &mut settings.limits.nesting)?;
        variables.update("CONGA_START_TIMEOUT", duration, &mut settings.start_timeout)?;
        let timeout = |text: &str| if switch(text) == Ok(false) { Ok(None) } else { duration(text).map(Some) };
        variables.update("CONGA_TIMEOUT", timeout, &mut settings.silence)?;
        variables.update("CONGA_LINGER", duration, &mut settings.linger)?;
        variables.update("CONGA_ADMIT", switch, &mut settings.admits)?;
        variables.update("CONGA_MEASURE", switch, &mut settings.measure)?;
        (config.costs, config.memory) = (variables.get("CONGA_COSTS")?, variables.get("CONGA_MEMORY")?);
        config.algorithms = variables.get("CONGA_ALGORITHMS")?;
        Ok(config)
    }
}

/// Whether the variables make this process one rank of a job.
pub fn is_rank() -> Result<bool> {
    let identity = Identity::find(&Variables::of_process(), Ancestry::of_process)?;
    Ok(identity.own.is_some() || identity.launcher.is_some() || identity.is_newcomer)
}

/// Whether `CONGA_RANK` is set for this process, and not inherited from a rank or overruled by an inner launcher.
pub(crate) fn has_own_rank() -> bool {
    !matches!(Identity::find(&Variables::of_process(), Ancestry::of_process), Ok(Identity { own: None, .. }))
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
