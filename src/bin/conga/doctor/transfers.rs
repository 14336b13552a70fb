//! Tagged sends, windows and operations with kernels of their own, on GPU memory.

use conga::memory::MemoryKind;
use conga::prelude::*;
use conga::{Element, Error, Located, UserOp, bf16, f16};

use crate::case::{BufferKind, Fallible, Storage};

/// An element count that needs several loans, or many staged pieces.
const LONG: usize = 3_000_001;
const KINDS: [BufferKind; 3] = [BufferKind::Heap, BufferKind::Device, BufferKind::Cudarc];

/// `*totals = 3 * *totals + *next`, on `u32`s.
const SHIFT_AND_ADD: &str = r"
.version 7.0
.target sm_70
.address_size 64
.visible .entry shift_and_add(.param .u64 totals, .param .u64 next, .param .u64 len) {
    .reg .pred %past; .reg .u32 %block, %size, %thread, %a, %b; .reg .u64 %i, %n, %t, %x;
    mov.u32 %block, %ctaid.x; mov.u32 %size, %ntid.x; mov.u32 %thread, %tid.x;
    cvt.u64.u32 %i, %thread; mad.wide.u32 %i, %block, %size, %i;
    ld.param.u64 %n, [len]; setp.ge.u64 %past, %i, %n; @%past ret;
    ld.param.u64 %t, [totals]; mad.lo.u64 %t, %i, 4, %t; ld.u32 %a, [%t];
    ld.param.u64 %x, [next]; mad.lo.u64 %x, %i, 4, %x; ld.u32 %b, [%x];
    mad.lo.u32 %a, %a, 3, %b; st.u32 [%t], %a;
    ret;
}";

fn values(rank: usize, len: usize) -> Vec<u32> {
    (0..len).map(|index| (index * 7 + rank * 1_000_003) as u32).collect()
}

fn require(holds: bool, what: impl std::fmt::Display) -> Fallible<()> {
    if holds { Ok(()) } else { Err(format!("{what} gave a wrong result").into()) }
}

/// A buffer whose contents are still being written on the user's stream, so that a call must wait for them.
async fn fresh(rank: &Rank, kind: BufferKind, values: &[u32]) -> Fallible<Storage<u32>> {
    let (source, mut buffer) =
        (Storage::filled(rank, kind, values).await?, Storage::filled(rank, kind, &vec![0; values.len()]).await?);
    buffer.rewrite(&source).map(|()| buffer)
}

pub async fn check(rank: &Rank) -> Fallible<()> {
    sends(rank).await?;
    windows(rank).await?;
    own_kernel(rank).await?;
    located(rank, [f32::NAN, -0.0, 0.0, 1.5, f32::NEG_INFINITY, -f32::NAN]).await?;
    located(rank, [f64::NAN, -0.0, 0.0, -1.5, f64::INFINITY, 2.0]).await?;
    located(rank, [f32::NAN, -0.0, 0.0, 1.5, -2.0, 1e-7].map(f16::from_f32)).await?;
    located(rank, [f32::NAN, -0.0, 0.0, 1.5, -2.0, 1e-39].map(bf16::from_f32)).await?;
    located(rank, [i8::MIN, -1, 0, 1, 2, i8::MAX]).await?;
    located(rank, [i32::MIN, -1, 0, 1, 2, i32::MAX]).await?;
    located(rank, [i64::MIN, -1, 0, 1, 2, i64::MAX]).await?;
    located(rank, [0, 1, 2, 127, 128, u8::MAX]).await?;
    located(rank, [0, 1, 2, 3, 1 << 31, u32::MAX]).await?;
    located(rank, [0, 1, 2, 3, 1 << 63, u64::MAX]).await?;
    let device = rank.device().await?;
    let exhausted = matches!(device.alloc::<u8>(1 << 46).await, Err(Error::OutOfMemory { failure })
        if failure.memory == MemoryKind::Device && failure.device == Some(device.ordinal()));
    require(exhausted, "asking for more memory than the GPU has")?;
    if rank.id() == 0 {
        say!("  tagged sends, windows, a user's kernel and located numbers are exact");
    }
    Ok(())
}

