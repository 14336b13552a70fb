//! The fabric lane: on libfabric's `tcp` provider, on that made as strict as a card's, and on soft-RoCE.

use std::process::Command;
use std::time::Duration;

use conga::prelude::*;
use conga::window::{GlobalPtr, Window};
use conga::{Error, Lane};
use rustix::process::Signal;

use crate::skipping::{has_libfabric, skip};
use crate::support::*;

const LEN: usize = 300_007;

fn values(rank: usize, step: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 3 + rank * 1_000_003 + step * 17) as u32).collect()
}

#[conga::message(reply = Attachment)]
struct Reflect(u8, Attachment, Vec<u32>);

struct Mirror;

impl Actor for Mirror {
    type Context = Context<Self>;
}

impl Handler<Incoming<Reflect>> for Mirror {
    type Result = Attachment;

    fn handle(&mut self, message: Incoming<Reflect>, _: &mut Context<Self>) -> Attachment {
        message.decode_field(&message.1).unwrap()
    }
}

conga::remote!(Mirror: Reflect);

/// The first puts are served, while the target is asked for its key.
async fn get_key(window: &Window<u32>, part: GlobalPtr<u32>) -> conga::Result<()> {
    while !window.describe().contains("by RDMA") {
        window.get(part.slice(..2)?).await?;
    }
    Ok(())
}

/// Repeats a put whose fate is unknown, and gives how often that was.
async fn put_surely(window: &Window<u32>, to: GlobalPtr<u32>, values: &[u32]) -> conga::Result<usize> {
    for failures in 0.. {
        match window.put(to, values).await {
            Err(Error::Window { problem, .. }) if problem.contains("fabric lane failed") => {}
            put => return put.map(|()| failures),
        }
    }
    unreachable!()
}

