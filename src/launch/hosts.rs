//! Lists of hosts, as Open MPI and MPICH users write them, and how many ranks each host gets.

use std::io::Read;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;

use conga_core::limits::RANKS;
use conga_transport::net::interfaces;

use crate::{Error, Result};

const LONGEST_FILE: u64 = 16 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// As the remote shell takes it, with any `user@`.
    pub(super) name: String,
    slots: usize,
    max_slots: Option<usize>,
}

impl Host {
    pub(super) fn local() -> Self {
        Self { name: "localhost".into(), slots: 1, max_slots: None }
    }

    /// Whether the launcher can start its ranks without a remote shell.
    pub(super) fn is_local(&self) -> bool {
        let is_own = |ip: IpAddr| ip.is_loopback() || interfaces().iter().any(|(_, own)| *own == ip);
        let system = rustix::system::uname();
        let names = [b"localhost", system.nodename().to_bytes()];
        names.iter().any(|name| name.eq_ignore_ascii_case(self.name.as_bytes())) || self.name.parse().is_ok_and(is_own)
    }
}

pub(super) fn from_list(list: &str) -> Result<Vec<Host>> {
    let entries = list.split([',', ' ', '\t', '\r', '\n']).filter(|entry| !entry.is_empty());
    let hosts = entries.map(|entry| parse(entry).map_err(|problem| format!("{entry:?}: {problem}")));
    merge(hosts).map_err(|problem| Error::setting("--hosts", problem))
}

pub(super) fn from_file(path: &Path) -> Result<Vec<Host>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(LONGEST_FILE + 1).read_to_end(&mut bytes));
    let hosts = match read {
        Ok(count) if count as u64 > LONGEST_FILE => Err(format!("it has over {LONGEST_FILE} bytes")),
        Ok(_) => from_text(&encoding_rs::UTF_8.decode(&bytes).0),
        Err(error) => Err(error.to_string()),
    };
    hosts.map_err(|problem| Error::setting("--hostfile", format!("{}: {problem}", path.display())))
}

fn from_text(text: &str) -> Result<Vec<Host>, String> {
    let text = text.replace("\r\n", "\n");
    let lines = text.split(['\n', '\r']).zip(1..).filter_map(|(line, number)| {
        let entry = line.split('#').next()?.split("//").next()?.trim();
        (!entry.is_empty()).then(|| parse(entry).map_err(|problem| format!("line {number}, {entry:?}: {problem}")))
    });
    merge(lines)
}

/// One host, such as `a`, `me@a:4`, `[fd00::1]:4` or `a slots=4 max_slots=8`.
fn parse(entry: &str) -> Result<Host, String> {
    let entry = entry.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = entry.split_whitespace();
    let first = words.next().unwrap_or_default();
    let (mut user, address) = first.rsplit_once('@').map_or((None, first), |(user, address)| (Some(user), address));
    let (name, mut slots) = match address.rsplit_once(':') {
        Some((name, slots)) if !is_ipv6(address) => (name, Some(count(slots)?)),
        _ => (address, None),
    };
    let name = if is_ipv6(name) { name.trim_matches(['[', ']']) } else { word(name, "host name")? };
    let mut max_slots = None;
    for option in words {
        let (key, value) = option.split_once('=').ok_or("expected one host on a line, as `a`, `a:4` or `a slots=4`")?;
        let is_repeated = match key.to_lowercase().replace('-', "_").as_str() {
            "slots" | "count" | "cpu" => slots.replace(count(value)?).is_some(),
            "max_slots" | "slots_max" => max_slots.replace(count(value)?).is_some(),
            "user" | "username" => user.replace(value).is_some(),
            "port" => return Err("give the port in ~/.ssh/config, or with --remote-shell".into()),
            "ifhn" => return Err("choose the network with CONGA_INTERFACE".into()),
            "binding" => return Err("pin ranks with --bind".into()),
            _ => return Err(format!("there is no option {key:?}; choose from slots, max_slots, user")),
        };
        if is_repeated {
            return Err(format!("{key} is given twice"));
        }
    }
    let slots = slots.or(max_slots).unwrap_or(1);
    if max_slots.is_some_and(|most| most < slots) {
        return Err("max_slots is below slots".into());
    }
    let name = match user {
        Some(user) => format!("{}@{name}", word(user, "user name")?),
        None => name.into(),
    };
    Ok(Host { name, slots, max_slots })
}

fn is_ipv6(text: &str) -> bool {
    text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text).parse::<Ipv6Addr>().is_ok()
}

/// Refuses a name that the remote shell could take for an option or for shell syntax.
fn word<'a>(text: &'a str, what: &str) -> Result<&'a str, String> {
    let is_plain = |c: char| c.is_alphanumeric() || matches!(c, '-' | '_' | '.' | '@');
    if text.contains('[') {
        Err("expand the range first, as `scontrol show hostnames` does".into())
    } else if text.is_empty() || text.starts_with('-') || !text.chars().all(is_plain) {
        Err(format!("{text:?} is no {what}"))
    } else {
        Ok(text)
    }
}

