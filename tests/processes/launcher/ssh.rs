//! Jobs over OpenSSH, between network namespaces.

use super::remote::assert_on_no_command_line;
use super::restarts::Elastic;
use super::*;
use crate::namespaces::Hosts;

/// Hosts `a` and `b`, each with an sshd that takes only a key of the test's own.
struct Cluster {
    _servers: [Running; 2],
    hosts: Hosts,
    folder: tempfile::TempDir,
}

impl Cluster {
    fn new(test: &str) -> Self {
        let (hosts, folder) = (Hosts::new(test), tempfile::tempdir().unwrap());
        let at = folder.path().display();
        for key in ["host", "user"] {
            run(command("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", key]).current_dir(&folder))
                .succeeded();
        }
        let host_key = std::fs::read_to_string(folder.path().join("host.pub")).unwrap();
        let server = format!("HostKey {at}/host\nAuthorizedKeysFile {at}/user.pub\nStrictModes no\nPidFile none\n");
        let client = format!("IdentityFile {at}/user\nIdentitiesOnly yes\nUserKnownHostsFile {at}/known\n");
        let files =
            [("sshd", server + "PasswordAuthentication no"), ("ssh", client), ("known", format!("a,b {host_key}"))];
        for (name, text) in files {
            std::fs::write(folder.path().join(name), text).unwrap();
        }
        let servers = [0, 1].map(|host| {
            hosts.resolve(host, "192.0.2.1 a\n192.0.2.2 b\n");
            let serve = format!("mount -t tmpfs none /run; mkdir /run/sshd; exec /usr/sbin/sshd -D -f {at}/sshd");
            let server = Running::start(hosts.on(host, "sh").args(["-ec", &serve]));
            eventually("sshd listens", || !hosts.shell(host, "ss -Hlt").is_empty());
            server
        });
        Self { _servers: servers, hosts, folder }
    }

    /// `conga run FLAGS --` on `a`.
    fn launcher(&self, flags: &str) -> Command {
        let mut job = self.hosts.on(0, "sh");
        job.args(["-ec", r#"mount --bind ssh /etc/ssh/ssh_config; exec "$0" run "$@""#, env!("CARGO_BIN_EXE_conga")]);
        job.args(flags.split_whitespace()).arg("--").current_dir(&self.folder).process_group(0);
        dispose(&mut job, libc::SIGINT, libc::SIG_DFL);
        job
    }
}

#[test]
#[ignore = "needs root, iproute2 and OpenSSH"]
fn a_job_starts_on_two_hosts_with_nothing_to_set() {
    let cluster = Cluster::new("ssh");
    for hosts in ["a,b", "b,192.0.2.1"] {
        let out = run(cluster.launcher(&format!("--hosts {hosts} -n 4")).arg(example("hello"))).succeeded();
        assert_eq!(out.matches("all count 406").count(), 4, "{out}");
    }
    let (text, odd) = (r#"echo "$0" $(ls known) $(hostname -I); exit $((CONGA_RANK * 7))"#, "$(x); 'a\" *");
    let ended = run(cluster.launcher("--hosts a,b --keep-going").args(["sh", "-c", text, odd]));
    assert_eq!(sorted(&ended.out), [1, 2].map(|host| format!("{odd} known 192.0.2.{host}")));
    assert_eq!(ended.code, Some(7));
    run(cluster.launcher("--hosts a,192.0.2.2").arg("true")).failed_with(&["192.0.2.2: Host key verification failed"]);
}

#[test]
#[ignore = "needs root, iproute2, nftables and OpenSSH"]
fn the_root_is_found_on_the_chosen_network_and_ports() {
    let cluster = Cluster::new("ssh-ports");
    cluster.hosts.wire("fast", [0, 1], "198.51.100.#/24");
    for host in [0, 1] {
        cluster.hosts.block(host, "udp dport != 40000-40099");
    }
    let mut job = cluster.launcher("--hosts b,a");
    job.args(["sh", "-c", r#"echo $CONGA_ROOT; exec "$0""#]).arg(example("hello"));
    let out = run(job.env("CONGA_PORTS", "40000-40099").env("CONGA_INTERFACE", "fast")).succeeded();
    assert!(out.starts_with("198.51.100.2:400") && out.matches("all count 201").count() == 2, "{out}");
}

#[test]
#[ignore = "needs root, iproute2 and OpenSSH"]
fn ctrl_c_reaches_the_ranks_and_spares_the_connections() {
    let cluster = Cluster::new("ssh-signals");
    let text = "trap 'sleep 2; echo written; exit 0' INT; echo ready; while :; do sleep 1 & wait; done";
    let mut job = cluster.launcher("--hosts a,b").args(["sh", "-c", text]).spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(job.stdout.take().unwrap())).map(Result::unwrap);
    assert!(lines.by_ref().take(2).eq(["ready"; 2]));
    rustix::process::kill_process_group(Pid::from_child(&job), Signal::INT).unwrap();
    assert!(lines.eq(["written"; 2]) && job.wait().unwrap().success());
}

#[test]
#[ignore = "needs root, iproute2, nftables and OpenSSH"]
fn no_rank_outlives_a_killed_launcher_or_a_cut_cable() {
    let cluster = Cluster::new("ssh-cut");
    for is_cut in [false, true] {
        let mut job = cluster.launcher("--hosts b,b");
        job.args(["sh", "-c", "trap '' TERM HUP; echo is $CONGA_KEY $$; exec sleep 600"]);
        let mut job = Running::start(job.env("CONGA_TIMEOUT", "400ms"));
        let lines = [job.line("is "), job.line("is ")];
        let ranks = lines.each_ref().map(|line| line.split_once(' ').unwrap());
        assert_on_no_command_line(ranks[0].0);
        if is_cut {
            cluster.hosts.block(1, "");
            job.finish().failed_with(&["b: the connection was silent"]);
        } else {
            job.signal(Signal::KILL);
        }
        eventually("the ranks are gone", || !ranks.iter().any(|(_, pid)| is_alive(pid)));
    }
    // What is left of sshd there would go on sending for a quarter of an hour.
    cluster.hosts.shell(1, "nft flush ruleset");
    let left = || run(command("ip").args(["netns", "pids", cluster.hosts.name(1)])).succeeded().lines().count();
    eventually("only the server is left", || left() == 1);
}

/// No rank has a neighbour to see it die, and one that is left alone has no majority without the launcher's word.
#[test]
#[ignore = "needs root, iproute2 and OpenSSH"]
fn the_launcher_proves_deaths_to_other_hosts_and_replaces_the_dead() {
    let cluster = Cluster::new("ssh-restart");
    for lanes in ["quic", "quic,tls"] {
        let job = Elastic::start(cluster.launcher("--hosts a,b --restart 3").env("CONGA_LANES", lanes));
        job.survives(2, &[&[0], &[1], &[2]]);
    }
    Elastic::start(&mut cluster.launcher("--hosts a:2,b --restart 3")).survives(3, &[&[0, 1], &[2]]);
}

#[test]
#[ignore = "needs root, iproute2, nftables and OpenSSH"]
fn the_launchers_word_is_no_proof_for_a_rank_that_the_dead_one_had_outvoted() {
    let cluster = Cluster::new("ssh-history");
    let mut elastic = Elastic::start(cluster.launcher("--hosts a,b --keep-going").env("CONGA_LANES", "quic"));
    let pids = elastic.formed(&[0, 1]);
    // Rank 1 sleeps through it all, and hears only from the launcher.
    send(&pids[&1], Signal::STOP);
    cluster.hosts.block(1, "meta l4proto udp");
    elastic.formed(&[0]);
    send(&pids[&0], Signal::KILL);
    eventually("rank 0 is gone", || state(&pids[&0]).is_none());
    send(&pids[&1], Signal::CONT);
    let ended = elastic.job.finish();
    assert!(!ended.out.contains("has 1 ranks"), "{ended:#?}");
    ended.failed_with(&["quorum"]);
}
