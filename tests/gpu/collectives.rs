//! Collectives on every layout of GPUs, against serial answers.

use std::process::Command;

use conga::choreography::{Choreography, builtins};
use conga::prelude::*;
use conga::{Algorithm, Collective, Result, bf16};

use crate::buffers::*;
use crate::common::ring::Ring;
use crate::namespaces::Hosts;
use crate::stand_in::{self, *};
use crate::support::*;

async fn check(rank: &Rank, group: &Group, collective: Collective, kind: Kind, len: usize) -> Result<()> {
    use Collective::*;
    let (me, size, root) = (rank.id(), rank.size(), len % rank.size());
    let [inputs, outputs] = collective.blocks(size).map(|blocks| blocks * len);
    let (input, room) = (kind.holding(rank, &values(me, inputs)).await?, kind.holding(rank, &vec![9; outputs]).await?);
    let (own, all) = (
        |whole: Vec<u32>| whole[me * len..][..len].to_vec(),
        || (0..size).flat_map(|from| values(from, len)).collect(),
    );
    let at_root = |result| if me == root { result } else { vec![9; outputs] };
    let ((input, result), serial) = match collective {
        AllReduce => (group.all_reduce_into(input, room, Sum).await?, sums(0..size, len)),
        Reduce => (group.reduce_into(input, room, Sum, root).await?, at_root(sums(0..size, len))),
        Scan => (group.scan_into(input, room, Sum).await?, sums(0..=me, len)),
        ReduceScatter => (group.reduce_scatter_into(input, room, Sum).await?, own(sums(0..size, inputs))),
        Broadcast => (group.broadcast_into(input, room, root).await?, values(root, len)),
        AllGather => (group.all_gather_into(input, room).await?, all()),
        Gather => (group.gather_into(input, room, root).await?, at_root(all())),
        Scatter => (group.scatter_into(input, room, root).await?, own(values(root, inputs))),
        AllToAll => {
            (group.all_to_all_into(input, room).await?, (0..size).flat_map(|from| own(values(from, inputs))).collect())
        }
        _ => return Ok(()),
    };
    assert!(result.read() == serial && input.read() == values(me, inputs), "{collective} of {len} in {kind:?} memory");
    Ok(())
}

/// Something of everything, which ranks make from different kinds of memory.
async fn mix(rank: Rank) -> Result<()> {
    let (world, me, size) = (rank.world(), rank.id(), rank.size());
    for (step, collective) in Collective::ALL.iter().enumerate() {
        check(&rank, world, *collective, ON_GPU[(me + step) % 2], 1001).await?;
    }
    // The second call writes results back, once memory is mapped.
    let mut buffer = Kind::Own.holding(&rank, &values(me, 20_003)).await?;
    for op in [Sum, Max] {
        buffer = world.all_reduce(buffer, op).await?;
        assert!(buffer.read() == sums(0..size, 20_003));
    }
    checked_sum(&rank, &world.with_algorithm(&Algorithm::new(Ring { slip: false })), ON_GPU[me % 2], 7001).await?;
    let shifted =
        world.reproducible().all_reduce(Kind::Own.holding(&rank, &values(me, 3001)).await?, shift_and_add()).await?;
    assert!(shifted.read() == shifted_sums(size, 3001));
    crate::transfers::exchange(&rank, 1, [ON_GPU[me % 2], Kind::Own], 70_003).await?;
    crate::transfers::use_window(&rank, true, ON_GPU[me % 2], 5003).await
}

#[test]
fn eight_gpus_of_a_host_work_whichever_can_map_which() {
    job!(8, [MAPPED, APART, PAIRS, NO_IPC], mix);
}

/// Runs 64 ranks on eight hosts that a switch joins, and gives how each ended.
pub fn on_a_cluster(setting: &str, rank: impl Fn() -> Command) -> Vec<Ended> {
    let hosts = Hosts::apart("gpus", 8);
    hosts.shell(0, "ip link add switch type bridge; ip address add 192.0.2.1/24 dev switch; ip link set switch up");
    for host in 1..8 {
        let cable = format!("ip link add port{host} type veth peer name wire netns {}", hosts.name(host));
        hosts.shell(0, &format!("{cable}; ip link set port{host} master switch up"));
        hosts.configure(host, "wire", "192.0.2.#/24");
    }
    let ranks = hosts.start(64, || {
        let mut rank = rank();
        apply(setting, &mut rank).unwrap().env("CONGA_TIMEOUT", "60s");
        rank
    });
    ranks.into_iter().map(Running::finish).collect()
}