async fn sends(rank: &Rank) -> Fallible<()> {
    let (world, me, ranks) = (rank.world(), rank.id(), rank.size());
    for (from, into) in KINDS.into_iter().flat_map(|from| KINDS.map(|into| (from, into))) {
        for (step, lens) in [(1, [0, 0]), (1, [1001, 0]), (1, [LONG, 3]), (0, [5, 70_003])] {
            let (to, source, len) = ((me + step) % ranks, (me + ranks - step) % ranks, lens[0] + lens[1]);
            let mine = values(me, len);
            let parts = vec![fresh(rank, from, &mine[..lens[0]]).await?, fresh(rank, from, &mine[lens[0]..]).await?];
            let room =
                vec![fresh(rank, into, &vec![9; len / 3]).await?, fresh(rank, into, &vec![9; len - len / 3]).await?];
            let (_, (room, _)) =
                futures::try_join!(world.send_vectored(parts, to, 1), world.recv_vectored(room, source, 1))?;
            let found = room.into_iter().map(Storage::read).collect::<Fallible<Vec<_>>>()?.concat();
            require(
                found == values(source, len),
                format_args!("a send of {lens:?} from {from:?} to {into:?} buffers"),
            )?;
        }
    }
    Ok(())
}

async fn windows(rank: &Rank) -> Fallible<()> {
    let (device, me, ranks) = (rank.device().await?, rank.id(), rank.size());
    for (on_device, kind) in [true, false].into_iter().flat_map(|on_device| KINDS.map(|kind| (on_device, kind))) {
        let (builder, what) =
            (rank.world().window::<u32>("doctor", LONG + 1), format!("a window with {kind:?} buffers"));
        builder.acquire(me, &values(me, 1001))?;
        let window = if on_device { builder.open_on(&device).await? } else { builder.open()? };
        require(window.get(window.regions_for(me)[0]).await? == values(me, 1001), &what)?;
        let (first, next) = (window.part(0).await?, window.part((me + 1) % ranks).await?.slice(1..)?);
        let put = window.put_from(next, fresh(rank, kind, &values(me, LONG)).await?);
        let found = window.get_into(next, fresh(rank, kind, &vec![9; LONG]).await?).await?.read()?;
        require(put.await.is_ok() && found == values(me, LONG), &what)?;
        window.fence().await?;
        window.accumulate_from(first.slice(1..)?, fresh(rank, kind, &values(me, LONG)).await?, Sum).await?;
        let [drawn] = rank.world().all_reduce([1u32 << window.fetch_op(first, 1, Sum).await?], Sum).await?;
        let serial = |index: u32| {
            (0..ranks as u32).chain([ranks as u32 - 1]).map(|rank| index * 7 + rank * 1_000_003).sum::<u32>()
        };
        let sums = window.get(first.slice(1..=LONG)?).await?;
        require(drawn + 1 == 1 << ranks && sums.into_iter().eq((0..LONG as u32).map(serial)), &what)?;
        let [winners] =
            rank.world().all_reduce([u32::from(window.compare_swap(first, ranks as u32, 0).await? != 0)], Sum).await?;
        require(winners == 1, &what)?;
    }
    Ok(())
}

async fn own_kernel(rank: &Rank) -> Fallible<()> {
    let (world, combine) =
        (rank.world().reproducible(), |total: &mut u32, next: &u32| *total = total.wrapping_mul(3).wrapping_add(*next));
    // SAFETY: the kernel takes those arguments, and touches one element of each below `len`.
    let op = unsafe { UserOp::new("shift and add", combine).with_kernel(SHIFT_AND_ADD, "shift_and_add") };
    for (kind, len) in KINDS[1..].iter().flat_map(|kind| [1001, LONG].map(|len| (*kind, len))) {
        let mut expected = values(0, len);
        for other in 1..rank.size() {
            for (total, next) in expected.iter_mut().zip(&values(other, len)) {
                combine(total, next);
            }
        }
        let found = world.all_reduce(fresh(rank, kind, &values(rank.id(), len)).await?, op.clone()).await?.read()?;
        require(found == expected, format_args!("a user's kernel on {len} elements in {kind:?} buffers"))?;
    }
    Ok(())
}

/// Every combination of these numbers and of two locations on up to three ranks, beside the CPU's result.
async fn located<T: Element + PartialOrd>(rank: &Rank, numbers: [T; 6]) -> Fallible<()> {
    let digit = |index: usize| index / 12usize.pow(rank.id() as u32 % 3) % 12;
    let mine: Vec<_> =
        (0..12 * 12 * 12).map(|index| Located::new(numbers[digit(index) / 2], digit(index) as u64 % 2)).collect();
    for op in [Min, Max] {
        let mut buffer = rank.device().await?.alloc(mine.len()).await?;
        buffer.copy_from_slice(&mine)?;
        let (found, expected) =
            (rank.world().all_reduce(buffer, op).await?.to_vec()?, rank.world().all_reduce(mine.clone(), op).await?);
        require(
            bytemuck::cast_slice::<_, u8>(&found) == bytemuck::cast_slice::<_, u8>(&expected),
            format_args!("{op} of located {}", T::DATA_TYPE),
        )?;
    }
    Ok(())
}
