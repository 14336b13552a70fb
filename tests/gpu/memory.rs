//! When GPU memory is taken, mapped, copied and given back.

use std::sync::Arc;
use std::time::Duration;

use conga::cudarc::driver::result;
use conga::prelude::*;
use conga::{ForeignBuffer, memory::MemoryKind};

use crate::buffers::*;
use crate::stand_in::{self, *};

#[test]
fn a_buffer_is_mapped_once_and_freed_once_it_is_unmapped() {
    job!(3, [MAPPED], async |rank: Rank| {
        let mut buffer = Kind::Own.holding(&rank, &values(0, 50_001)).await?;
        for _ in 0..5 {
            buffer = rank.world().all_reduce(buffer, Max).await?;
        }
        assert!(stand_in::get(c"MAPS") <= 2 && stand_in::get(c"COPIED") <= 5 * 4 * 50_001);
        drop(buffer);
        until("it is freed", || [c"USED", c"MAPPED"].map(stand_in::get) == [0, 0]).await;
        rank.world().barrier().await
    });
}

#[test]
fn a_call_that_has_worked_works_after_an_allocator_has_taken_all_the_rest() {
    job!(3, [MAPPED], async |rank: Rank| {
        let buffer =
            rank.world().all_reduce(Kind::Foreign.holding(&rank, &values(rank.id(), 300_001)).await?, Sum).await?;
        // Longer than anything idle is kept.
        tokio::time::sleep(Duration::from_secs(11)).await;
        stand_in::set(c"ROOM", stand_in::get(c"USED"));
        assert!(rank.world().all_reduce(buffer, Max).await?.read() == sums(0..3, 300_001));
        Ok(())
    });
}

#[test]
fn a_long_foreign_buffer_is_reduced_through_a_staging_area_that_is_shorter() {
    const LEN: usize = (160 << 20) / 4 + 1;
    job!(2, ["GPUS=2 CONGA_MEMORY=staging=128MiB"], async |rank: Rank| {
        let group = rank.world().with_algorithm(&conga::Algorithm::named("star"));
        checked_sum(&rank, &group, Kind::Foreign, LEN).await
    });
}

#[test]
fn staging_between_hosts_takes_few_pinned_buffers() {
    job!(3, [NETWORK], async |rank: Rank| {
        checked_sum(&rank, rank.world(), Kind::Foreign, 20_000_001).await?;
        assert!(stand_in::get(c"PINS") <= 20, "{}", stand_in::get(c"PINS"));
        let error = rank.device().await?.alloc::<u8>(1 << 46).await.unwrap_err();
        assert!(matches!(error, conga::Error::OutOfMemory { failure } if failure.memory == MemoryKind::Device));
        Ok(())
    });
}

/// As a caching allocator's block.
struct Block(u64, conga::Device);

impl Drop for Block {
    fn drop(&mut self) {
        self.1.stream().context().bind_to_thread().unwrap();
        // SAFETY: it came from `malloc_sync`.
        unsafe { result::free_sync(self.0) }.unwrap();
    }
}

#[test]
fn registered_memory_is_lent_in_place_and_outlives_its_mappings() {
    const LEN: usize = 100_001;
    job!(2, [MAPPED], async |rank: Rank| {
        let device = rank.device().await?;
        let stream = device.stream().cu_stream();
        device.stream().context().bind_to_thread().unwrap();
        // SAFETY: the tensor lies within the block, which its owners keep, and nothing else uses it.
        let (tensor, address, registration) = unsafe {
            let block = Arc::new(Block(result::malloc_sync(8 * LEN).unwrap(), device.clone()));
            let (address, registration) = (block.0 + 1028, device.register(block.0 + 512, 6 * LEN, block.clone()));
            result::memcpy_htod_async(address, &values(rank.id(), LEN), stream).unwrap();
            (ForeignBuffer::<u32, _>::on_device(&device, address, LEN, stream, block)?, address, registration)
        };
        let (tensor, mut found) = (rank.world().broadcast(tensor, 0).await?, vec![0; LEN]);
        // SAFETY: as above.
        unsafe { result::memcpy_dtoh_async(&mut found, address, stream) }.unwrap();
        assert!(found == values(0, LEN));
        assert_eq!(stand_in::get(c"COPIED"), rank.id() * 4 * LEN);
        drop((tensor, registration));
        until("it is freed", || stand_in::get(c"USED") == 0).await;
        rank.world().barrier().await
    });
}

#[test]
fn a_job_that_has_ended_holds_nothing() {
    let is_rank = std::env::var_os("CONGA_RANK").is_some();
    if is_rank {
        let code = conga::__private::main(async |rank: Rank| {
            for kind in ON_GPU {
                checked_sum(&rank, rank.world(), kind, 100_003).await?;
            }
            crate::transfers::use_window(&rank, true, Kind::Foreign, 5003).await
        });
        assert_eq!(code, std::process::ExitCode::SUCCESS);
        crate::support::eventually("all is freed", || {
            [c"USED", c"MAPPED", c"PINNED", c"EVENTS"].map(stand_in::get) == [0; 4]
        });
        std::process::exit(0);
    }
    job!(3, [MAPPED, APART, NETWORK], async |_| unreachable!());
}