/// Large messages, sends, collectives and window operations around a ring, all checked.
async fn mix(rank: &Rank, steps: usize) -> conga::Result<()> {
    let (world, me, size) = (rank.world(), rank.id(), rank.size());
    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
    rank.spawn("mirror", Mirror)?;
    let (mirror, window) = (rank.lookup::<Mirror>(next, "mirror").await?, world.window::<u32>("ring", LEN).open()?);
    let (theirs, mut failures) = (window.part(next).await?, 0);
    let link = conga::__private::node(rank).link(next)?.clone();
    while link.remote_memory().is_none() {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    // An old tcp provider is not trusted with reads.
    let may_read = link.table().unwrap().lanes.iter().any(|lane| lane.has_rdma);
    for step in 0..steps {
        let bytes: Vec<u8> = bytemuck::cast_slice(&values(me, step, LEN)).to_vec();
        let reflected = mirror.ask(&Reflect(1, bytes.clone().into(), values(me, step, 9001)));
        let sum = world.all_reduce(values(me, step, LEN), Sum);
        let mut shared = rank.alloc(LEN)?;
        shared.copy_from_slice(&values(me, step, LEN));
        let received = world.send_recv(shared, next, vec![0; LEN], previous, 0).await?.1;
        assert!(received == values(previous, step, LEN) && *reflected.await? == bytes);
        let expected =
            (0..LEN).map(|index| (0..size).map(|rank| (index * 3 + rank * 1_000_003 + step * 17) as u32).sum::<u32>());
        assert!(sum.await?.into_iter().eq(expected));
        assert!(world.broadcast(values(me, step, LEN), step % size).await? == values(step % size, step, LEN));
        // The next step's buffers have other pages at the same addresses.
        conga::__private::node(rank).memory.arena.trim(0);

        failures += put_surely(&window, theirs, &values(me, step, LEN)).await?;
        // The worker's accumulate and single put lie between the card's accesses.
        window.accumulate(theirs.slice(1..)?, &[5, 6], Sum).issue().await?;
        let seen = window.get(theirs.slice(..4)?);
        window.put(theirs.at(2)?, &[7]).issue().await?;
        let mut expected = values(me, step, LEN);
        (expected[1], expected[2]) = (expected[1] + 5, expected[2] + 6);
        assert_eq!(seen.await?, expected[..4]);
        expected[2] = 7;
        assert!(window.get(theirs).await? == expected);
        window.fence().await?;
        assert_eq!(window.get(window.local().slice(3..)?).await?, values(previous, step, LEN)[3..]);
        window.fence().await?;
    }
    let on_fabric = rank.traffic().into_iter().filter(|traffic| traffic.lane == Lane::Fabric);
    assert!(on_fabric.map(|traffic| traffic.bytes_sent).sum::<u64>() > 4 * LEN as u64);
    println!("mixed, with {failures} puts repeated and {} reading", u8::from(may_read));
    Ok(())
}

fn on_tcp(mut job: Command) -> Command {
    job.env("CONGA_FABRIC", "tcp").env("CONGA_COSTS", "fabric=first, zero-copy=first, fabric/eager=off");
    job
}

/// The numbers in the lines of a job's output that begin with `prefix`, added up by place.
fn totals<const N: usize>(out: &str, prefix: &str) -> [usize; N] {
    let lines: Vec<Vec<usize>> = (out.lines().filter_map(|line| line.strip_prefix(prefix)))
        .map(|line| line.split(' ').filter_map(|word| word.parse().ok()).collect())
        .collect();
    assert!(!lines.is_empty(), "no {prefix:?} in {out}");
    std::array::from_fn(|place| lines.iter().map(|numbers| numbers[place]).sum())
}

#[test]
fn the_strictest_modes_and_hardships_change_no_result() {
    let rank = as_rank(async |rank: Rank| mix(&rank, 8).await);
    if !has_libfabric() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut compiler = command("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).arg(folder.path().join("libfabric.so.1")).arg(tool("strict_fabric.c"));
    match compiler.arg("-ldl").output().map(Ended::from) {
        Ok(built) if !built.err.contains("rdma/fi_domain.h: No such") => drop(built.succeeded()),
        _ => return skip("the strict provider needs a C compiler and libfabric's headers"),
    }
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let real =
        maps.lines().filter_map(|line| Some(&line[line.find('/')?..])).find(|path| path.contains("libfabric.so"));
    for (fault, ranks, lanes) in [
        ("", 3, "fabric"),
        ("memory", 2, "fabric"),
        ("sleepless", 3, "fabric"),
        ("failing", 3, "fabric"),
        ("failing", 2, "quic,fabric"),
    ] {
        let mut job = on_tcp(launched(ranks, lanes, rank()));
        job.env("LD_LIBRARY_PATH", folder.path()).env("REAL_LIBFABRIC", real.unwrap()).env("FAULT", fault);
        let out = run(&mut job).succeeded();
        let ([reads, writes, refusals, left], [repeated, reading]) = (totals(&out, "fabric:"), totals(&out, "mixed,"));
        assert!((reads > 0) == (reading > 0) && left == 0, "{fault}: {out}");
        assert!(if fault == "memory" { refusals > 0 } else { writes > 0 || lanes != "fabric" }, "{fault}: {out}");
        assert!((repeated > 0) == (fault == "failing") || lanes != "fabric", "{fault}: {out}");
    }
}

#[test]
fn a_missing_library_or_device_is_named() {
    let start = |variables: &[(&str, &str)]| {
        run(command(example("hello"))
            .env("CONGA_LANES", "shm,fabric")
            .env_remove("FI_PROVIDER")
            .envs(variables.iter().copied()))
    };
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("libfabric.so.1"), "").unwrap();
    start(&[("LD_LIBRARY_PATH", folder.path().to_str().unwrap())])
        .failed_with(&["CONGA_LANES", "libfabric did not load"]);
    if has_libfabric() {
        start(&[("CONGA_FABRIC", "mlx9_9")]).failed_with(&["CONGA_FABRIC", "\"mlx9_9\"", "(tcp"]);
        start(&[("FI_PROVIDER", "^verbs,efa,cxi,opx,psm,psm2,psm3,ucx")]).failed_with(&["finds no RDMA device"]);
        start(&[("CONGA_FABRIC", " 'mlx9_9, TCP'\r\n")]).succeeded();
    }
}

#[test]
fn loading_the_library_leaves_the_signals_alone() {
    let rank = as_rank(async |_| {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        println!("{}", status.lines().find(|line| line.starts_with("SigCgt")).unwrap());
        Ok(())
    });
    if has_libfabric() {
        let caught = |lanes| run(&mut on_tcp(launched(1, lanes, rank()))).succeeded();
        assert_eq!(caught("fabric"), caught("quic"));
    }
}

fn pair(job: &ByHand, rank: impl Fn() -> Command, timeout: &str) -> [Running; 2] {
    [0, 1].map(|id| {
        Running::start(on_tcp(job.rank(rank(), id, 2)).env("CONGA_LANES", "fabric").env("CONGA_TIMEOUT", timeout))
    })
}

/// Runs a pair whose rank 1 stops itself, and resumes it once rank 0 has printed `line`. Both must succeed.
fn resume_after(line: &str, rank: impl Fn() -> Command) {
    if has_libfabric() {
        let job = ByHand::new();
        let [mut running, stopped] = pair(&job, rank, "60s");
        running.line(line);
        stopped.signal(Signal::CONT);
        for rank in [running, stopped] {
            rank.finish().succeeded();
        }
    }
}

#[test]
fn a_rank_that_was_given_up_has_no_keys() {
    let rank = as_rank(async |rank: Rank| {
        let (world, window) = (rank.world(), rank.world().window::<u32>("guarded", LEN).open()?);
        let part = window.part(0).await?;
        if rank.id() == 1 {
            get_key(&window, part).await?;
            window.put(part, &values(1, 0, LEN)).await?;
            world.barrier().await?;
            stop_this_process();
            assert!(window.put(part, &values(1, 1, LEN)).await.is_err());
            assert!(window.get(part).await.is_err());
            println!("refused");
            return std::future::pending().await;
        }
        world.barrier().await?;
        assert!(world.barrier().await.unwrap_err().to_string().contains("rank 1"));
        let mut resumed = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::user_defined2()).unwrap();
        println!("given up");
        resumed.recv().await;
        assert!(window.get(part).await? == values(1, 0, LEN));
        println!("intact");
        Ok(())
    });
    if has_libfabric() {
        let job = ByHand::new();
        let [mut owner, mut late] = pair(&job, &rank, "2s");
        owner.line("given up");
        late.signal(Signal::CONT);
        late.line("refused");
        owner.signal(Signal::USR2);
        owner.line("intact");
    }
}

