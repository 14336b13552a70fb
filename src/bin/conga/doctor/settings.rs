//! What is wrong with the variables, short of an error.

use std::net::ToSocketAddrs;
use std::os::unix::fs::PermissionsExt;

use super::host::finding;

/// The manual's page that lists every variable.
const MANUAL: &str = include_str!("../../../../docs/running.md");

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().trim_matches(['"', '\'']).to_owned()).filter(|value| !value.is_empty())
}

fn unknown() -> Option<String> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let is_unknown = |name: &String| name.starts_with("CONGA_") && !MANUAL.contains(&format!("`{name}`"));
    let names: Vec<_> = names.filter(is_unknown).collect();
    let fix = "check the spelling, since Conga ignores what it does not know";
    (!names.is_empty()).then(|| finding("unknown settings", names.join(", "), Some(fix.into())))
}

fn key_file() -> Option<String> {
    let path = variable("CONGA_KEY_FILE")?;
    let is_private = std::fs::metadata(&path).ok()?.permissions().mode() & 0o077 == 0;
    let fact = if is_private { "for its owner alone" } else { "open to other users" };
    Some(finding("key file", fact, (!is_private).then(|| format!("`chmod 600 {path}`"))))
}

fn root() -> Option<String> {
    let root = variable("CONGA_ROOT")?;
    let resolves = root.split(',').any(|place| place.trim().to_socket_addrs().is_ok());
    let fix = "give rank 0's `host:port`, with a name that every host knows";
    (!resolves).then(|| finding("CONGA_ROOT", format!("{root} does not resolve"), Some(fix.into())))
}

pub fn findings() -> impl Iterator<Item = String> {
    [unknown(), key_file(), root()].into_iter().flatten()
}
