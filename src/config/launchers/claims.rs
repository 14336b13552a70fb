//! Decides which launcher's variables are meant for this process.
//!
//! Launchers nest, and the outer one's variables stay set. So each family of variables makes a claim, and the claim of
//! the launcher that is nearest among the ancestors wins. Where that does not settle it, the process stops.

use std::ffi::OsStr;
use std::fmt;

use super::ancestry::Ancestry;
use crate::config::variables::{Variables, number};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LauncherKind {
    Conga,
    Torchrun,
    OpenMpi,
    Pmi,
    Pmix,
    Slurm,
    Kubernetes,
    /// It is recognised only so that its ranks do not each run alone.
    Unsupported,
}

#[derive(Debug)]
pub(super) struct Family {
    pub kind: LauncherKind,
    rank: &'static str,
    size: Option<&'static str>,
    /// Further variables that, with the rank and the size, tell one launch from another.
    others: &'static [&'static str],
}

const fn unsupported(rank: &'static str, size: Option<&'static str>) -> Family {
    Family { kind: LauncherKind::Unsupported, rank, size, others: &[] }
}

/// Of launchers that are equally near, the first is preferred.
const FAMILIES: &[Family] = &[
    Family { kind: LauncherKind::Conga, rank: "CONGA_RANK", size: Some("CONGA_WORLD_SIZE"), others: &["CONGA_ROOT"] },
    Family {
        kind: LauncherKind::Torchrun,
        rank: "RANK",
        size: Some("WORLD_SIZE"),
        others: &["MASTER_ADDR", "MASTER_PORT"],
    },
    Family {
        kind: LauncherKind::OpenMpi,
        rank: "OMPI_COMM_WORLD_RANK",
        size: Some("OMPI_COMM_WORLD_SIZE"),
        others: &["PMIX_NAMESPACE"],
    },
    Family { kind: LauncherKind::Pmi, rank: "PMI_RANK", size: Some("PMI_SIZE"), others: &["PMI_FD", "PMI_JOBID"] },
    Family { kind: LauncherKind::Pmix, rank: "PMIX_RANK", size: None, others: &["PMIX_NAMESPACE"] },
    Family {
        kind: LauncherKind::Slurm,
        rank: "SLURM_PROCID",
        size: Some("SLURM_STEP_NUM_TASKS"),
        others: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
    Family {
        kind: LauncherKind::Kubernetes,
        rank: "JOB_COMPLETION_INDEX",
        size: Some("CONGA_WORLD_SIZE"),
        others: &[],
    },
    unsupported("PMI_RANK", None),
    unsupported("PMI_ID", None),
    unsupported("PALS_RANKID", None),
    unsupported("ALPS_APP_PE", None),
    unsupported("MP_CHILD", Some("MP_PROCS")),
    unsupported("MPIRUN_RANK", Some("MPIRUN_NPROCS")),
    unsupported("MV2_COMM_WORLD_RANK", Some("MV2_COMM_WORLD_SIZE")),
    unsupported("FLUX_TASK_RANK", Some("FLUX_JOB_SIZE")),
    unsupported("JSM_NAMESPACE_RANK", Some("JSM_NAMESPACE_SIZE")),
    unsupported("HOROVOD_RANK", Some("HOROVOD_SIZE")),
];

/// The rank and size that one launcher's variables give this process.
#[derive(Clone, Copy, Debug)]
pub(super) struct RankClaim {
    pub family: &'static Family,
    pub rank: usize,
    pub size: Option<usize>,
    /// The process that set the variables, if it can be seen.
    pub starter: Option<u32>,
}

#[derive(Default)]
pub(super) struct Detection {
    /// The claim that wins, or why none can be trusted.
    pub claim: Option<Result<RankClaim>>,
    /// `CONGA_ROOT` and `CONGA_TRACE` were set for a job that this process is not in.
    pub is_in_other_job: bool,
    /// `CONGA_JOIN` is set, and for this process.
    pub is_newcomer: bool,
    /// Hashes of the claims that this process's descendants must ignore once it is a rank.
    pub marks: Vec<u64>,
}

fn raw<'a>(variables: &'a Variables, name: &str) -> &'a [u8] {
    variables.0.get(OsStr::new(name)).map_or(&[], |value| value.as_encoded_bytes().trim_ascii())
}

