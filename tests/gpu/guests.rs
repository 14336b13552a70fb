//! Conga leaves the program's own use of CUDA alone.

use std::time::Duration;

use conga::ForeignBuffer;
use conga::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use conga::cudarc::driver::{CudaContext, CudaStream, result};
use conga::prelude::*;

use crate::buffers::*;
use crate::common::assert_says;
use crate::stand_in::{self, *};
use crate::support::*;

#[test]
fn no_call_and_no_drop_changes_a_threads_context() {
    job!(2, [MAPPED], async |rank: Rank| {
        let device = rank.device().await?;
        let slices = [(); 2].map(|()| device.stream().clone_htod(&values(rank.id(), 1001)).unwrap());
        let [slice, lost] = slices;
        let own = CudaContext::new(7).unwrap();
        let check = |after: &str| assert_eq!(result::ctx::get_current().unwrap(), Some(own.cu_ctx()), "after {after}");

        let mut buffer = device.alloc::<u32>(1001).await?;
        buffer.copy_from_slice(&values(rank.id(), 1001))?;
        let (slice, mut buffer) = rank.world().all_reduce_into(slice, buffer, Sum).await?;
        assert!(buffer.to_vec()? == sums(0..2, 1001));
        check("a call");
        let queue = device.queue(device.stream()).await?;
        queue.enqueue([&mut buffer], |[buffer]| rank.world().all_reduce(buffer, Max))?.await?;
        check("a queued call");
        // SAFETY: it is empty.
        drop(unsafe { ForeignBuffer::<u32, _>::on_device(&device, 0, 0, device.stream().cu_stream(), ()) }?);
        drop((buffer, queue, device));
        check("dropping buffers");
        assert!(rank.world().broadcast(lost, 9).await.is_err());
        check("a call that dropped its slice");
        drop(slice);
        Ok(())
    });
}

fn begin_capture(stream: &CudaStream) {
    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
}

#[track_caller]
fn end_capture(stream: &std::sync::Arc<CudaStream>) {
    stream
        .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
        .expect("it is not spoilt");
}

#[test]
fn opening_calling_and_freeing_spoil_no_capture_on_another_stream() {
    job!(2, ["", "IPC=0"], async |rank: Rank| {
        let captured = CudaContext::new(0).unwrap().new_stream().unwrap();
        begin_capture(&captured);
        let mut buffer = rank.device().await?.alloc::<u32>(70_003).await?;
        buffer.copy_from_slice(&values(rank.id(), 70_003))?;
        assert!(rank.world().all_reduce(buffer, Sum).await?.to_vec()? == sums(0..2, 70_003));
        assert!(rank.device().await?.alloc::<u8>(1 << 46).await.is_err());
        until("all is freed", || stand_in::get(c"USED") == 0).await;
        end_capture(&captured);
        rank.world().barrier().await
    });
}

#[test]
fn a_call_inside_a_capture_is_refused_and_spoils_nothing() {
    job!(2, [""], async |rank: Rank| {
        let (world, device) = (rank.world(), rank.device().await?);
        let (queue, mut buffer) = (device.queue(device.stream()).await?, device.alloc::<u32>(5).await?);
        let group = world.split(0, 0).await?;
        if rank.id() == 0 {
            begin_capture(device.stream());
            let queued = queue.enqueue([&mut buffer], |[buffer]| world.all_reduce(buffer, Sum));
            assert_says(queued.err().unwrap(), &["being captured"]);
            assert_says(buffer.to_vec().unwrap_err(), &["being captured"]);
            assert_says(device.alloc::<u8>(1).await.unwrap_err(), &["being captured"]);
        }
        assert_says(group.all_reduce(buffer, Sum).await.unwrap_err(), &["being captured"]);
        if rank.id() == 0 {
            tokio::time::sleep(Duration::from_millis(300)).await;
            end_capture(device.stream());
        }
        checked_sum(&rank, world, Kind::Own, 5).await
    });
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let rank = as_rank(async |rank: Rank| checked_sum(&rank, rank.world(), Kind::Foreign, 1001).await);
    let (Some(folder), Some(mut job)) = (folder(), job(2, "", rank())) else { return };
    run(job.env("LD_LIBRARY_PATH", std::env::join_paths([&folder.join("stubs"), folder]).unwrap())).succeeded();
}
