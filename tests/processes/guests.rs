//! Ranks under the limits, signals and forks of the process that hosts them. Root is exempt from some of the limits, so
//! these tests mean most when an ordinary user runs them.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use conga::prelude::*;
use conga::{Departure, Error};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{DumpableBehavior, Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::support::*;

/// `command`, after a shell's `ulimit` with these arguments. No link opens before the test's own first call.
fn limited(limit: &str, inner: &Command) -> Command {
    let mut shell = command("sh");
    shell.args(["-ec", &format!(r#"ulimit {limit}; exec "$0" "$@""#)]).arg(inner.get_program()).args(inner.get_args());
    shell.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?)))).env("CONGA_MEASURE", "off");
    shell
}

fn set_soft(resource: Resource, current: Option<u64>) {
    setrlimit(resource, Rlimit { current, ..getrlimit(resource) }).unwrap();
}

fn is_skipped_for_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if is_root {
        let _ = std::io::Write::write_all(&mut std::io::stderr(), b"skipped: this limit does not hold for root\n");
    }
    is_root
}

/// Opens a link between every two ranks.
async fn all_pairs(rank: Rank) -> conga::Result<()> {
    let (id, size) = (rank.id() as u32, rank.size() as u32);
    let world = rank.world().with_algorithm(&conga::Algorithm::named("pairwise"));
    let got = world.all_to_all((0..size).map(|to| id * size + to).collect::<Vec<_>>()).await?;
    assert!(got.into_iter().eq((0..size).map(|from| from * size + id)));
    Ok(())
}

#[test]
fn sixty_four_ranks_link_under_the_usual_limit_on_descriptors() {
    let rank = as_rank(all_pairs);
    for limit in ["-Sn 1024", "-n 1024"] {
        run(limited(limit, &launched(64, "shm", rank())).env("CONGA_TIMEOUT", "2m").env("CONGA_START_TIMEOUT", "5m"))
            .succeeded();
    }
}

#[test]
fn the_launcher_and_main_raise_a_soft_limit_only_if_it_is_too_low() {
    let rank = as_rank(async |_| {
        println!("limit {}", getrlimit(Resource::Nofile).current.unwrap());
        Ok(())
    });
    let job = ByHand::new();
    for (soft, expected) in [(40, 272), (500, 500)] {
        let limit = format!("-Sn {soft}");
        let shell = conga(&["run", "-n", "1", "--", "sh", "-c", "echo limit $(ulimit -n)"]);
        for program in [shell, job.rank(rank(), 0, 1)] {
            assert!(run(&mut limited(&limit, &program)).succeeded().contains(&format!("limit {expected}\n")));
        }
    }
}

#[test]
fn a_link_waits_while_the_user_has_too_many_files_in_flight() {
    let rank = as_rank(all_pairs);
    if is_skipped_for_root() {
        return;
    }
    let (parked, file) = (UnixStream::pair().unwrap(), File::open("/dev/null").unwrap());
    for _ in 0..2 {
        let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(60))], [file.as_fd(); 60]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        sendmsg(&parked.0, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).unwrap();
    }
    let mut job = Running::start(&mut limited("-n 100; exec 2>&1", &launched(2, "shm", rank())));
    assert!(job.line("conga: a link has waited").contains("ulimit -n"));
    drop(parked);
    job.finish().succeeded();
}

