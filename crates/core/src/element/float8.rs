//! The 8-bit floats of the Open Compute Project. cuda/fold.cu in the kernels converts them in the same way.

use std::cmp::Ordering;
use std::fmt;

macro_rules! float8 {
    ($(#[$doc:meta])* $name:ident { fraction: $fraction:literal, bias: $bias:literal, largest: $largest:literal,
        nan: $nan:literal, has_infinity: $has_infinity:literal }) => {
        $(#[$doc])*
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(transparent)]
        pub struct $name(u8);

        impl $name {
            /// The bits of an `f32`'s fraction that it lacks.
            const CUT: u32 = 23 - $fraction;
            const REBIAS: u32 = (127 - $bias) << 23;
            const LEAST_NORMAL: u32 = Self::REBIAS + (1 << 23);
            /// An `f32` whose last place is worth the least subnormal.
            const GRID: f32 = f32::from_bits(Self::LEAST_NORMAL + (Self::CUT << 23));

            /// The number with these bits.
            pub const fn from_bits(bits: u8) -> Self {
                Self(bits)
            }

            /// Its bits.
            pub const fn to_bits(self) -> u8 {
                self.0
            }

            /// Rounds to nearest even.
            #[inline(always)]
            pub fn from_f32(value: f32) -> Self {
                let (sign, bits) = (value.to_bits() >> 24 & 0x80, value.abs().to_bits());
                let size = match bits < Self::LEAST_NORMAL {
                    true => (value.abs() + Self::GRID).to_bits() - Self::GRID.to_bits(),
                    false => (bits - Self::REBIAS + (1 << (Self::CUT - 1)) - 1 + (bits >> Self::CUT & 1)) >> Self::CUT,
                };
                let is_nan = value.is_nan() || (size > $largest && !$has_infinity);
                Self(if is_nan { $nan } else { (sign | size.min($largest + 1)) as u8 })
            }

            /// It is exact.
            #[inline(always)]
            pub fn to_f32(self) -> f32 {
                let (sign, size) = (u32::from(self.0 & 0x80) << 24, u32::from(self.0 & 0x7f));
                f32::from_bits(match size {
                    _ if size < 1 << $fraction => {
                        sign | (f32::from_bits(Self::GRID.to_bits() + size) - Self::GRID).to_bits()
                    }
                    ..=$largest => sign | ((size << Self::CUT) + Self::REBIAS),
                    _ if $has_infinity && size == $largest + 1 => sign | f32::INFINITY.to_bits(),
                    _ => 0x7fc0_0000,
                })
            }
        }

        impl PartialEq for $name {
            fn eq(&self, other: &Self) -> bool {
                self.to_f32() == other.to_f32()
            }
        }

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                self.to_f32().partial_cmp(&other.to_f32())
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.to_f32().fmt(f)
            }
        }
    };
}

float8! {
    /// A float with 4 bits of exponent and 3 of fraction, as PyTorch's `float8_e4m3fn`. It has no infinity, so what
    /// rounds to more than 448 becomes NaN.
    e4m3 { fraction: 3, bias: 7, largest: 0x7e, nan: 0x7f, has_infinity: false }
}

float8! {
    /// A float with 5 bits of exponent and 2 of fraction: the top half of an `f16`. Its largest finite value is 57,344.
    e5m2 { fraction: 2, bias: 15, largest: 0x7b, nan: 0x7e, has_infinity: true }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `values` are those of the bits from 0 on, and the last of them is the first that is too large.
    fn check_rounding(values: &[f32], overflow: [u8; 2], round: impl Fn(f32) -> u8) {
        let last = values.len() as u8 - 1;
        for (below, pair) in (0u8..).zip(values.windows(2)) {
            let middle = (pair[0] + pair[1]) / 2.0;
            let cases = [(pair[0], below), (middle.next_down(), below), (middle.next_up(), below + 1)];
            for (value, bits) in cases.into_iter().chain([(middle, below + below % 2), (f32::INFINITY, last)]) {
                let expected = if bits == last { overflow } else { [bits, bits | 0x80] };
                assert_eq!([value, -value].map(&round), expected, "{value}");
            }
        }
    }

    #[test]
    fn e4m3_has_the_specified_values_and_rounds_to_nearest_even() {
        let value = |bits: u8| match (i32::from(bits >> 3), f32::from(bits & 7) / 8.0) {
            (0, fraction) => fraction * 2f32.powi(-6),
            (exponent, fraction) => (1.0 + fraction) * 2f32.powi(exponent - 7),
        };
        let values: Vec<_> = (0..=0x7f).map(value).collect();
        for bits in 0..0x7f {
            assert_eq!([bits, bits | 0x80].map(|bits| e4m3(bits).to_f32()), [value(bits), -value(bits)]);
        }
        assert!(values[0x7e] == 448.0 && e4m3(0x7f).to_f32().is_nan() && e4m3(0xff).to_f32().is_nan());
        check_rounding(&values, [0x7f; 2], |value| e4m3::from_f32(value).0);
        assert_eq!(e4m3::from_f32(-f32::NAN).0, 0x7f);
    }

    #[test]
    fn e5m2_is_the_top_of_an_f16_and_rounds_to_nearest_even() {
        let value = |bits: u8| half::f16::from_bits(u16::from(bits) << 8).to_f32();
        for bits in 0..=255 {
            let found = e5m2(bits).to_f32();
            assert!(found.to_bits() == value(bits).to_bits() || (found.is_nan() && value(bits).is_nan()), "{bits}");
        }
        let values: Vec<_> = (0..0x7c).map(value).chain([65_536.0]).collect();
        check_rounding(&values, [0x7c, 0xfc], |value| e5m2::from_f32(value).0);
        assert_eq!(e5m2::from_f32(-f32::NAN).0, 0x7e);
    }
}
