//! Calls that are queued on the user's stream.

use std::time::Duration;

use conga::Algorithm;
use conga::prelude::*;
use futures::future::try_join_all;

use crate::buffers::*;
use crate::common::assert_says;
use crate::stand_in::{self, *};
use crate::support::*;

const LEN: usize = 30_001;

#[test]
fn the_host_runs_ahead_and_later_work_on_any_stream_sees_each_result() {
    job!(3, [MAPPED, APART, NETWORK], async |rank: Rank| {
        let (world, device, me) = (rank.world(), rank.device().await?, rank.id());
        let (stream, other) = (device.stream(), device.stream().fork().unwrap());
        let (queue, signals) = (device.queue(stream).await?, world.split(0, 0).await?);
        let (mut own, mut results, mut calls) = (device.alloc::<u32>(LEN).await?, Vec::new(), Vec::new());
        // Rank 2 begins only once the others have queued all of their steps.
        if me == 2 {
            signals.barrier().await?;
        }
        for step in 0..6 {
            let mut foreign = stream.clone_htod(&values(me + step, LEN)).unwrap();
            calls.push(queue.enqueue([&mut foreign, &mut own], |[from, into]| world.all_reduce_into(from, into, Sum))?);
            results.push([stream, &other][step % 2].clone_dtod(&own).unwrap());
            // Freeing it would wait for every stream.
            drop(device.alloc::<u8>(1).await?);
        }
        if me != 2 {
            tokio::time::sleep(Duration::from_millis(250)).await;
            signals.barrier().await?;
        }
        for (step, result) in results.iter().enumerate() {
            assert!(stream.clone_dtoh(result).unwrap() == sums(step..step + 3, LEN), "step {step}");
        }
        try_join_all(calls).await.map(drop)
    });
}

#[test]
fn calls_of_every_kind_queue_behind_each_other_with_nobody_waiting() {
    job!(3, [MAPPED, APART, NETWORK], async |rank: Rank| {
        let (world, device, me) = (rank.world(), rank.device().await?, rank.id());
        let (queue, second) = (device.queue(device.stream()).await?, world.split(0, 0).await?);
        let window = world.window::<u32>("numbers", LEN).open_on(&device).await?;
        let (next, previous, part) = ((me + 1) % 3, (me + 2) % 3, window.part((me + 1) % 3).await?);
        let (mut a, mut b) = (device.alloc::<u32>(LEN).await?, device.stream().alloc_zeros::<u32>(LEN + 2).unwrap());
        let mut b = b.slice_mut(1..=LEN);
        a.copy_from_slice(&values(me, LEN))?;
        drop(queue.enqueue([&mut a, &mut b], |[a, b]| world.send_recv(a, next, b, previous, 0))?);
        drop(queue.enqueue([&mut b], |[b]| window.put_from(part, b))?);
        drop(queue.enqueue([&mut a], |[a]| window.get_into(part, a))?);
        drop(queue.enqueue([&mut a, &mut b], |[a, b]| world.send_recv(a, previous, b, next, 0))?);
        // Each rank has its own values again. The kernel is new, and loading it waits for every stream.
        drop(queue.enqueue([&mut b], |[b]| second.reproducible().all_reduce(b, shift_and_add()))?);
        drop(queue.enqueue([&mut b], |[b]| world.all_reduce(b, Max))?);
        assert!(device.stream().clone_dtoh(&b).unwrap() == shifted_sums(3, LEN));
        window.fence().await
    });
}

/// As the PyTorch backend's `wait` does.
#[test]
fn an_empty_buffer_holds_a_stream_for_a_call_that_has_begun() {
    job!(3, [MAPPED, NETWORK], async |rank: Rank| {
        let (world, device, me) = (rank.world(), rank.device().await?, rank.id());
        let (stream, signals) = (device.stream().fork().unwrap(), world.split(0, 0).await?);
        let (queue, mut own) = (device.queue(&stream).await?, device.alloc::<u32>(LEN).await?);
        own.copy_from_slice(&values(me, LEN))?;
        if me == 2 {
            signals.barrier().await?;
        }
        let (reduced, (result, has_result)) = (world.all_reduce(own, Sum), futures::channel::oneshot::channel());
        let held = queue.enqueue([&mut stream.null::<u8>().unwrap()], |[mut held]| {
            conga::Buffer::memory(&mut held);
            async move { reduced.await.map(|own| (result.send(own).is_ok(), held)) }
        })?;
        let after = stream.record_event(None).unwrap();
        if me != 2 {
            assert!(!after.is_complete());
            signals.barrier().await?;
        }
        held.await?;
        assert!(stream.clone_dtoh(&has_result.await.unwrap()).unwrap() == sums(0..3, LEN));
        Ok(())
    });
}

