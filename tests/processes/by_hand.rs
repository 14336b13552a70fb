//! Ranks started with `CONGA_RANK` and its companions.

use std::net::UdpSocket;
use std::process::Command;

use crate::support::*;

fn hello(job: &ByHand, rank: usize, size: usize) -> Command {
    job.rank(command(example("hello")), rank, size)
}

#[test]
fn a_job_forms_despite_a_late_root_stray_datagrams_and_a_wrong_key() {
    let (job, key_file) = (ByHand::new(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&key_file, "a key of sixteen or more\r\n").unwrap();
    let early = Running::start(hello(&job, 1, 3).env_remove("CONGA_KEY").env("CONGA_KEY_FILE", key_file.path()));
    std::thread::sleep(std::time::Duration::from_millis(300));
    let root = Running::start(&mut hello(&job, 0, 3));
    run(hello(&job, 2, 3).env("CONGA_KEY", "quite another key")).failed_with(&["CONGA_KEY", "different key"]);
    let (stray, mut random) = (UdpSocket::bind("127.0.0.1:0").unwrap(), fastrand::Rng::with_seed(8));
    for len in (1..1400).step_by(50) {
        stray.send_to(&(0..len).map(|_| random.u8(..)).collect::<Vec<_>>(), &job.root).unwrap();
    }
    for rank in [Running::start(&mut hello(&job, 2, 3)), root, early] {
        assert!(rank.finish().succeeded().ends_with("all count 303\n"));
    }
}

#[test]
fn a_taken_port_an_absent_root_and_an_absent_rank_are_named() {
    let job = ByHand::new();
    let taken = UdpSocket::bind(&job.root).unwrap();
    run(&mut hello(&job, 0, 2)).failed_with(&["cannot listen", &job.root]);
    drop(taken);
    run(hello(&job, 1, 2).env("CONGA_START_TIMEOUT", "200ms")).failed_with(&[&job.root, "CONGA_START_TIMEOUT"]);
    run(hello(&job, 0, 3).env("CONGA_START_TIMEOUT", "200ms")).failed_with(&["from rank 1, 2"]);
}

#[test]
fn ranks_that_contradict_each_other_are_all_told() {
    let cases = [
        ("CONGA_RANK", "1", "two processes claim to be rank 1"),
        ("CONGA_WORLD_SIZE", "4", "CONGA_WORLD_SIZE is 3 on rank 0 but 4 on rank 2"),
        ("CONGA_MAX_MESSAGE", "1000", "but 1000 on rank 2"),
    ];
    for (name, value, complaint) in cases {
        let job = ByHand::new();
        let _other = (name == "CONGA_RANK").then(|| Running::start(&mut hello(&job, 1, 3)));
        let ranks = [Running::start(&mut hello(&job, 0, 3)), Running::start(hello(&job, 2, 3).env(name, value))];
        ranks.into_iter().for_each(|rank| rank.finish().failed_with(&[complaint]));
    }
}

#[test]
fn under_a_launcher_one_host_needs_no_setting_and_several_need_a_key_and_a_root() {
    let under_mpirun = |rank: usize, on_host: &str| {
        let mut hello = command(example("hello"));
        hello.env("OMPI_COMM_WORLD_RANK", rank.to_string()).env("OMPI_COMM_WORLD_SIZE", "3");
        hello.env("OMPI_COMM_WORLD_LOCAL_SIZE", on_host).env("PMIX_NAMESPACE", std::process::id().to_string());
        hello
    };
    for rank in [2, 1, 0].map(|rank| Running::start(&mut under_mpirun(rank, "3"))) {
        assert!(rank.finish().succeeded().ends_with("all count 303\n"));
    }
    run(&mut under_mpirun(1, "2")).failed_with(&["CONGA_KEY", "conga keygen"]);
    let keys = [(); 2].map(|()| run(&mut conga(&["keygen"])).succeeded());
    assert_ne!(keys[0], keys[1]);
    run(under_mpirun(1, "2").env("CONGA_KEY", &keys[0])).failed_with(&["PMIx", "-x CONGA_ROOT"]);
}
