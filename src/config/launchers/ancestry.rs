//! What a process can learn from those that started it.
//!
//! Variables are inherited, so they alone do not say for whom they were meant. The ancestors' environments show which
//! launcher is the nearest. And a rank leaves a mark, from which its descendants see that its place is taken. The mark
//! is not a variable, since changing one is unsound once a process has threads.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use conga_sys::process;

use crate::config::variables::Variables;
use crate::{Error, Result};

pub(crate) struct Ancestor {
    pub pid: u32,
    /// The variables that it started with. `None` if this user may not read them.
    pub variables: Option<Variables>,
}

#[derive(Default)]
pub(crate) struct Ancestry {
    /// The parent first.
    pub ancestors: Vec<Ancestor>,
    /// The marks that other ranks have left. Each is a hash of the variables that gave that rank its number.
    pub marks: HashSet<u64>,
}

impl Ancestry {
    pub fn of_process() -> Self {
        let mut ancestors: Vec<_> = pids().map(|pid| Ancestor { pid, variables: variables(pid) }).collect();
        // Both places are searched. An orphan has lost the ancestor that made the mark, but has inherited the mark.
        // A child of Python's `subprocess` inherits no descriptors, but still has the ancestor.
        let holders = ancestors.iter().map(|ancestor| ancestor.pid).chain([std::process::id()]);
        let marks = holders.flat_map(process::marks).filter(|(owner, _)| *owner != std::process::id());
        let marks = marks.map(|(_, mark)| mark).collect();
        // macOS hides the variables of its own shells, so a wrapper script would be taken for the launcher.
        if cfg!(target_os = "macos") {
            ancestors.retain(|ancestor| ancestor.variables.is_some());
        }
        Self { marks, ancestors }
    }
}

/// Marks these as this process's, for as long as it lives.
pub(crate) fn mark(marks: &[u64]) -> Result<()> {
    let me = std::process::id();
    let held = if marks.is_empty() { Vec::new() } else { process::marks(me) };
    if marks.iter().any(|mark| !held.contains(&(me, *mark))) {
        process::mark(marks).map_err(|error| Error::system("mark this process as a rank", error))?;
    }
    Ok(())
}

/// This process's ancestors, the parent first.
fn pids() -> impl Iterator<Item = u32> {
    const GENERATIONS: usize = 64;
    let parent = |pid: &u32| Some(process::status(*pid)?.parent).filter(|parent| *parent > 0);
    std::iter::successors(parent(&std::process::id()), parent).take(GENERATIONS)
}

/// The path of a shared library whose name begins with `name`, from the nearest ancestor that has loaded one.
pub(super) fn library(name: &str) -> Option<PathBuf> {
    pids().find_map(|pid| conga_sys::libraries::loaded_by(pid, name))
}

fn variables(pid: u32) -> Option<Variables> {
    let entries = process::variables(pid)?;
    let pairs = entries.iter().filter_map(|entry| {
        let equals = entry.iter().position(|byte| *byte == b'=')?;
        Some((OsStr::from_bytes(&entry[..equals]).into(), OsStr::from_bytes(&entry[equals + 1..]).into()))
    });
    Some(Variables(pairs.collect()))
}