#[test]
fn a_failure_releases_the_stream_and_fails_the_next_call() {
    job!(3, [MAPPED, NETWORK], async |rank: Rank| {
        let (group, device) = (rank.world().split(0, 0).await?, rank.device().await?);
        let (queue, mut buffer) =
            (device.queue(device.stream()).await?, device.alloc::<u32>(LEN + rank.id() / 2).await?);
        let first = queue.enqueue([&mut buffer], |[buffer]| group.all_reduce(buffer, Sum))?;
        device.stream().synchronize().unwrap();
        if rank.id() == 0 {
            assert_says(first.await.unwrap_err(), &["30002 × u32"]);
        }
        let mut second = || queue.enqueue([&mut buffer], |[buffer]| group.all_reduce(buffer, Sum));
        // The others' first failure may still be on its way to the queue.
        for _ in 0..2 {
            assert_says(async { second()?.await }.await.unwrap_err(), &["30002 × u32"]);
        }
        Ok(())
    });
}

#[test]
fn a_failure_that_nobody_saw_fails_the_shutdown() {
    let rank = as_rank(async |rank: Rank| {
        let device = rank.device().await?;
        let (queue, mut buffer) = (device.queue(device.stream()).await?, device.alloc::<u32>(5 + rank.id()).await?);
        queue.enqueue([&mut buffer], |[buffer]| rank.world().all_reduce(buffer, Sum)).map(drop)
    });
    let Some(mut job) = job(2, "", rank()) else { return };
    run(&mut job).failed_with(&["passed 6 × u32"]);
}

#[test]
fn a_stream_is_released_when_a_peer_is_stopped_amid_a_call() {
    job!(2, [MAPPED, APART], async |rank: Rank| {
        let (world, device) = (rank.world(), rank.device().await?);
        let (queue, mut buffer) = (device.queue(device.stream()).await?, device.alloc::<u32>(LEN).await?);
        let group = world.split(0, 0).await?.with_deadline(Duration::from_millis(300));
        let window = group.window::<u32>("numbers", LEN).open_on(&device).await?;
        world.barrier().await?;
        let part = window.part(0).await?;
        stand_in::set(c"STALLED", 1 - rank.id());
        world.barrier().await?;
        if rank.id() == 1 {
            let get = queue.enqueue([&mut buffer], |[buffer]| window.get_into(part, buffer))?;
            assert_says(get.await.unwrap_err(), &["300ms"]);
            device.stream().synchronize().unwrap();
        }
        world.barrier().await?;
        // Where rank 1 cannot map rank 0's buffer, it waits for rank 0's GPU to read it.
        let call = queue.enqueue([&mut buffer], |[buffer]| {
            group.with_algorithm(&Algorithm::named("all-pairs")).all_reduce(buffer, Sum)
        })?;
        if rank.id() == 1 {
            device.stream().synchronize().unwrap();
        }
        world.barrier().await?;
        stand_in::set(c"STALLED", 0);
        assert_says(call.await.unwrap_err(), &["deadline"]);
        Ok(())
    });
}

