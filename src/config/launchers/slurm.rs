//! Finds the first node of a Slurm step.

use std::net::ToSocketAddrs;
use std::process::Command;

use crate::{Error, Result};

/// Of a list such as `a[007-009,011]-ib,b`.
fn first_name(nodes: &str) -> String {
    let (mut name, mut rest) = (String::new(), nodes);
    while let Some((text, ranges)) = rest.split_once('[').filter(|(text, _)| !text.contains(',')) {
        name += text;
        name.extend(ranges.chars().take_while(char::is_ascii_digit));
        rest = ranges.split_once(']').map_or("", |(_, after)| after);
    }
    name + rest.split(',').next().unwrap_or_default()
}

/// Its name if that resolves, which spares the controller a question from every rank, and else Slurm's address for it.
pub(super) fn first_address(nodes: &str) -> Result<String> {
    let name = first_name(nodes);
    if name.is_empty() {
        return Err(Error::setting("SLURM_STEP_NODELIST", "names no node; set CONGA_ROOT"));
    } else if (name.as_str(), 0).to_socket_addrs().is_ok() {
        return Ok(name);
    }
    let shown = Command::new("scontrol").args(["show", "node", &name]).output().map(|shown| shown.stdout);
    let shown = String::from_utf8(shown.unwrap_or_default()).unwrap_or_default();
    let address = shown.split_whitespace().find_map(|field| field.strip_prefix("NodeAddr="));
    Ok(address.map_or(name, |address| if address.contains(':') { format!("[{address}]") } else { address.into() }))
}

#[test]
fn the_first_name_keeps_its_padding_and_its_suffix() {
    let lists =
        [("a,b[001,003-004],c", "a"), ("b[001,003-004],c", "b001"), ("r[1-2]n[08-10]-ib,x[1]", "r1n08-ib"), ("n", "n")];
    lists.into_iter().for_each(|(list, first)| assert_eq!(first_name(list), first));
}