fn mark_of(variables: &Variables, names: impl IntoIterator<Item = &'static str>) -> u64 {
    conga_core::digest(names.into_iter().flat_map(|name| [name.as_bytes(), raw(variables, name)]))
}

/// Two launches by MPICH may differ in nothing but the socket behind `PMI_FD`.
fn mark_of_pmi_socket(variables: &Variables) -> Option<u64> {
    conga_sys::net::unix::inode(variables.parse("PMI_FD", number).ok()??.try_into().ok()?)
}

impl Family {
    fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.rank].into_iter().chain(self.size).chain(self.others.iter().copied())
    }

    fn is_present(&self, variables: &Variables) -> bool {
        let is_set = |name| variables.get(name) != Ok(None);
        let is_many = |name| matches!(variables.parse(name, number), Ok(Some(2..)));
        is_set(self.rank)
            && match self.kind {
                LauncherKind::Conga => true,
                // Other programs use these two names too.
                LauncherKind::Torchrun => is_set("WORLD_SIZE") && (is_set("MASTER_ADDR") || is_many("WORLD_SIZE")),
                // Slurm's own variables say the same, and need no library.
                LauncherKind::Pmix => !raw(variables, "PMIX_NAMESPACE").starts_with(b"slurm.pmix."),
                // An Indexed Job with no such settings is a set of independent tasks.
                LauncherKind::Kubernetes => {
                    !is_set("CONGA_RANK") && (is_set("CONGA_WORLD_SIZE") || is_set("CONGA_ROOT"))
                }
                LauncherKind::Unsupported => self.rank != "PMI_RANK" || !is_set("PMI_SIZE"),
                // A batch script has SLURM_PROCID too, but no step.
                LauncherKind::OpenMpi | LauncherKind::Pmi | LauncherKind::Slurm => self.size.is_some_and(is_set),
            }
    }

    /// How many ancestors in a row have the same values. The launcher is the next.
    fn distance(&self, variables: &Variables, ancestry: &Ancestry) -> usize {
        let has_same = |theirs: &Variables| self.names().all(|name| raw(theirs, name) == raw(variables, name));
        ancestry.ancestors.iter().take_while(|ancestor| ancestor.variables.as_ref().is_some_and(has_same)).count()
    }

    fn read(&'static self, variables: &Variables, starter: Option<u32>) -> Result<RankClaim> {
        let rank = variables.parse(self.rank, number)?.unwrap_or(0);
        let size = self.size.map(|name| variables.parse(name, number)).transpose()?.flatten();
        if let (LauncherKind::Conga | LauncherKind::Kubernetes, None) = (self.kind, size) {
            return Err(Error::setting("CONGA_WORLD_SIZE", format!("must be set along with {}", self.rank)));
        }
        Ok(RankClaim { family: self, rank, size, starter })
    }
}

impl RankClaim {
    fn agrees_with(&self, other: &Self) -> bool {
        self.rank == other.rank && self.size.zip(other.size).is_none_or(|(ours, theirs)| ours == theirs)
    }
}

impl fmt::Display for RankClaim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.family.rank, self.rank)?;
        self.family.size.zip(self.size).map_or(Ok(()), |(name, size)| write!(f, " {name}={size}"))
    }
}

pub(super) fn detect_launcher(variables: &Variables, ancestry: impl FnOnce() -> Ancestry) -> Detection {
    let present: Vec<_> = FAMILIES.iter().filter(|family| family.is_present(variables)).collect();
    let [root, join] =
        ["CONGA_ROOT", "CONGA_JOIN"].map(|name| (variables.get(name) != Ok(None)).then(|| mark_of(variables, [name])));
    if present.is_empty() && root.or(join).is_none() {
        return Detection::default();
    }
    let (ancestry, socket) = (ancestry(), mark_of_pmi_socket(variables));
    let is_marked = |mark: u64| ancestry.marks.contains(&mark);
    let mark = |family: &Family| mark_of(variables, family.names());
    let is_free = |family: &&Family| {
        !is_marked(mark(family))
            || (family.kind == LauncherKind::Pmi && socket.is_some_and(|socket| !is_marked(socket)))
    };
    let free: Vec<_> = present.iter().copied().filter(is_free).collect();
    let is_newcomer = join.is_some_and(|join| !is_marked(join));
    let claim = if is_newcomer { None } else { choose(variables, &ancestry, &free) };

    let is_child = free.len() < present.len() || root.into_iter().chain(join).any(is_marked);
    let is_in_other_job = match &claim {
        Some(Ok(claim)) => claim.family.kind != LauncherKind::Conga && present[0].kind == LauncherKind::Conga,
        _ => is_child && !is_newcomer,
    };
    let marks = present.iter().map(|family| mark(family)).chain(root).chain(join).chain(socket).collect();
    Detection { claim, is_in_other_job, is_newcomer, marks }
}