#[test]
fn a_driver_whose_allocations_wait_for_the_stream_gives_an_error_unless_the_call_was_warmed_up() {
    job!(2, ["GPUS=2 CONGA_TIMEOUT=3s"], async |rank: Rank| {
        let (world, device) = (rank.world(), rank.device().await?);
        let queue = device.queue(device.stream()).await?;
        let mut warm = world.all_reduce(device.stream().clone_htod(&values(rank.id(), LEN)).unwrap(), Sum).await?;
        let mut cold = device.stream().alloc_zeros::<u32>(9 * LEN).unwrap();
        let group = world.split(0, 0).await?;
        stand_in::set(c"STRICT", 1 - rank.id());
        // So both of rank 0's gates have closed before its second call allocates.
        if rank.id() == 1 {
            world.barrier().await?;
        }
        let warmed = queue.enqueue([&mut warm], |[buffer]| group.all_reduce(buffer, Max))?;
        let stuck = queue.enqueue([&mut cold], |[buffer]| group.all_reduce(buffer, Sum))?;
        if rank.id() == 0 {
            world.barrier().await?;
        }
        warmed.await?;
        assert_says(stuck.await.unwrap_err(), &[["runs none of Conga's work", "rank 0 cancelled"][rank.id()]]);
        assert!(device.stream().clone_dtoh(&warm).unwrap() == sums(0..2, LEN));
        world.barrier().await
    });
}

#[test]
fn a_call_that_would_begin_later_is_refused() {
    job!(2, [""], async |rank: Rank| {
        let (world, device) = (rank.world().clone(), rank.device().await?);
        let (queue, mut buffer) = (device.queue(device.stream()).await?, device.alloc::<u32>(5).await?);
        let lazy = queue.enqueue([&mut buffer], |[buffer]| async move { world.all_reduce(buffer, Sum).await });
        assert_says(lazy.err().unwrap(), &["not an async block"]);
        let group = rank.world().split(0, 0).await?;
        let twice = queue.enqueue([&mut buffer], |[buffer]| {
            let first = group.all_reduce(buffer, Sum);
            async move { group.all_reduce(first.await?, Sum).await }
        });
        assert_says(twice?.await.unwrap_err(), &["not an async block"]);
        buffer.to_vec().map(drop)
    });
}

#[test]
fn ranks_in_one_process_share_a_gpu_and_one_may_be_late() {
    let body = async |rank: Rank| {
        tokio::time::sleep(Duration::from_millis(100 * rank.id() as u64)).await;
        let device = rank.device().await?;
        let (queue, mut buffer) = (device.queue(device.stream()).await?, device.alloc::<u32>(LEN).await?);
        // cudarc tracks nothing on this stream.
        let default = conga::cudarc::driver::CudaContext::new(0).unwrap().default_stream();
        device.stream().synchronize().unwrap();
        for _ in 0..5 {
            default.memcpy_htod(&values(rank.id(), LEN), &mut buffer).unwrap();
            queue.enqueue([&mut buffer], |[buffer]| rank.world().all_reduce(buffer, Sum))?.await?;
            assert!(buffer.to_vec()? == sums(0..3, LEN));
        }
        Ok(())
    };
    job!(1, [""], async move |_| conga::local(3, body).map(drop));
}

#[test]
fn a_stream_that_always_has_a_call_queued_uses_dropped_buffers_again() {
    job!(2, [MAPPED], async |rank: Rank| {
        let (world, device) = (rank.world(), rank.device().await?);
        let (queue, held) =
            (device.queue(device.stream()).await?, device.queue(&device.stream().fork().unwrap()).await?);
        let mut last = device.stream().alloc_zeros::<u32>(1).unwrap();
        // It waits until the end, and a kernel that no call uses holds nothing up meanwhile.
        let waiting = held.enqueue([&mut last], |[last]| world.recv(last, 1 - rank.id(), 0))?;
        let _unused = shift_and_add();
        for step in 0..30 {
            let mut buffer = device.alloc::<u32>(LEN).await?;
            assert!(buffer.to_vec()? == vec![0; LEN]);
            buffer.copy_from_slice(&values(step, LEN))?;
            queue.enqueue([&mut buffer], |[buffer]| world.all_reduce(buffer, Max))?.await?;
            assert!(buffer.to_vec()? == values(step, LEN));
        }
        assert!(stand_in::get(c"USED") < 10 * 4 * LEN, "{}", stand_in::get(c"USED"));
        world.barrier().await?;
        // Rank 0 returns from main before this arrives, and its receive goes on.
        tokio::time::sleep(Duration::from_millis(100 * rank.id() as u64)).await;
        drop(waiting);
        world.send([7u32], 1 - rank.id(), 0).await.map(drop)
    });
}