#[test]
fn idle_callers_without_the_key_do_not_stop_a_job() {
    const CALLERS: usize = 1100;
    let rank = as_rank(async |rank: Rank| {
        let doors = conga::__private::node(&rank).peers[0].data.clone();
        println!("at {} conga-{:032x}", doors.tcp_port.unwrap_or(0), doors.socket.unwrap_or(0));
        while !std::fs::exists(std::env::var_os("CALLED").unwrap()).unwrap() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        rank.world().barrier().await?;
        let files: Result<Vec<_>, _> = (0..700).map(|_| File::open("/dev/null")).collect();
        assert_eq!(files.unwrap().len(), 700);
        Ok(())
    });
    let files = getrlimit(Resource::Nofile);
    set_soft(Resource::Nofile, files.current.map(|soft| soft.max(4096).min(files.maximum.unwrap_or(u64::MAX))));
    for lane in ["shm", "tls"] {
        let folder = tempfile::tempdir().unwrap();
        let called = folder.path().join("called");
        let mut job = Running::start(limited("-n 1024", &launched(2, lane, rank())).env("CALLED", &called));
        let line = job.line("at ");
        let (port, name) = line.split_once(' ').unwrap();
        let root = conga_sys::net::SPARE_LOOPBACK.unwrap_or(std::net::Ipv4Addr::LOCALHOST);
        let call = |_| match lane {
            "shm" => OwnedFd::from(conga_sys::net::unix::connect(name).unwrap()),
            _ => TcpStream::connect(format!("{root}:{port}")).unwrap().into(),
        };
        let _callers: Vec<_> = (0..CALLERS).map(call).collect();
        File::create(called).unwrap();
        job.finish().succeeded();
    }
}

#[test]
fn a_rank_with_no_descriptor_left_takes_another_lane_or_names_the_limit() {
    let rank = as_rank(async |rank: Rank| {
        let open = || File::open("/dev/null").ok().filter(|_| rank.id() == 1);
        let _files: Vec<_> = std::iter::from_fn(open).collect();
        // A folder takes no descriptor to make.
        let (world, exhausted) = (rank.world(), std::env::var_os("EXHAUSTED").unwrap());
        match rank.id() {
            1 => std::fs::create_dir(exhausted).unwrap(),
            _ => eventually("rank 1 has none left", || std::fs::exists(&exhausted).unwrap()),
        }
        let sender: usize = std::env::var("SENDER").unwrap().parse().unwrap();
        match rank.id() == sender {
            true => drop(world.send(vec![7u8], 1 - sender, 0).await?),
            false => assert_eq!(world.recv(vec![0u8], None, None).await?.0, [7]),
        }
        world.barrier().await
    });
    for sender in ["0", "1"] {
        let job = |lanes| {
            let (mut job, folder) = (limited("-n 300", &launched(2, lanes, rank())), tempfile::tempdir().unwrap());
            run(job.env("SENDER", sender).env("EXHAUSTED", folder.path().join("exhausted")))
        };
        job("shm,quic").succeeded();
        let ended = job("shm");
        ended.failed_with(&["ulimit -n"]);
        assert!(!ended.err.contains("died"), "{ended:?}");
    }
}

#[test]
fn a_rank_with_no_room_to_map_a_neighbours_memory_says_so() {
    let rank = as_rank(async |rank: Rank| {
        let world = rank.world();
        world.barrier().await?;
        if rank.id() == 1 {
            let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
            let used = pages.split(' ').next().unwrap().parse::<u64>().unwrap() * 4096;
            set_soft(Resource::As, Some(used + (24 << 20)));
        }
        world.barrier().await?;
        world.broadcast(vec![1u8; 1 << 20], 0).await?;
        world.barrier().await
    });
    for costs in ["single-copy=first", "single-copy=off"] {
        let ended = run(limited("-v unlimited", &launched(2, "shm", rank())).env("CONGA_COSTS", costs));
        let said = ended.err;
        assert!(said.contains("ulimit -v") || said.contains("bytes of shared memory"), "{said}");
        assert!(!said.contains("malformed") && !said.contains("died"), "{said}");
    }
}

#[test]
fn a_limit_on_file_size_is_an_error_and_not_a_signal() {
    let rank = as_rank(all_pairs);
    let ended = run(&mut limited("-f 100", &launched(2, "shm", rank())));
    ended.failed_with(&["reached a limit of its own", "ulimit -f"]);
    assert_eq!(ended.code, Some(1));
}