#[test]
fn a_call_gets_its_buffer_back_from_a_stopped_peer_and_the_link_goes_on() {
    let rank = as_rank(async |rank: Rank| {
        let (world, group) = (rank.world(), rank.world().split(0, 0).await?);
        world.barrier().await?;
        if rank.id() == 1 {
            stop_this_process();
            // The piece was sent, so this call may succeed, but only with what the buffer held then.
            let taken = group.broadcast(vec![0; 65_536], 0).await;
            assert!(taken.is_err() || taken? == values(0, 0, 65_536));
        } else {
            let link = conga::__private::node(&rank).link(1)?.clone();
            tokio::time::sleep(Duration::from_millis(300)).await;
            let lent = group.with_deadline(Duration::from_millis(100)).broadcast(values(0, 0, 65_536), 0).await;
            assert!(lent.is_err() || !link.table().unwrap().lanes[0].has_rdma);
            std::hint::black_box(vec![u32::MAX; 65_536]);
            println!("reused");
        }
        mix(&rank, 1).await
    });
    resume_after("reused", &rank);
}

#[test]
fn no_flag_or_clean_unlock_follows_a_put_whose_lane_failed() {
    let rank = as_rank(async |rank: Rank| {
        let (world, window) = (rank.world(), rank.world().window::<u32>("flagged", LEN + 1).open()?);
        let (part, guarded) = (window.part(1).await?, world.window::<u32>("guarded", 1).locked().open()?);
        if rank.id() == 0 {
            get_key(&window, part).await?;
            let guard = guarded.lock(1).await?;
            world.barrier().await?;
            world.recv([0u8], 1, 0).await?;
            tokio::time::sleep(Duration::from_millis(300)).await;
            window.put(part, &values(0, 0, LEN)).issue().await?;
            tokio::time::sleep(Duration::from_millis(100)).await;
            conga::__private::node(&rank).link(1)?.remote_memory().unwrap().close();
            let flag = window.put(part.at(LEN)?, &[1]);
            drop(guard);
            println!("closed");
            assert!(flag.await.unwrap_err().to_string().contains("an earlier write"));
            assert!(window.put_notify(part.slice(LEN - 1..)?, &[1, 1], 7).await.is_err());
            assert!(window.flush().await.unwrap_err().to_string().contains("fabric lane failed"));
            assert_eq!(window.get(part.at(LEN)?).await?, [0]);
            window.put(part, &values(0, 1, LEN + 1)).await?;
        } else {
            world.barrier().await?;
            world.send([0u8], 0, 0).await?;
            stop_this_process();
            assert_eq!(guarded.lock(1).await?.abandoned_by(), Some(0));
        }
        window.fence().await?;
        assert!(window.get(part).await? == values(0, 1, LEN + 1));
        Ok(())
    });
    resume_after("closed", &rank);
}

