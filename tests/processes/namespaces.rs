//! Network namespaces that stand for hosts, joined to each other and to nothing else.

use std::process::Command;

use crate::support::*;

pub struct Hosts {
    names: Vec<String>,
    /// Each one's /etc/hosts.
    files: Vec<tempfile::NamedTempFile>,
    pub root: String,
}

impl Hosts {
    pub fn apart(test: &str, count: usize) -> Self {
        let names = (0..count).map(|host| format!("conga-{test}-{}-{host}", std::process::id())).collect();
        let files = (0..count).map(|_| tempfile::NamedTempFile::new().unwrap()).collect();
        let hosts = Self { names, files, root: "192.0.2.1:29500".into() };
        for (host, name) in hosts.names.iter().enumerate() {
            run(command("ip").args(["netns", "add", name])).succeeded();
            hosts.shell(host, "ip link set lo up");
        }
        hosts
    }

    /// Two, at 192.0.2.1 and 192.0.2.2.
    pub fn new(test: &str) -> Self {
        let hosts = Self::apart(test, 2);
        hosts.wire("wire", [0, 1], "192.0.2.#/24");
        hosts
    }

    pub fn name(&self, host: usize) -> &str {
        &self.names[host]
    }

    /// `#` in the address stands for the host's number plus 1.
    pub fn wire(&self, name: &str, ends: [usize; 2], address: &str) {
        self.shell(
            ends[0],
            &format!("ip link add name {name} type veth peer name {name} netns {}", self.names[ends[1]]),
        );
        ends.into_iter().for_each(|host| self.configure(host, name, address));
    }

    pub fn configure(&self, host: usize, interface: &str, address: &str) {
        let (address, at_once) =
            (address.replace('#', &(host + 1).to_string()), if address.contains(':') { "nodad" } else { "" });
        self.shell(host, &format!("ip address add {address} dev {interface} {at_once}; ip link set {interface} up"));
    }

    pub fn resolve(&self, host: usize, lines: &str) {
        std::fs::write(&self.files[host], lines).unwrap();
    }

    /// Drops what arrives at the host and fits an nftables rule.
    pub fn block(&self, host: usize, rule: &str) {
        self.filter(host, &format!("iifname != lo {rule} drop"));
    }

    /// Makes the host send packets as a wire carries them, and not joined for the card to cut.
    pub fn segment(&self, host: usize) {
        self.shell(host, "ip link set wire gso_max_segs 1");
    }

    /// Applies an nftables rule to all that arrives at the host.
    pub fn filter(&self, host: usize, rule: &str) {
        let chain = format!("chain input {{ type filter hook input priority 0; {rule}; }}");
        self.shell(host, &format!("echo 'table inet wall {{\n{chain}\n}}' | nft -f -"));
    }

    pub fn shell(&self, host: usize, script: &str) -> String {
        run(self.on(host, "sh").args(["-ec", script])).succeeded()
    }

    pub fn on(&self, host: usize, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut inside = command("ip");
        inside.args(["netns", "exec", &self.names[host], "sh", "-ec", r#"mount --bind "$0" /etc/hosts; exec "$@""#]);
        inside.arg(self.files[host].path()).arg(program);
        inside
    }

    /// Ranks go round the hosts. `program`'s variables come last.
    pub fn rank(&self, rank: usize, size: usize, program: Command) -> Running {
        let (mut job, mut inside) = (ByHand::new(), self.on(rank % self.names.len(), program.get_program()));
        job.root = self.root.clone();
        inside.args(program.get_args());
        Running::start(
            job.rank(inside, rank, size).envs(program.get_envs().filter_map(|(name, value)| Some((name, value?)))),
        )
    }

    pub fn start(&self, size: usize, program: impl Fn() -> Command) -> Vec<Running> {
        (0..size).map(|rank| self.rank(rank, size, program())).collect()
    }
}

impl Drop for Hosts {
    fn drop(&mut self) {
        self.names.iter().for_each(|host| drop(run(command("ip").args(["netns", "delete", host]))));
    }
}
