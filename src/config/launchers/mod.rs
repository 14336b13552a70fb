//! What a cluster's launcher says of a rank, and how its ranks then find their root and key.

mod handover;
mod pmi;
mod slurm;

use std::convert::Infallible;
use std::ops::RangeInclusive;

use conga_actors::{Key, Settings};
use futures::future::{FutureExt, LocalBoxFuture, pending};
use pmi::Pmi;

use super::variables::{Variables, number};
use crate::{Error, Result};

/// The variables that give a rank and the job's size. Launchers nest and leave the outer one's set, so order matters.
const TORCHRUN: [&str; 2] = ["RANK", "WORLD_SIZE"];
const OPEN_MPI: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"];
const PMI: [&str; 2] = ["PMI_RANK", "PMI_SIZE"];
const SLURM: [&str; 2] = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"];
const KUBERNETES: [&str; 2] = ["JOB_COMPLETION_INDEX", "CONGA_WORLD_SIZE"];

#[derive(Clone, Debug, PartialEq)]
enum Root {
    At(String),
    /// The first of these Slurm nodes.
    Node(String),
    /// In the key-value store on this file descriptor.
    Store(i32),
    /// What the user must do about it.
    Unknown(&'static str),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launcher {
    pub rank: usize,
    pub size: usize,
    /// Tells the job from this user's others on the host.
    identity: String,
    is_on_one_host: bool,
    root: Root,
}

impl Launcher {
    pub fn detect(variables: &Variables) -> Result<Option<Self>> {
        let is_set = |name| variables.get(name).map(|value| value.is_some());
        let family = [
            (TORCHRUN, "MASTER_ADDR"),
            (OPEN_MPI, OPEN_MPI[1]),
            (PMI, PMI[1]),
            (SLURM, SLURM[1]),
            (KUBERNETES, KUBERNETES[1]),
        ]
        .into_iter()
        .find(|([rank, size], sign)| [rank, size, sign].into_iter().all(|name| is_set(name) != Ok(false)));
        let Some((family, _)) = family else { return Ok(None) };
        let text = |name| variables.get(name).map(Option::unwrap_or_default);
        let count = |name| variables.parse(name, number);
        let (rank, size) = (count(family[0])?.unwrap_or(0), count(family[1])?.unwrap_or(1));
        let step = format!("slurm {} {}", text("SLURM_JOB_ID")?, text("SLURM_STEP_ID")?);
        let (identity, is_on_one_host, root) = match family {
            TORCHRUN => {
                let (host, port) = (text("MASTER_ADDR")?, variables.get("MASTER_PORT")?.unwrap_or("29500".into()));
                let is_loopback =
                    host == "localhost" || host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
                let root = if host.contains(':') && !host.starts_with('[') {
                    format!("[{host}]:{port}")
                } else {
                    format!("{host}:{port}")
                };
                let identity =
                    format!("{root} {} {}", text("TORCHELASTIC_RUN_ID")?, text("TORCHELASTIC_RESTART_COUNT")?);
                (identity, count("LOCAL_WORLD_SIZE")?.map_or(is_loopback, |local| local == size), Root::At(root))
            }
            OPEN_MPI => {
                let advice = "mpirun does not say where rank 0 is: pass `-x CONGA_ROOT=HOST:PORT`, with its host and a free port";
                (text("PMIX_NAMESPACE")?, count("OMPI_COMM_WORLD_LOCAL_SIZE")? == Some(size), Root::Unknown(advice))
            }
            PMI => {
                let is_on_one_host = match count("MPI_LOCALNRANKS")? {
                    Some(local) => local == size,
                    None => count("SLURM_STEP_NUM_NODES")? == Some(1),
                };
                let advice = "the launcher set no PMI_FD, so give rank 0's `host:port`";
                (
                    step,
                    is_on_one_host,
                    variables.parse("PMI_FD", str::parse)?.map_or(Root::Unknown(advice), Root::Store),
                )
            }
            SLURM => (step, count("SLURM_STEP_NUM_NODES")? == Some(1), Root::Node(text("SLURM_STEP_NODELIST")?)),
            _ => (
                String::new(),
                false,
                Root::Unknown("name the first pod through a headless service, as `JOB-0.SERVICE:29500`"),
            ),
        };
        Ok(Some(Self { rank, size, identity, is_on_one_host, root }))
    }

