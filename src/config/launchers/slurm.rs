//! Lists the nodes on which rank 0 of a Slurm step may be.
//!
//! It is usually on the first. With `-m arbitrary` or a heterogeneous step it can be on any, and no variable says
//! which.

use std::collections::HashMap;
use std::io::Read;
use std::net::ToSocketAddrs;
use std::process::{Command, Stdio};

use conga_core::limits::RANKS;

use crate::config::variables::Variables;
use crate::{Error, Result};

/// The step's nodes, with the likeliest host of rank 0 first.
pub(super) fn nodes(variables: &Variables) -> Result<Vec<String>> {
    let mut nodes = variables.parse("SLURM_STEP_NODELIST", expand)?.unwrap_or_default();
    for hint in ["SLURM_JOB_NODELIST_HET_GROUP_0", "SLURM_JOB_NODELIST_PACK_GROUP_0", "SLURM_ARBITRARY_NODELIST"] {
        if let Ok(Some(hinted)) = variables.parse(hint, expand) {
            nodes.sort_by_key(|node| Some(node) != hinted.first());
        }
    }
    Ok(nodes)
}

/// The names in a list such as `a[007-009,011]-ib,b`.
fn expand(list: &str) -> Result<Vec<String>, &'static str> {
    const BAD: &str = "expected a list of nodes such as a[01-04,07],b";
    let mut is_inside = false;
    let patterns = list.split(|c| {
        is_inside = c == '[' || (is_inside && c != ']');
        c == ',' && !is_inside
    });
    let mut all = Vec::new();
    for mut rest in patterns.filter(|pattern| !pattern.is_empty()) {
        let mut names = vec![String::new()];
        while let Some((text, after)) = rest.split_once('[') {
            let ((ranges, suffix), mut numbers) = (after.split_once(']').ok_or(BAD)?, Vec::new());
            for range in ranges.split(',') {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                let range = first.parse::<u64>().or(Err(BAD))?..=last.parse().or(Err(BAD))?;
                let room = RANKS - numbers.len();
                numbers.extend(range.take(room).map(|number| format!("{number:0width$}", width = first.len())));
            }
            let longer =
                names.iter().flat_map(|name| numbers.iter().map(move |number| format!("{name}{text}{number}")));
            (names, rest) = (longer.take(RANKS).collect(), suffix);
        }
        let room = RANKS - all.len();
        all.extend(names.into_iter().take(room).map(|name| name + rest));
    }
    Ok(all)
}

/// The nodes' addresses, with commas between. If the first name resolves, the names are used as they are, which spares
/// Slurm's controller a query from every rank. Otherwise `scontrol` is asked.
pub(super) fn addresses(nodes: Vec<String>) -> Result<String> {
    /// The kernel takes no argument that is longer than 128 KiB.
    const MOST_ASKED: usize = 2048;
    let first = nodes.first().ok_or_else(|| Error::setting("SLURM_STEP_NODELIST", "names no node; set CONGA_ROOT"))?;
    let mut shown = String::new();
    if (first.as_str(), 0).to_socket_addrs().is_err() {
        let mut scontrol = Command::new("scontrol");
        scontrol.args(["--oneliner", "show", "node", &nodes[..nodes.len().min(MOST_ASKED)].join(",")]);
        // Not `output`, which fails in a process that ignores SIGCHLD.
        if let Ok(mut child) = scontrol.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn() {
            let _ = child.stdout.take().expect("it is piped").read_to_string(&mut shown);
            let _ = child.wait();
        }
    }
    fn field<'a>(line: &'a str, name: &str) -> Option<&'a str> {
        line.split_whitespace().find_map(|field| field.strip_prefix(name))
    }
    let known: HashMap<_, _> =
        shown.lines().filter_map(|line| field(line, "NodeName=").zip(field(line, "NodeAddr="))).collect();
    let addresses: Vec<_> = nodes.iter().map(|node| known.get(node.as_str()).copied().unwrap_or(node)).collect();
    Ok(addresses.join(","))
}

#[test]
fn names_keep_their_padding_and_their_suffix() {
    assert_eq!(expand("a,b[001,009-010],c").unwrap(), ["a", "b001", "b009", "b010", "c"]);
    assert_eq!(expand("r[1-2]n[9-10]-ib").unwrap(), ["r1n9-ib", "r1n10-ib", "r2n9-ib", "r2n10-ib"]);
    assert_eq!(expand("a[0-99999999999]b[0-999999]").unwrap().len(), RANKS);
    assert!(expand("a[1").is_err() && expand("a[x]").is_err());
}