fn count(text: &str) -> Result<usize, String> {
    let count = text.parse().ok().filter(|count| *count <= RANKS);
    count.ok_or_else(|| format!("{text:?} is not a number of slots from 0 to {RANKS}"))
}

/// A host that is named again gets more slots.
fn merge(entries: impl Iterator<Item = Result<Host, String>>) -> Result<Vec<Host>, String> {
    let (mut hosts, mut places) = (Vec::<Host>::new(), std::collections::HashMap::new());
    for entry in entries {
        let entry = entry?;
        let place = *places.entry(entry.name.to_lowercase()).or_insert(hosts.len());
        match hosts.get_mut(place) {
            Some(host) => {
                let is_limited = host.max_slots.or(entry.max_slots).is_some();
                let most = host.max_slots.unwrap_or(host.slots) + entry.max_slots.unwrap_or(entry.slots);
                (host.slots, host.max_slots) = (host.slots + entry.slots, is_limited.then_some(most));
            }
            None => hosts.push(entry),
        }
    }
    hosts.retain(|host| host.slots > 0);
    if hosts.is_empty() { Err("it names no host that has a slot".into()) } else { Ok(hosts) }
}

pub(super) fn slots(hosts: &[Host]) -> usize {
    hosts.iter().map(|host| host.slots).sum()
}

/// The hosts that get ranks, and how many. It fills their slots in order, and then begins again.
pub(super) fn place(hosts: &[Host], ranks: usize) -> Result<Vec<(Host, usize)>> {
    let (mut placed, mut left): (Vec<_>, _) = (hosts.iter().map(|host| (host.clone(), 0)).collect(), ranks);
    while left > 0 {
        let before = left;
        for (host, count) in &mut placed {
            let more = host.slots.min(left).min(host.max_slots.map_or(left, |most| most - *count));
            (*count, left) = (*count + more, left - more);
        }
        if left == before {
            return Err(Error::setting("--ranks", format!("{ranks} is over the hosts' max_slots, {}", ranks - left)));
        }
    }
    placed.retain(|(_, count)| *count > 0);
    Ok(placed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(text: &str, ranks: Option<usize>) -> String {
        let hosts = from_text(text).unwrap();
        let placed = place(&hosts, ranks.unwrap_or(slots(&hosts))).unwrap();
        placed.iter().map(|(host, count)| format!("{}*{count}", host.name)).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn host_files_of_open_mpi_and_mpich_are_read() {
        for text in [
            "a slots=3\nb slots=2\n",
            "# ours\r\n\r\na:3 # new\r\n\tb:2",
            "a\nb\nA\nb\na\n",
            "a\tSlots = 3 max-slots=9\rb max_slots=2 // old\rc slots=0",
            "a cpu=2\nb count=2\na",
        ] {
            assert_eq!(placed(text, None), "a*3 b*2", "{text:?}");
        }
        let others = "me@a:2\nb:1 user=you\nfd00::1\n[fd00::2]:3\nme@[fd00::3] slots=2\n192.0.2.1:4";
        assert_eq!(placed(others, None), "me@a*2 you@b*1 fd00::1*1 fd00::2*3 me@fd00::3*2 192.0.2.1*4");
    }

    #[test]
    fn ranks_fill_the_slots_in_order_and_then_again() {
        assert_eq!(placed("a\nb", Some(7)), "a*4 b*3");
        assert_eq!(placed("a:4\nb:4\nc:4", Some(5)), "a*4 b*1");
        assert_eq!(placed("a slots=2 max_slots=3\nb:1", Some(8)), "a*3 b*5");
        let error = place(&from_text("a max_slots=2\na").unwrap(), 4).unwrap_err().to_string();
        assert_eq!(error, "--ranks: 4 is over the hosts' max_slots, 3");
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (line, cause) in [
            ("b slots=four", "\"four\" is not a number"),
            ("b:-1", "\"-1\" is not a number"),
            ("b 4", "as `a`, `a:4` or `a slots=4`"),
            ("b slot=4", "no option \"slot\""),
            ("b:2 slots=4", "twice"),
            ("b slots=4 max_slots=2", "below"),
            ("b port=2222", "~/.ssh/config"),
            ("n[1-4]", "expand the range"),
            ("-v", "no host name"),
            ("-v@b", "no user name"),
            ("b,c", "no host name"),
            (":4", "no host name"),
        ] {
            let problem = from_text(&format!("a\r\n{line}\r\n")).unwrap_err();
            assert!(problem.starts_with(&format!("line 2, {line:?}")) && problem.contains(cause), "{problem}");
        }
        assert!(from_text("# none\n").unwrap_err().contains("no host"));
    }
}