#[test]
fn a_heap_that_may_not_be_read_is_copied_or_named() {
    // Yama refuses in the same way.
    let hide = || rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
    if std::env::var_os("CONGA_RANK").is_some() && std::env::var_os("LINKED").is_none() {
        hide();
    }
    let rank = as_rank(async move |rank: Rank| {
        rank.world().barrier().await?;
        hide();
        rank.world().barrier().await?;
        assert_eq!(rank.world().all_reduce(vec![1u32; 1 << 20], Sum).await?, vec![2; 1 << 20]);
        Ok(())
    });
    if is_skipped_for_root() {
        return;
    }
    let job = || limited("-c 0", &launched(2, "shm", rank()));
    run(job().env("CONGA_COSTS", "single-copy=first")).succeeded();
    // Under Yama itself, no heap was ever readable.
    let ended = run(job().env("CONGA_COSTS", "single-copy=first").env("LINKED", "1"));
    assert!(ended.code == Some(0) || ended.err.contains("cannot read the memory of rank"), "{ended:?}");
    assert!(!ended.err.contains("died"), "{ended:?}");
}

#[test]
fn a_rank_is_dead_although_its_forked_child_lives() {
    let rank = as_rank(async |rank: Rank| {
        let window = rank.world().window::<u64>("locked", 1).locked().open()?;
        let held = if rank.id() == 0 { Some(window.lock(1).await?) } else { None };
        rank.world().barrier().await?;
        if held.is_some() {
            // SAFETY: the child makes only system calls. It lives until the test closes its input.
            unsafe {
                if libc::fork() == 0 {
                    libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                    libc::_exit(0);
                }
            }
            rank.world().barrier().await?;
            rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
        }
        let _ = rank.world().barrier().await;
        let lost = rank.world().recv(vec![0u8], Some(0), None).await.unwrap_err();
        assert!(
            matches!(lost, Error::RankLost { how: Departure::Died, .. }) || lost.to_string().ends_with("died"),
            "{lost}"
        );
        assert_eq!(rank.world().shrink().await?.size(), 1);
        assert_eq!(window.lock(1).await?.abandoned_by(), Some(0));
        Ok(())
    });
    let job = ByHand::new();
    let start = |id| Running::start(job.rank(rank(), id, 2).env("CONGA_TIMEOUT", "60s").stdin(Stdio::piped()));
    let [_killed, survivor] = [0, 1].map(start);
    survivor.finish().succeeded();
}

#[test]
fn interruptions_and_a_default_sigpipe_disturb_nothing() {
    extern "C" fn ignore(_: libc::c_int) {}
    let rank = as_rank(async |rank: Rank| {
        // SAFETY: the handler does nothing. With no SA_RESTART, each signal interrupts a system call.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::signal(libc::SIGCHLD, libc::SIG_IGN);
            let action = libc::sigaction { sa_sigaction: ignore as *const () as usize, ..std::mem::zeroed() };
            libc::sigaction(libc::SIGUSR2, &raw const action, std::ptr::null_mut());
        }
        std::thread::spawn(|| {
            loop {
                for thread in std::fs::read_dir("/proc/self/task").unwrap().flatten() {
                    let thread: libc::pid_t = thread.file_name().to_str().unwrap().parse().unwrap();
                    // SAFETY: it signals a thread of this process.
                    unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, libc::SIGUSR2) };
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        for round in 0.. {
            if round == 10 && rank.id() == 1 {
                rustix::process::kill_process(rustix::process::getpid(), Signal::KILL).unwrap();
            }
            assert_eq!(rank.world().all_reduce(vec![1u32; 1 << 18], Sum).await?, vec![2; 1 << 18]);
        }
        Ok(())
    });
    for lanes in LANES {
        let job = ByHand::new();
        let [survivor, _killed] = [0, 1].map(|id| Running::start(job.rank(rank(), id, 2).env("CONGA_LANES", lanes)));
        let ended = survivor.finish();
        ended.failed_with(&["rank 1 died"]);
        assert_eq!(ended.code, Some(1));
    }
}