#[test]
#[ignore = "needs root and iproute2"]
fn eight_hosts_of_eight_gpus_work_with_and_without_peer_access() {
    let rank = as_rank(mix);
    [MAPPED, APART]
        .into_iter()
        .flat_map(|setting| on_a_cluster(setting, &rank))
        .for_each(|rank| drop(rank.succeeded()));
}

#[test]
fn ranks_that_each_see_one_gpu_stage_between_them() {
    let (rank, job) = (as_rank(mix), ByHand::new());
    let Some(ranks) = Option::<Vec<_>>::from_iter((0..3).map(|id| {
        let mut rank = job.rank(rank(), id, 3);
        Some(Running::start(apply("", &mut rank)?.env("CUDA_VISIBLE_DEVICES", id.to_string())))
    })) else {
        return;
    };
    ranks.into_iter().for_each(|rank| drop(rank.finish().succeeded()));
}

#[test]
fn ranks_in_one_process_work_with_and_without_peer_access() {
    job!(1, [MAPPED, PAIRS], async |_| conga::local(3, mix).map(drop));
}

#[test]
fn every_algorithm_gives_the_serial_answer() {
    job!(3, ["", APART, NETWORK], async |rank: Rank| {
        for (step, builtin) in builtins().enumerate() {
            let group = rank.world().with_algorithm(&Algorithm::named(builtin.name()));
            for (kind, len) in ON_GPU.into_iter().zip([[0, 5003], [4001, 1]][step % 2]) {
                check(&rank, &group, builtin.collective(), kind, len).await?;
            }
        }
        Ok(())
    });
}

#[test]
fn more_ranks_than_a_kernel_has_sources_reduce_with_one_rounding() {
    job!(35, ["GPUS=8 CONGA_TIMEOUT=60s"], async |rank: Rank| {
        let (group, size) = (rank.world().with_algorithm(&Algorithm::named("all-pairs")), rank.size());
        check(&rank, &group, Collective::ReduceScatter, Kind::Own, 101).await?;
        let value = |rank: usize, index: usize| bf16::from_f32(((index * 31 + rank * 101) % 251) as f32 / 7.0);
        let mut buffer = rank.device().await?.alloc(1001).await?;
        buffer.copy_from_slice(&Vec::from_iter((0..1001).map(|index| value(rank.id(), index))))?;
        let mean = rank.world().reproducible().all_reduce(buffer, conga::ReduceOp::Average).await?.to_vec()?;
        let serial =
            |index| bf16::from_f32((0..size).map(|rank| value(rank, index).to_f32()).sum::<f32>() / size as f32);
        assert!(mean.into_iter().eq((0..1001).map(serial)));
        Ok(())
    });
}

#[test]
fn host_memory_is_used_only_between_gpus_that_cannot_map_each_other() {
    job!(4, [PAIRS], async |rank: Rank| {
        let pair = rank.world().split(rank.id() as u64 / 2, 0).await?;
        checked_sum(&rank, &pair, ON_GPU[rank.id() % 2], 70_003).await?;
        assert_eq!(stand_in::get(c"PINS"), 0);
        checked_sum(&rank, rank.world(), Kind::Own, 70_003).await?;
        assert!(rank.id() < 2 || stand_in::get(c"PINS") > 0);
        Ok(())
    });
}

#[test]
fn host_and_device_buffers_in_one_call_are_a_mismatch() {
    job!(2, [""], async |rank: Rank| {
        let error = checked_sum(&rank, rank.world(), [Kind::Own, Kind::Host][rank.id()], 4).await.unwrap_err();
        assert!(error.to_string().ends_with("rank 0 passed GPU memory, but rank 1 passed host memory"), "{error}");
        Ok(())
    });
}

#[test]
fn an_operation_with_no_kernel_or_a_bad_one_fails_every_rank() {
    job!(2, [""], async |rank: Rank| {
        let plain = conga::UserOp::new("or", |total: &mut u32, next| *total |= next);
        // SAFETY: it is never launched.
        let bad = unsafe { plain.clone().with_kernel("nonsense", "or") };
        for (op, words) in [(plain, "has no kernel"), (bad, "load kernel")] {
            let (group, buffer) = (rank.world().split(0, 0).await?, Kind::Own.holding(&rank, &[1]).await?);
            crate::common::assert_says(group.all_reduce(buffer, op).await.unwrap_err(), &[words]);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs 5 GiB of memory, and minutes"]
fn the_doctor_passes_so_every_kernel_has_the_cpus_bits() {
    let mut doctor = conga(&["doctor", "--gpu"]);
    assert!(run(apply("", &mut doctor).unwrap()).succeeded().contains("all checks passed"));
}