#[test]
#[ignore = "needs root, and VM_CLUSTER to name a program that boots hosts with soft-RoCE"]
fn soft_roce_carries_jobs_between_two_kernels() {
    let rank = as_rank(async |rank: Rank| {
        if std::env::var("CASE").unwrap() != "unplugged" {
            return mix(&rank, 2).await;
        }
        let window = rank.world().window::<u32>("doomed", LEN).open()?;
        let theirs = window.part(1 - rank.id()).await?;
        get_key(&window, theirs).await?;
        rank.world().barrier().await?;
        if rank.id() == 1 {
            run(&mut command("vm-unplug"));
        }
        let put = async {
            loop {
                if let Err(error) = window.put(theirs, &values(0, 0, LEN)).await {
                    return error;
                }
            }
        };
        let (put, sum) = tokio::join!(put, rank.world().all_reduce(values(0, 0, LEN), Sum));
        assert!(matches!(put, Error::RankLost { rank: 1, .. }), "{put}");
        println!("survived: {}", sum.unwrap_err());
        Ok(())
    });
    let Some(cluster) = std::env::var_os("VM_CLUSTER") else { return skip("VM_CLUSTER is not set") };
    let (mut hosts, rank) = (command(cluster), rank());
    hosts.arg("2").arg(tool("soft-roce")).arg(example("nas_cg")).arg(rank.get_program()).args(rank.get_args());
    let out = run(hosts.env("VM_TIMEOUT", "600")).succeeded();
    assert_eq!(out.matches("zeta = 8.59717750786").count(), 2, "{out}");
    assert!(out.contains("see `ulimit -l`") && out.contains("survived: "), "{out}");
    assert_eq!(out.matches("mixed, with 0 puts repeated and 1 reading").count(), 4, "{out}");
    // A packet has at most 1 KiB on this network.
    for (job, least) in [("nas_cg", 1000), ("root", 8 * LEN / 1024), ("user", 8 * LEN / 1024)] {
        assert!(totals::<1>(&out, &format!("[0] {job} sent"))[0] > least, "{out}");
    }
}