    /// Whether rank 0 can hand the other ranks a key.
    pub fn can_share_key(&self) -> bool {
        self.is_on_one_host
    }

    /// Fills in the root if it is empty, and the key unless the user gave one. The job forms while the future that
    /// this gives is polled.
    pub async fn meet(&self, settings: &mut Settings, has_key: bool) -> Result<LocalBoxFuture<'static, Infallible>> {
        if has_key && !settings.root.is_empty() {
            return Ok(pending().boxed_local());
        }
        let mut store = match self.root {
            Root::Store(descriptor) => Some(Pmi::open(descriptor, settings.start_timeout)?),
            _ => None,
        };
        let identity = format!("{} {}", self.identity, store.as_ref().map_or("", |store| &store.name));
        let port = if self.is_on_one_host || matches!(self.root, Root::At(_)) {
            0
        } else {
            root_port(&identity, &mut settings.ports)
        };
        let mut serving = pending().boxed_local();
        match (&self.root, &mut store) {
            _ if self.is_on_one_host => {
                let (root, key);
                (root, key, serving) = handover::meet(&identity, settings).await?;
                settings.root = if settings.root.is_empty() { root } else { settings.root.clone() };
                settings.key = if has_key { settings.key.clone() } else { Key::new(&key) };
            }
            (_, Some(store)) => settings.root = store.share_root(settings, port)?,
            (Root::At(root), _) => (settings.root, settings.is_spread) = (root.clone(), true),
            (Root::Node(nodes), _) => settings.root = format!("{}:{port}", slurm::first_address(nodes)?),
            (Root::Unknown(advice), _) => return Err(Error::setting("CONGA_ROOT", format!("is not set; {advice}"))),
            (Root::Store(_), None) => unreachable!("it was opened"),
        }
        store.map_or(Ok(()), Pmi::close).map(|()| serving)
    }
}

/// It is below those that the kernel gives out, or in the top tenth of the user's, which ranks then leave alone.
fn root_port(identity: &str, ports: &mut Option<RangeInclusive<u16>>) -> u16 {
    let (last, count) = ports.as_ref().map_or((29_499, 9500), |ports| (*ports.end(), ports.len().div_ceil(10) as u16));
    *ports = ports.as_ref().map(|ports| *ports.start()..=(last - count).max(*ports.start()));
    last - (conga_core::digest([identity]) % u64::from(count)) as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn detect(text: &str) -> Option<(usize, usize, bool, Root)> {
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        let launcher = Launcher::detect(&Variables(pairs.map(|(name, value)| (name.into(), value.into())).collect()));
        launcher.unwrap().map(|found| (found.rank, found.size, found.is_on_one_host, found.root))
    }

    #[test]
    fn the_innermost_launcher_gives_every_value() {
        let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[1-2]";
        assert_eq!(detect(slurm), Some((1, 2, false, Root::Node("n[1-2]".into()))));
        let mpich = format!("{slurm} PMI_RANK=2 PMI_SIZE=3 PMI_FD=6 MPI_LOCALNRANKS=3");
        assert_eq!(detect(&mpich), Some((2, 3, true, Root::Store(6))));
        let torchrun = format!("{mpich} RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=fd00::1 MASTER_PORT=9");
        assert_eq!(detect(&torchrun), Some((5, 8, false, Root::At("[fd00::1]:9".into()))));
        assert!(matches!(detect("JOB_COMPLETION_INDEX=3 CONGA_WORLD_SIZE=4"), Some((3, 4, false, Root::Unknown(_)))));
    }

    #[test]
    fn a_batch_script_or_a_stray_variable_is_no_launcher() {
        for stray in ["SLURM_PROCID=0 SLURM_NTASKS=8", "RANK=1 WORLD_SIZE=2", "JOB_COMPLETION_INDEX=3"] {
            assert_eq!(detect(stray), None);
        }
    }
}
