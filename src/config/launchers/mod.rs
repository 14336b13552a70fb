//! What a cluster's launcher says of a rank, and how its ranks then find their root and key.

mod ancestry;
mod claims;
mod handover;
mod pmi;
mod pmix;
mod slurm;

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::sync::mpsc::{self, RecvTimeoutError};

pub(super) use ancestry::{Ancestry, mark};
use claims::{LauncherKind, RankClaim};
use conga_transport::Key;
use conga_transport::Settings;
use conga_transport::alert;
use conga_transport::net::interfaces;
use futures::future::{FutureExt, LocalBoxFuture, pending};
use pmi::Pmi;
pub(super) use pmix::Pmix;

use super::variables::{Variables, number};
use crate::{Error, Result};

/// The rank that the variables give this process, and which launcher set them.
#[derive(Default)]
pub(super) struct Identity {
    /// From `CONGA_RANK` and `CONGA_WORLD_SIZE`.
    pub own: Option<(usize, usize)>,
    /// An error matters only if the program does not give the rank itself.
    pub launcher: Option<Result<Launcher>>,
    /// `CONGA_ROOT` and `CONGA_TRACE` were set for a job that this process is not in.
    pub is_in_other_job: bool,
    pub is_newcomer: bool,
    /// To [`mark`] once the rank starts.
    pub marks: Vec<u64>,
}

