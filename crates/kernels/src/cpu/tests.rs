//! Every kernel against a scalar reference that shares no code with it.

use super::*;
use crate::samples::Case;

fn float_op(op: ReduceOp, a: f64, b: f64) -> f64 {
    match op {
        ReduceOp::Product => a * b,
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        ReduceOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
        ReduceOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
        _ => a + b,
    }
}

fn integer_op(op: ReduceOp, a: i128, b: i128) -> i128 {
    match op {
        ReduceOp::Product => a.wrapping_mul(b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
        _ => a + b,
    }
}

/// The bits of one result, from the type and bits of each source.
fn reference(case: &Case, into: DataType, sources: Vec<(DataType, u128)>) -> u128 {
    let Reduction { data_type, op, .. } = case.reduction;
    let divisor = if op == ReduceOp::Average && case.stage == Stage::Final { case.reduction.ranks } else { 1 };
    if data_type == DataType::Bool {
        return sources.iter().map(|source| i128::from(source.1 != 0)).reduce(|a, b| integer_op(op, a, b)).unwrap()
            as u128;
    }
    if !data_type.is_float() {
        let (unused, signed) = (128 - 8 * data_type.size(), data_type.to_string().starts_with('i'));
        let wrap = |x: i128| if signed { x << unused >> unused } else { ((x as u128) << unused >> unused) as i128 };
        let total = sources.iter().map(|source| wrap(source.1 as i128)).reduce(|a, b| wrap(integer_op(op, a, b)));
        return ((total.unwrap() / i128::from(divisor)) as u128) << unused >> unused;
    }
    // One f32 operation computed in f64 and rounded again has the same result.
    let round = |x: f64| if data_type.component() == DataType::F64 { x } else { f64::from(x as f32) };
    let divided = |total: f64| encode(into.component(), round(total / f64::from(divisor)));
    if data_type == data_type.component() {
        let values = sources.into_iter().map(|(data_type, bits)| decode(data_type, bits));
        return divided(values.reduce(|a, b| round(float_op(op, a, b))).unwrap());
    }
    let half = 4 * data_type.size();
    let values = sources.into_iter().map(|(_, bits)| [bits, bits >> half].map(|bits| decode(into.component(), bits)));
    let total = values.reduce(|[a, b], [c, d]| match op {
        ReduceOp::Product => [round(a * c) - round(b * d), round(a * d) + round(b * c)].map(round),
        _ => [a + c, b + d].map(round),
    });
    let [real, imaginary] = total.unwrap().map(divided);
    real | imaginary << half
}

fn decode(data_type: DataType, bits: u128) -> f64 {
    match data_type {
        DataType::E4m3 => e4m3::from_bits(bits as u8).to_f32().into(),
        DataType::E5m2 => e5m2::from_bits(bits as u8).to_f32().into(),
        DataType::F16 => f16::from_bits(bits as u16).to_f64(),
        DataType::Bf16 => bf16::from_bits(bits as u16).to_f64(),
        DataType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits as u64),
    }
}

fn encode(data_type: DataType, value: f64) -> u128 {
    let (nan, number): (u64, u64) = match data_type {
        DataType::E4m3 => (0x7f, e4m3::from_f32(value as f32).to_bits().into()),
        DataType::E5m2 => (0x7e, e5m2::from_f32(value as f32).to_bits().into()),
        DataType::F16 => (0x7e00, f16::from_f32_const(value as f32).to_bits().into()),
        DataType::Bf16 => (0x7fc0, bf16::from_f32(value as f32).to_bits().into()),
        DataType::F32 => (0x7fc0_0000, (value as f32).to_bits().into()),
        _ => (0x7ff8 << 48, value.to_bits()),
    };
    if value.is_nan() { nan.into() } else { number.into() }
}

fn element(case: &Case, bytes: &[u8], stage: Stage, index: usize) -> (DataType, u128) {
    let data_type = case.reduction.data_type;
    let data_type = if stage == Stage::Final { data_type } else { data_type.accumulator() };
    let mut bits = [0; 16];
    bits[..data_type.size()].copy_from_slice(&bytes[index * data_type.size()..][..data_type.size()]);
    (data_type, u128::from_le_bytes(bits))
}

fn check(kernel: impl Fn(Reduction, &[Source<'_>], &mut [u8], Stage)) {
    for case in Case::all(1, 24) {
        let mut into = case.before.clone();
        kernel(case.reduction, &case.cpu_sources(), into.bytes_mut(), case.stage);
        for index in 0..case.len {
            let sources = case.cpu_sources().into_iter().map(|source| match source {
                Source::Destination => element(&case, case.before.bytes(), case.stage, index),
                Source::Bytes(bytes, stage) => element(&case, bytes, stage, index),
            });
            let (data_type, found) = element(&case, into.bytes(), case.stage, index);
            assert_eq!(found, reference(&case, data_type, sources.collect()), "{case} at {index}");
        }
    }
}

#[test]
fn the_chosen_kernels_match_the_reference() {
    check(fold);
}

#[test]
fn the_baseline_kernels_match_the_reference() {
    check(fold_any);
}
