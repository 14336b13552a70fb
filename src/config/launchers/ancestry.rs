//! What a process can learn from those that started it.
//!
//! Variables are inherited, so they alone do not say for whom they were meant. The ancestors' environments show which
//! launcher is the nearest. And a rank leaves a mark, from which its descendants see that its place is taken. The mark
//! is the name of an empty file that the rank keeps open: changing a variable is unsound once a process has threads.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::config::variables::Variables;
use crate::{Error, Result};

const MARK: &str = "conga-rank";

pub(crate) struct Ancestor {
    pub pid: u32,
    /// Those that it started with. `None` if this user may not read them.
    pub variables: Option<Variables>,
}

#[derive(Default)]
pub(crate) struct Ancestry {
    /// The parent first.
    pub ancestors: Vec<Ancestor>,
    /// What other processes have marked as theirs.
    pub marks: HashSet<u64>,
}

impl Ancestry {
    pub fn of_process() -> Self {
        let ancestors: Vec<_> = pids().map(|pid| Ancestor { pid, variables: variables(pid) }).collect();
        // An orphan has no such ancestor, but has inherited the file. Python's `subprocess` does the opposite.
        let holders = ancestors.iter().map(|ancestor| ancestor.pid.to_string()).chain(["self".into()]);
        let marks = holders.flat_map(|holder| marks_in(&holder)).filter(|(owner, _)| *owner != std::process::id());
        Self { marks: marks.map(|(_, mark)| mark).collect(), ancestors }
    }
}

/// Marks these as this process's, for as long as it lives.
pub(crate) fn mark(marks: &[u64]) -> Result<()> {
    let me = std::process::id();
    let held = if marks.is_empty() { Vec::new() } else { marks_in("self") };
    if marks.iter().any(|mark| !held.contains(&(me, *mark))) {
        let name = marks.iter().fold(format!("{MARK} {me}"), |name, mark| format!("{name} {mark:x}"));
        let file = memfd_create(name, MemfdFlags::empty()).map_err(|error| Error::system("create a memfd", error))?;
        std::mem::forget(file);
    }
    Ok(())
}

/// The parent first.
pub(super) fn pids() -> impl Iterator<Item = u32> {
    const GENERATIONS: usize = 64;
    let parent = |process: &str| {
        let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok().filter(|pid| *pid > 0)
    };
    std::iter::successors(parent("self"), move |pid: &u32| parent(&pid.to_string())).take(GENERATIONS)
}

/// The file of the nearest ancestor's shared library whose name begins so.
pub(super) fn library(name: &str) -> Option<PathBuf> {
    pids().find_map(|pid| {
        let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        let mut files = maps.lines().filter_map(|line| Some(PathBuf::from(&line[line.find('/')?..])));
        files.find(|file| {
            file.file_name().is_some_and(|each| each.as_bytes().starts_with(name.as_bytes())) && file.exists()
        })
    })
}

fn variables(pid: u32) -> Option<Variables> {
    let bytes = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let pairs = bytes.split(|byte| *byte == 0).filter_map(|entry| {
        let equals = entry.iter().position(|byte| *byte == b'=')?;
        Some((OsStr::from_bytes(&entry[..equals]).into(), OsStr::from_bytes(&entry[equals + 1..]).into()))
    });
    Some(Variables(pairs.collect()))
}

/// The marks that a process holds open, each after the process that made it.
fn marks_in(process: &str) -> Vec<(u32, u64)> {
    let (mut found, prefix) = (Vec::new(), format!("/memfd:{MARK} "));
    for entry in std::fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten() {
        let target = std::fs::read_link(entry.path()).unwrap_or_default();
        let mut words = target.to_str().and_then(|name| name.strip_prefix(&prefix)).unwrap_or_default().split(' ');
        if let Some(Ok(owner)) = words.next().map(str::parse) {
            found.extend(words.map_while(|word| Some((owner, u64::from_str_radix(word, 16).ok()?))));
        }
    }
    found
}