fn choose(variables: &Variables, ancestry: &Ancestry, families: &[&'static Family]) -> Option<Result<RankClaim>> {
    let distance = families.iter().map(|family| family.distance(variables, ancestry)).min()?;
    let (mut nearest, outer): (Vec<&Family>, Vec<_>) =
        families.iter().partition(|family| family.distance(variables, ancestry) == distance);
    // srun hands its caller's variables to the tasks, so those of an outer step seem as near as its own.
    let step = [raw(variables, "SLURM_JOB_ID"), raw(variables, "SLURM_STEP_ID")].join(&b'.');
    let is_of_other_step = ![&[][..], &step].contains(&raw(variables, "PMI_JOBID"));
    if is_of_other_step && nearest.iter().any(|family| family.kind == LauncherKind::Slurm) {
        nearest.retain(|family| family.kind != LauncherKind::Pmi);
    }
    let starter = ancestry.ancestors.get(distance);
    let first = match nearest[0].read(variables, starter.map(|starter| starter.pid)) {
        Ok(claim) if claim.family.kind != LauncherKind::Conga => claim,
        // Conga's own variables are how a user settles the matter.
        read => return Some(read),
    };

    // Inside a container the ancestors cannot be seen, so all launchers seem equally near.
    let started = distance.checked_sub(1).map_or(std::process::id(), |place| ancestry.ancestors[place].pid);
    let is_hidden = starter.is_none_or(|starter| starter.variables.is_none())
        && raw(variables, "SLURM_TASK_PID") != started.to_string().as_bytes();
    // The order of `FAMILIES` is trusted there. If it is wrong, a job of several ranks fails to form, which the user
    // sees. Only a world of one would run unnoticed, so that case is still checked against the other launchers.
    let rivals = if is_hidden && first.size > Some(1) { &[] } else { &nearest[1..] };
    // A script that exports these for PyTorch's sake has launched nothing.
    let is_placeholder = first.family.kind == LauncherKind::Torchrun
        && first.size == Some(1)
        && raw(variables, "TORCHELASTIC_RUN_ID").is_empty();
    let mut rivals = rivals.iter().chain(outer.iter().filter(|_| is_placeholder));
    let rival = rivals.find_map(|family| family.read(variables, None).ok().filter(|rival| !rival.agrees_with(&first)));

    let refuse = |problem: String| {
        let advice = "set CONGA_RANK and CONGA_WORLD_SIZE for each process, to 0 and 1 if it is to run alone";
        Err(Error::startup(format!("{problem}; {advice}")))
    };
    Some(match rival {
        Some(rival) => refuse(format!("two launchers disagree, and either may be the inner one: {first}, but {rival}")),
        None if first.family.kind == LauncherKind::Unsupported && first.size != Some(1) => {
            refuse(format!("{first} comes from a launcher that Conga does not support"))
        }
        None => Ok(first),
    })
}

#[cfg(test)]
mod tests {
    use super::super::ancestry::Ancestor;
    use super::*;

    const SLURM: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID=5 SLURM_STEP_ID=1";
    const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=node0 TORCHELASTIC_RUN_ID=none";
    const PLACEHOLDER: &str = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost";
    const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 PMIX_RANK=2 PMIX_NAMESPACE=job";
    const CONGA: &str = "CONGA_RANK=0 CONGA_WORLD_SIZE=2 CONGA_ROOT=node0:9";

    /// Each layer is what one process adds for its child. The outermost process can be seen unless `is_hidden`.
    fn detection(layers: &[&str], is_hidden: bool, marks: &[u64]) -> Detection {
        let within = |count: usize| Variables::of_text(&layers[..count].join(" "));
        let ancestor = |count| Ancestor { pid: 1, variables: (count > 0 || !is_hidden).then(|| within(count)) };
        let ancestors = (0..layers.len()).rev().map(ancestor).collect();
        detect_launcher(&within(layers.len()), || Ancestry { ancestors, marks: marks.iter().copied().collect() })
    }

    fn winner(detection: Detection) -> String {
        match detection.claim {
            None => "nobody".into(),
            Some(Ok(claim)) => format!("{:?}", claim.family.kind),
            Some(Err(error)) => error.to_string(),
        }
    }

    fn among(layers: &[&str]) -> String {
        winner(detection(layers, false, &[]))
    }

    #[test]
    fn the_nearest_launcher_wins() {
        assert_eq!(among(&[SLURM, TORCHRUN, ""]), "Torchrun");
        assert_eq!(among(&[TORCHRUN, SLURM]), "Slurm");
        assert_eq!(among(&[PLACEHOLDER, OPEN_MPI]), "OpenMpi");
        assert!(among(&[OPEN_MPI, "PMIX_RANK=0 PMIX_NAMESPACE=inner"]).contains("disagree"));
        assert_eq!(among(&[SLURM, "PMIX_RANK=0 PMIX_NAMESPACE=inner"]), "Pmix");
        assert_eq!(among(&[SLURM, &format!("{PLACEHOLDER} TORCHELASTIC_RUN_ID=alone")]), "Torchrun");
        assert_eq!(among(&[OPEN_MPI, CONGA]), "Conga");
        let inside = detection(&[CONGA, OPEN_MPI], false, &[]);
        assert!(inside.is_in_other_job && winner(inside) == "OpenMpi");
    }

    #[test]
    fn equally_near_launchers_must_agree() {
        let beside_slurm = |other: &str| among(&[&format!("{SLURM} {other}")]);
        assert_eq!(beside_slurm("RANK=1 WORLD_SIZE=3 MASTER_ADDR=node0"), "Torchrun");
        assert_eq!(beside_slurm("PMI_RANK=0 PMI_SIZE=1 PMI_JOBID=5.0"), "Slurm");
        assert_eq!(beside_slurm("PALS_RANKID=1 PMIX_RANK=1 PMIX_NAMESPACE=slurm.pmix.5.1"), "Slurm");
        assert_eq!(beside_slurm(CONGA), "Conga");
        for doubtful in [beside_slurm(PLACEHOLDER), among(&[SLURM, PLACEHOLDER])] {
            assert!(doubtful.contains("RANK=0 WORLD_SIZE=1, but SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=3"), "{doubtful}");
        }
    }

    #[test]
    fn in_a_container_the_usual_order_holds_but_never_gives_a_world_of_one() {
        let beside_slurm = |other: &str| winner(detection(&[&format!("{SLURM} {other}")], true, &[]));
        assert_eq!(beside_slurm(TORCHRUN), "Torchrun");
        assert!(beside_slurm(PLACEHOLDER).contains("disagree"));
    }

    #[test]
    fn an_unsupported_launcher_is_named_and_a_stray_variable_is_no_launcher() {
        for unsupported in ["PALS_RANKID=0", "PMI_RANK=1", "PMI_ID=2", "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2"] {
            assert!(among(&[SLURM, unsupported]).contains(&format!("{unsupported} comes from a launcher")));
        }
        for stray in ["SLURM_PROCID=0 SLURM_NTASKS=8", "RANK=0 WORLD_SIZE=1", "RANK=high", "JOB_COMPLETION_INDEX=3"] {
            assert_eq!(among(&[stray]), "nobody");
        }
    }

    #[test]
    fn a_ranks_child_has_none_of_its_claims_but_can_be_given_new_ones() {
        let marks = detection(&[SLURM, CONGA], false, &[]).marks;
        let child = detection(&[SLURM, CONGA, ""], false, &marks);
        assert!(child.is_in_other_job && winner(child) == "nobody");
        assert_eq!(winner(detection(&[SLURM, CONGA, "CONGA_RANK=1"], false, &marks)), "Conga");
        assert!(detection(&[SLURM, CONGA, "CONGA_JOIN=node0:9"], false, &marks).is_newcomer);
        let marks = detection(&["CONGA_JOIN=node0:9"], false, &[]).marks;
        assert!(!detection(&["CONGA_JOIN=node0:9", ""], false, &marks).is_newcomer);
    }
}
