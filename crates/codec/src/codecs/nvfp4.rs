//! E2M1 codes under an E4M3 scale for each 16 values of a row, which is divided by one number for the whole tensor.
//!
//! That divisor is always a power of two here. It then changes no scale's mantissa, so codes can be chosen before it is
//! known, and every decoded value is exact in BF16.

use super::search::ScaleSearch;
use crate::element::Element;
use crate::floats::Widen;
use crate::format::NVFP4_GROUP;
use crate::minifloat::{E2M1, E4M3, EXPONENT, F32_MANTISSA_BITS, MAGNITUDE};
use crate::task::Task;

pub(super) const SEARCH: ScaleSearch = ScaleSearch {
    // E2M1 has nothing between 4 and 6, so a group with several values near its peak does better at 4.
    peak_values: &[6.0, 4.0, 6.5, 5.5, 4.4, 7.0, 5.0, 3.65],
    plain_candidates: 3,
    mantissa_bits: E4M3.mantissa_bits,
    // Far below any trained weight, and high enough for the divisor to be finite.
    smallest: 1.0 / (1u128 << 100) as f32,
    has_subnormals: false,
    largest: f32::MAX / E2M1.largest(),
};

/// A bound on the scales that plain rounding gives a tensor with this peak.
pub fn largest_nvfp4_scale(peak: f32) -> f32 {
    let candidates = SEARCH.peak_values[..SEARCH.plain_candidates].iter();
    candidates.map(|&peak_value| SEARCH.candidate(peak, peak_value)).fold(0.0, f32::max)
}

/// The largest power of two that leaves a scale within E4M3's range. A tensor of zeros gets 1.
pub fn nvfp4_divisor(largest_scale: f32) -> f32 {
    if largest_scale <= SEARCH.smallest {
        return 1.0;
    }
    f32::from_bits((E4M3.largest() / largest_scale).to_bits() & EXPONENT)
}

/// [`Kernels::fit_nvfp4`](crate::Kernels::fit_nvfp4).
pub(crate) struct FitScales<'a> {
    pub divisor: f32,
    pub encoded_scales: &'a [u8],
    pub codes: &'a mut [u8],
}

impl Task for FitScales<'_> {
    type Output = Vec<u8>;

    #[inline(always)]
    fn scalar(self) -> Vec<u8> {
        const DROPPED_BITS: u32 = F32_MANTISSA_BITS - E4M3.mantissa_bits;
        const SMALLEST_CODE: u32 = 1 << E4M3.mantissa_bits;
        let mut scales = vec![0.0; self.encoded_scales.len() / Element::Bf16.size()];
        Widen { element: Element::Bf16, bytes: self.encoded_scales, values: &mut scales }.scalar();

        // Positive floats order as their bits do, and this loop has no branch, so it vectorizes.
        let floor = E4M3.smallest_normal.to_bits();
        let mut stored = vec![0; scales.len()];
        let mut smallest = u32::MAX;
        let mut largest = 0;
        for (code, scale) in stored.iter_mut().zip(&mut scales) {
            *scale *= self.divisor;
            smallest = smallest.min(scale.to_bits());
            largest = largest.max(scale.to_bits());
            *code = (SMALLEST_CODE + ((scale.to_bits().max(floor) - floor) >> DROPPED_BITS)) as u8;
        }
        assert!(largest <= E4M3.largest().to_bits(), "the divisor is of other scales");
        if smallest < floor {
            raise_small_scales(&scales, self.codes);
        }
        stored
    }
}

/// Rounds the codes of each group whose scale is subnormal again, for the smallest normal one.
fn raise_small_scales(scales: &[f32], codes: &mut [u8]) {
    let groups = scales.iter().zip(codes.as_chunks_mut::<{ NVFP4_GROUP / 2 }>().0);
    for (scale, pairs) in groups.filter(|(scale, _)| **scale < E4M3.smallest_normal) {
        let shrunk = |code: u8| E2M1.exact_code(E2M1.nearest(E2M1.value(code) * (scale / E4M3.smallest_normal)));
        *pairs = pairs.map(|pair| shrunk(pair & 15) | shrunk(pair >> 4) << 4);
    }
}

/// The static scale of inputs with this peak. It leaves at least twice the peak unclipped, for text that was not seen.
pub fn nvfp4_input_divisor(peak: f32) -> f32 {
    const HEADROOM: f32 = 2.0;
    nvfp4_divisor(HEADROOM * peak / E2M1.largest())
}

/// Rounds a group of inputs under [`ScaleRule::Static`](crate::ScaleRule::Static).
#[inline(always)]
pub fn round_nvfp4_inputs(values: &[f32], rounded: &mut [f32]) {
    let peak_bits = values.iter().map(|value| value.to_bits() & MAGNITUDE).fold(0, u32::max);
    let scale = E4M3.nearest(f32::from_bits(peak_bits) / E2M1.largest());
    for (rounded, value) in rounded.iter_mut().zip(values) {
        *rounded = if peak_bits < EXPONENT { E2M1.nearest(value / scale) * scale } else { f32::NAN };
    }
}
