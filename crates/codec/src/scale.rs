//! How a block's scale follows from its largest magnitude, its "peak".

use crate::minifloat::{E4M3, EXPONENT, F32_MANTISSA_BITS};

/// How FP8 scales are chosen. The codes are always rounded against the scale that is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleRule {
    /// `peak / 448`, raised to a power of two. Engines that want such scales need not round again.
    PowerOfTwo,
    /// `peak / 448`.
    Float,
}

impl ScaleRule {
    /// A normal, positive scale. Blocks of zeros and subnormals get 1, and so come back as zeros.
    pub fn fp8_scale(self, peak: f32) -> f32 {
        if peak < f32::MIN_POSITIVE {
            return 1.0;
        }
        let exact = (peak / E4M3.largest()).max(f32::MIN_POSITIVE);
        match self {
            Self::Float => exact,
            Self::PowerOfTwo => f32::from_bits((exact.to_bits() + (1 << F32_MANTISSA_BITS) - 1) & EXPONENT),
        }
    }
}

/// The largest E4M3 value that is still finite once multiplied by `scale`.
#[inline(always)]
pub(crate) fn fp8_ceiling(scale: f32) -> f32 {
    let mut code = E4M3.largest_code;
    while (E4M3.value(code) * scale).is_infinite() {
        code -= 1;
    }
    E4M3.value(code)
}

/// An MXFP4 group's E8M0 byte, by compressed-tensors' rule: with `peak = m * 2^k`, the scale is
/// `2^(k-2)`, or `2^(k-1)` from `m = 1.75` on. Byte 252 is the last under which 6 stays finite.
#[inline(always)]
pub(crate) fn mx_exponent(peak_bits: u32) -> u8 {
    let rounded = (peak_bits + (1 << (F32_MANTISSA_BITS - 2))) >> F32_MANTISSA_BITS;
    rounded.saturating_sub(2).min(252) as u8
}

/// The value of an E8M0 byte: `2^(byte - 127)`, or NaN for `0xFF`.
#[inline(always)]
pub fn e8m0_value(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        0xFF => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << F32_MANTISSA_BITS),
    }
}

/// `1 / e8m0_value(byte)`, for a byte that [`mx_exponent`] gave.
#[inline(always)]
pub(crate) fn e8m0_reciprocal(byte: u8) -> f32 {
    f32::from_bits(u32::from(254 - byte) << F32_MANTISSA_BITS)
}
