//! Functions without branches or library calls, so that loops over them vectorize. They use no fused
//! multiply-add and sum in fixed lanes, so every instruction set gives the same bits.

use std::f32::consts::{FRAC_2_PI, LOG2_E};

/// The partial sums that a reduction keeps, whatever the width of the CPU's vectors.
const LANES: usize = 32;
/// The bits of an f32 below its exponent.
pub(super) const MANTISSA_BITS: u32 = 23;
const EXPONENT_BIAS: u32 = 127;

/// Within 2 units in the last place. Zero below -87, and no larger than `exp(88)`.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts, the first so short that its multiples are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    // Between these, the result is a normal f32.
    const LOWEST: f32 = -87.0;
    const HIGHEST: f32 = 88.0;

    // exp(x) is 2^whole * exp(rest), and the Taylor series gives exp(rest).
    let clamped = x.clamp(LOWEST, HIGHEST);
    let shifted = clamped * LOG2_E + ROUND;
    let whole = shifted - ROUND;
    let rest = clamped - whole * LN_2_HIGH - whole * LN_2_LOW;
    let square = rest * rest;
    let high = 1.0 / 24.0 + rest * (1.0 / 120.0) + square * (1.0 / 720.0 + rest * (1.0 / 5040.0));
    let series = 1.0 + (rest + square * (0.5 + rest * (1.0 / 6.0) + square * high));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(EXPONENT_BIAS) << MANTISSA_BITS);
    if x < LOWEST { 0.0 } else { series * power }
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(super) fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// It calls the library, since no loop over it is hot.
#[inline(always)]
pub(super) fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

#[inline(always)]
pub(super) fn gelu_tanh(x: f32) -> f32 {
    // The coefficient of the approximation in Hendrycks and Gimpel, 2016.
    const CUBIC: f32 = 0.044_715;
    // (1 + tanh(y)) / 2 is sigmoid(2y).
    x * sigmoid(2.0 * FRAC_2_PI.sqrt() * (x + CUBIC * x * x * x))
}

#[inline(always)]
fn tanh(x: f32) -> f32 {
    // The quotient cancels near zero, where the series is exact to f32.
    const SERIES_LIMIT: f32 = 0.25;
    let decay = exp(-2.0 * x.abs());
    let square = x * x;
    let series =
        x + x * square * (-1.0 / 3.0 + square * (2.0 / 15.0 + square * (-17.0 / 315.0 + square * (62.0 / 2835.0))));
    if x.abs() < SERIES_LIMIT { series } else { ((1.0 - decay) / (1.0 + decay)).copysign(x) }
}

#[inline(always)]
pub(super) fn soft_cap(values: &mut [f32], cap: Option<f32>) {
    let Some(cap) = cap else { return };
    for value in values {
        *value = cap * tanh(*value / cap);
    }
}

/// The sum of `term` over two slices of one length.
#[inline(always)]
pub(super) fn sum(left: &[f32], right: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (left_chunks, left_rest) = left.as_chunks::<LANES>();
    let (right_chunks, right_rest) = right.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for (left_chunk, right_chunk) in left_chunks.iter().zip(right_chunks) {
        for lane in 0..LANES {
            lanes[lane] += term(left_chunk[lane], right_chunk[lane]);
        }
    }
    let mut rest = 0.0;
    for (&a, &b) in left_rest.iter().zip(right_rest) {
        rest += term(a, b);
    }
    // The lanes are added pairwise, as a tree. If the compiler sees through to that, it keeps each lane in a scalar.
    let mut lanes = std::hint::black_box(lanes);
    for half in [LANES / 2, LANES / 4, LANES / 8, LANES / 16, LANES / 32] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0] + rest
}

#[inline(always)]
pub(super) fn total(values: &[f32]) -> f32 {
    sum(values, values, |value, _| value)
}

#[inline(always)]
pub(super) fn dot(left: &[f32], right: &[f32]) -> f32 {
    sum(left, right, |a, b| a * b)
}

/// The largest value. A NaN may or may not count.
#[inline(always)]
pub(super) fn peak(values: &[f32]) -> f32 {
    // Integers that sort as the floats do, since only their maximum is reduced in vectors.
    let ordered = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
    let mut peak = ordered(f32::NEG_INFINITY.to_bits() as i32);
    for value in values {
        peak = peak.max(ordered(value.to_bits() as i32));
    }
    f32::from_bits(ordered(peak) as u32)
}

/// The bits of the nearest BF16, with ties to even.
#[inline(always)]
pub(super) fn nearest_bf16(value: f32) -> u16 {
    const NAN: u16 = 0x7FC0;
    const BELOW_HALF: u32 = 0x7FFF;
    let bits = value.to_bits();
    let is_odd = bits >> u16::BITS & 1;
    if value.is_nan() { NAN } else { ((bits + BELOW_HALF + is_odd) >> u16::BITS) as u16 }
}

/// `to += factor * from`.
#[inline(always)]
pub(super) fn add_scaled(to: &mut [f32], from: &[f32], factor: f32) {
    for (sum, value) in to.iter_mut().zip(from) {
        *sum += factor * value;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_is_the_half_crates() {
        for high in 0..=u32::from(u16::MAX) {
            for value in [0, 0x7FFF, 0x8000, 0x8001, 0xFFFF].map(|low| f32::from_bits(high << 16 | low)) {
                let found = half::bf16::from_bits(nearest_bf16(value));
                assert!(found == half::bf16::from_f32(value) || (found.is_nan() && value.is_nan()), "{value}");
            }
        }
    }

    #[test]
    fn exp_and_tanh_agree_with_the_standard_library() {
        for x in (-870_000..880_000).map(|step| step as f32 * 1e-4) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 2.4e-7, "exp({x})");
            assert!((f64::from(tanh(x)) - f64::from(x).tanh()).abs() <= 4e-7 * f64::from(x).tanh().abs(), "tanh({x})");
        }
        assert_eq!([exp(f32::NEG_INFINITY), exp(0.0), tanh(1e30)], [0.0, 1.0, 1.0]);
        assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }
}
