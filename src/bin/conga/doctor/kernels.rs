//! Every GPU kernel against the CPU's, bit for bit.

use conga::{DataType, Error, ReduceOp, Result};
use conga_kernels::device::{Cuda, Op, Span};
use conga_kernels::samples::{Case, Values};
use conga_kernels::{Reduction, Stage, cpu};

const CASES_EACH: usize = 40;
/// Room for one operand of a case at any alignment, with untouched bytes on both sides.
const SLOT: usize = 64 << 10;
const SLOTS: usize = 17;

fn wrong(what: impl std::fmt::Display) -> Error {
    Error::Device { ordinal: 0, problem: format!("{what} differs from the CPU's result") }
}

pub fn check() -> Result<()> {
    let cuda = Cuda::open(0)?;
    let memory = cuda.allocate(SLOTS * SLOT)?;
    let (mut random, mut count) = (fastrand::Rng::with_seed(2), 0);
    for case in Case::all(7, CASES_EACH) {
        let mut image = vec![0xa5; memory.len()];
        // Half the cases have all operands aligned alike, which is when 16-byte accesses are used throughout.
        let common = random.bool().then(|| random.usize(..16));
        let mut place = |slot: usize, values: &Values, stage| {
            let start =
                slot * SLOT + 64 + common.unwrap_or_else(|| random.usize(..16)) * case.reduction.element_bytes(stage);
            image[start..][..values.bytes().len()].copy_from_slice(values.bytes());
            (memory.slice(start..start + values.bytes().len()), stage)
        };
        let (into, stage) = place(0, &case.before, case.stage);
        let sources = case.sources.iter().enumerate().map(|(index, source)| match source {
            Some((values, stage)) => place(index + 1, values, *stage),
            None => (into.clone(), stage),
        });
        let sources: Vec<_> = sources.collect();
        let written: Vec<_> =
            (0..sources.len()).filter(|index| sources[*index].1 == stage && random.u8(..4) == 0).collect();
        let write_back = written.iter().map(|index| 1 << index).sum();
        let fold =
            Op::Fold { reduction: case.reduction, sources: sources.clone(), into: into.clone(), stage, write_back };
        upload(&cuda, &image, &memory)?;
        cuda.run(vec![fold])?;

        let mut expected = case.before.clone();
        cpu::fold(case.reduction, &case.cpu_sources(), expected.bytes_mut(), stage);
        for span in written.iter().map(|index| &sources[*index].0).chain([&into]) {
            image[span.bytes()].copy_from_slice(expected.bytes());
        }
        if download(&cuda, &memory)? != image {
            return Err(wrong(&case));
        }
        count += 1;
    }
    say!("{count} folds of random and special values have the CPU's bits");
    beyond_32_bits(&cuda)
}

/// Doubles more than 2³² bytes, and looks at the start, the boundary and the end.
fn beyond_32_bits(cuda: &Cuda) -> Result<()> {
    const LEN: usize = (1 << 32) + 5001;
    let memory = cuda.allocate(LEN)?;
    let places = [0, (1 << 32) - 1000, LEN - 2000].map(|start| memory.slice(start..start + 2000));
    let values = |place: &Span| place.bytes().map(|index| (index % 251) as u8).collect::<Vec<_>>();
    places.iter().try_for_each(|place| upload(cuda, &values(place), place))?;
    let reduction = Reduction { data_type: DataType::U8, op: ReduceOp::Sum, ranks: 2 };
    cuda.run(vec![Op::Fold {
        reduction,
        sources: vec![(memory.clone(), Stage::Final); 2],
        into: memory,
        stage: Stage::Final,
        write_back: 0,
    }])?;
    for place in &places {
        if !download(cuda, place)?.into_iter().eq(values(place).into_iter().map(|value| value.wrapping_mul(2))) {
            return Err(wrong(format_args!("a sum of {LEN} × u8")));
        }
    }
    say!("a fold of {LEN} elements is exact");
    Ok(())
}

fn upload(cuda: &Cuda, bytes: &[u8], into: &Span) -> Result<()> {
    let mut from = cuda.pin(bytes.len())?;
    from.copy_from_slice(bytes);
    cuda.run(vec![Op::Upload { from, into: into.clone() }]).map(drop)
}

fn download(cuda: &Cuda, from: &Span) -> Result<Vec<u8>> {
    match &cuda.run(vec![Op::Download { from: from.clone(), into: cuda.pin(from.len())? }])?[..] {
        [Op::Download { into, .. }] => Ok(into.to_vec()),
        _ => unreachable!("a batch comes back as it went"),
    }
}