impl Identity {
    pub fn find(variables: &Variables, ancestry: impl FnOnce() -> Ancestry) -> Result<Self> {
        let claims::Detection { claim, is_in_other_job, is_newcomer, marks } =
            claims::detect_launcher(variables, ancestry);
        let (own, launcher) = match claim {
            Some(Ok(claim)) if claim.family.kind == LauncherKind::Conga => {
                (claim.size.map(|size| (claim.rank, size)), None)
            }
            Some(Err(bad @ Error::Setting { .. })) => return Err(bad),
            claim => (None, claim.map(|claim| Launcher::new(claim?, variables))),
        };
        Ok(Self { own, launcher, is_in_other_job, is_newcomer, marks })
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Root {
    At(String),
    /// On one of these Slurm nodes, the likeliest first.
    Nodes(Vec<String>),
    /// Rank 0 tells the others through PMIx.
    Pmix,
    /// The launcher does not say. The text tells the user what to set.
    Unknown(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Hosts {
    One,
    /// This rank's variables suggest one host, but another rank's may say otherwise.
    ProbablyOne,
    Several,
}

#[derive(Clone, Debug)]
pub(crate) struct Launcher {
    pub rank: usize,
    /// `None` until PMIx has been asked.
    pub size: Option<usize>,
    /// Tells the job from others, and is the same on every host.
    pub job: String,
    /// Tells apart launches that have the same `job`, such as restarts. It is the same only within one host.
    launch: String,
    hosts: Hosts,
    /// The descriptor of a PMI store, through which rank 0 tells the others where it is.
    store: Option<i32>,
    /// Where rank 0 is if there is no such store.
    root: Root,
}

impl Launcher {
    fn new(RankClaim { family, rank, size, starter }: RankClaim, variables: &Variables) -> Result<Self> {
        let text = |name| variables.get(name).map(Option::unwrap_or_default);
        let count = |name| variables.parse(name, number);
        let one_if = |holds| if holds { Hosts::One } else { Hosts::Several };
        let plain = |job, hosts, root| Self { rank, size, job, launch: String::new(), hosts, store: None, root };
        let slurm = || {
            let job = format!("Slurm step {}.{}", text("SLURM_JOB_ID")?, text("SLURM_STEP_ID")?);
            let hosts = one_if(count("SLURM_STEP_NUM_NODES")? == Some(1));
            Result::<_>::Ok(plain(job, hosts, Root::Nodes(slurm::nodes(variables)?)))
        };
        Ok(match family.kind {
            LauncherKind::Torchrun => {
                let (host, port) = (text("MASTER_ADDR")?, variables.get("MASTER_PORT")?.unwrap_or("29500".into()));
                let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
                let hosts = match count("LOCAL_WORLD_SIZE")? {
                    // Kubeflow says `localhost` to rank 0 alone.
                    None if is_loopback => Hosts::ProbablyOne,
                    local => one_if(local == size),
                };
                let root = match host.is_empty() {
                    true => Root::Unknown("RANK and WORLD_SIZE are, but not MASTER_ADDR, so give rank 0's `host:port`"),
                    false => Root::At(with_port(&host, &port)),
                };
                let job = variables.get("TORCHELASTIC_RUN_ID")?.map(|id| format!("torchrun's run {id:?}"));
                // Each host counts its own restarts.
                let launch = format!("{port} {}", text("TORCHELASTIC_RESTART_COUNT")?);
                Self { launch, ..plain(job.unwrap_or_default(), hosts, root) }
            }
            LauncherKind::OpenMpi | LauncherKind::Pmix => {
                let job = variables.get("PMIX_NAMESPACE")?.map(|name| format!("PMIx namespace {name:?}"));
                plain(job.unwrap_or_default(), one_if(count("OMPI_COMM_WORLD_LOCAL_SIZE")? == size), Root::Pmix)
            }
            LauncherKind::Pmi => {
                let (store, local) = (variables.parse("PMI_FD", str::parse)?, count("MPI_LOCALNRANKS")?);
                if local.is_none() && (count("SLURM_PROCID")?, count("SLURM_STEP_NUM_TASKS")?) == (Some(rank), size) {
                    let slurm = slurm()?;
                    return Ok(Self { store: store.filter(|_| slurm.hosts != Hosts::One), ..slurm });
                }
                let advice =
                    "the launcher's PMI_FD is missing, or has served its one program: give rank 0's `host:port`";
                let hosts = one_if(local.or(count("PMI_LOCAL_SIZE")?) == size);
                Self { launch: format!("{starter:?}"), store, ..plain(String::new(), hosts, Root::Unknown(advice)) }
            }
            LauncherKind::Slurm => slurm()?,
            LauncherKind::Kubernetes => {
                let advice = "name the first pod through a headless service, as `JOB-0.SERVICE:29500`";
                plain(String::new(), Hosts::Several, Root::Unknown(advice))
            }
            LauncherKind::Conga | LauncherKind::Unsupported => {
                plain(String::new(), Hosts::One, Root::Unknown("give it"))
            }
        })
    }

    /// Asks PMIx for the job's size if no variable gives it. The session is then kept for `meet`.
    pub fn ask_size(&mut self, settings: &Settings) -> Result<Option<Pmix>> {
        if self.size.is_some() {
            return Ok(None);
        }
        let (session, size, local) = wait_for(settings, "the launcher's PMIx server", || {
            let session = Pmix::open()?;
            let (size, local) = (session.job_size()?, session.local_size()?);
            Ok((session, size, local))
        })?;
        (self.size, self.hosts) = (Some(size), if local == size { Hosts::One } else { Hosts::Several });
        Ok(Some(session))
    }

    /// Whether rank 0 can hand the other ranks a key.
    pub fn can_share_key(&self) -> bool {
        self.hosts != Hosts::Several
    }

    /// Fills in the root if it is empty, and the key unless the user gave one. The job forms while the future that
    /// this gives is polled.
    pub async fn meet(
        mut self,
        settings: &mut Settings,
        has_key: bool,
        session: Option<Pmix>,
    ) -> Result<LocalBoxFuture<'static, Infallible>> {
        if has_key && !settings.root.is_empty() {
            return Ok(pending().boxed_local());
        }
        let store = match self.store {
            Some(descriptor) => wait_for(settings, "the launcher's PMI server", move || Pmi::open(descriptor))?,
            None => None,
        };
        if let Some(store) = store.as_ref().filter(|_| self.job.is_empty()) {
            (self.job, self.launch) = (format!("PMI job {:?}", store.name), String::new());
        }
        if self.hosts == Hosts::One || !has_key {
            drop((store, session));
            let (root, key, serving) = handover::meet(&format!("{} {}", self.job, self.launch), settings).await?;
            settings.root = if settings.root.is_empty() { root } else { settings.root.clone() };
            settings.key = if has_key { settings.key.clone() } else { Key::new(&key) };
            return Ok(serving);
        }

        (settings.job, settings.is_spread) = (self.job, true);
        let own = (settings.rank == 0).then(|| own_addresses(settings));
        let mut kept = None;
        let hosts = match (store, self.root) {
            (Some(store), _) => wait_for(settings, "the other ranks at PMI's barrier", || store.share(own))?,
            (None, Root::Pmix) => {
                let timeout = settings.start_timeout;
                let (hosts, session) = wait_for(settings, "rank 0 to give its addresses to PMIx", move || {
                    let session = session.map_or_else(Pmix::open, Ok)?;
                    Ok((session.share(own, timeout)?, session))
                })?;
                kept = Some(session);
                hosts
            }
            (None, Root::Nodes(nodes)) => wait_for(settings, "the Slurm nodes' addresses", || slurm::addresses(nodes))?,
            (None, Root::At(root)) => {
                settings.root = root;
                return Ok(pending().boxed_local());
            }
            (None, Root::Unknown(advice)) => return Err(Error::setting("CONGA_ROOT", format!("is not set; {advice}"))),
        };
        settings.root_ports = root_ports(&settings.job, &mut settings.ports);
        let roots: Vec<_> = hosts.split(',').map(|host| with_port(host, settings.root_ports[0])).collect();
        settings.root = roots.join(",");
        Ok(Box::pin(async move {
            let _session = kept;
            pending().await
        }))
    }
}

fn with_port(host: &str, port: impl std::fmt::Display) -> String {
    if host.contains(':') && !host.starts_with('[') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

/// This host's addresses, with commas between. Rank 0 gives them all, since other hosts may not resolve its name.
fn own_addresses(settings: &Settings) -> String {
    /// So many fit into PMI's values of 1,024 characters.
    const MOST: usize = 16;
    let all = interfaces().into_iter().map(|(_, ip)| ip).filter(|ip| settings.address.is_none_or(|only| only == *ip));
    let all: Vec<_> = all.take(MOST).map(|ip| ip.to_string()).collect();
    if all.is_empty() { Ipv4Addr::LOCALHOST.to_string() } else { all.join(",") }
}

/// The ports for rank 0 to try, in an order that every rank can compute from the job's name. By default they lie below
/// the kernel's ephemeral ports. With `CONGA_PORTS` they begin in the top tenth of that range, which is then taken out
/// of `ports` so that no other rank binds there.
fn root_ports(job: &str, ports: &mut Option<RangeInclusive<u16>>) -> Vec<u16> {
    const MOST: usize = 64;
    let (last, count) = ports.as_ref().map_or((29_499, 9500), |ports| (*ports.end(), ports.len().div_ceil(10) as u16));
    let start = conga_core::digest([job]) % u64::from(count);
    let reserved = (0..count).cycle().skip(start as usize).take(count.into()).map(|below| last - below);
    let others = ports.as_ref().into_iter().flat_map(|ports| (*ports.start()..=last - count).rev());
    let found = reserved.chain(others).take(MOST).collect();
    *ports = ports.as_ref().map(|ports| *ports.start()..=(last - count).max(*ports.start()));
    found
}

/// Makes a call that may block for ever on a thread of its own, and gives up after the start timeout.
fn wait_for<T: Send + 'static>(
    settings: &Settings,
    what: &str,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, answer) = mpsc::channel();
    let spawned = std::thread::Builder::new().spawn(move || drop(sender.send(call())));
    spawned.map_err(|error| Error::system("start a thread", error))?;
    let (timeout, mut answered) = (settings.start_timeout, Err(RecvTimeoutError::Timeout));
    if timeout > Settings::START_NOTICE {
        answered = answer.recv_timeout(Settings::START_NOTICE);
        if answered.is_err() {
            alert!("rank {} is waiting for {what}", settings.rank);
        }
    }
    let rest = timeout.checked_sub(Settings::START_NOTICE).filter(|rest| !rest.is_zero()).unwrap_or(timeout);
    let late = |_| Error::startup(format!("waited {timeout:?} (CONGA_START_TIMEOUT) for {what}"));
    answered.or_else(|_| answer.recv_timeout(rest)).map_err(late)?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(text: &str) -> (Hosts, Option<i32>, Root) {
        let identity = Identity::find(&Variables::of_text(text), Ancestry::default).unwrap();
        let Launcher { hosts, store, root, .. } = identity.launcher.unwrap().unwrap();
        (hosts, store, root)
    }

    #[test]
    fn each_launcher_says_where_rank_0_is() {
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[1-2]";
        let nodes = || Root::Nodes(vec!["n1".into(), "n2".into()]);
        assert_eq!(detect(slurm), (Hosts::Several, None, nodes()));
        assert_eq!(detect(&format!("{slurm} PMI_RANK=1 PMI_SIZE=2")), (Hosts::Several, None, nodes()));
        assert_eq!(detect(&format!("{slurm} PMI_RANK=1 PMI_SIZE=2 PMI_FD=6")), (Hosts::Several, Some(6), nodes()));
        let mpich = format!("{slurm} PMI_RANK=2 PMI_SIZE=3 PMI_FD=6 MPI_LOCALNRANKS=3");
        assert!(matches!(detect(&mpich), (Hosts::One, Some(6), Root::Unknown(_))));
        let torchrun = format!("{mpich} RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=fd00::1 MASTER_PORT=9");
        assert_eq!(detect(&torchrun), (Hosts::Several, None, Root::At("[fd00::1]:9".into())));
        for rootless in ["JOB_COMPLETION_INDEX=3 CONGA_WORLD_SIZE=4", "RANK=1 WORLD_SIZE=2"] {
            assert!(matches!(detect(rootless), (Hosts::Several, None, Root::Unknown(_))));
        }
    }

    #[test]
    fn the_roots_ports_begin_in_the_top_tenth_and_keep_to_the_range() {
        let mut ports = Some(40_000..=40_019);
        let mut found = root_ports("job", &mut ports);
        assert!(found[..2].iter().all(|port| *port >= 40_018) && ports == Some(40_000..=40_017));
        found.sort_unstable();
        assert!(found.into_iter().eq(40_000..=40_019));
        assert_eq!(root_ports("job", &mut Some(1..=1)), [1]);
    }
}
