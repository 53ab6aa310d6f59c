//! E2M1 codes under an E4M3 scale for each 16 values of a row, which is divided by one number for the whole tensor.
//!
//! That divisor is always a power of two here. It then changes no scale's mantissa, so codes can be chosen before it is
//! known, and every decoded value is exact in BF16.

use super::search::ScaleSearch;
use crate::element::Element;
use crate::floats::Widen;
use crate::format::NVFP4_GROUP;
use crate::minifloat::{E2M1, E4M3, EXPONENT, MAGNITUDE};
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

/// The E4M3 scales that are stored, for those that the encoder gave and a divisor that suits them all.
///
/// Marlin takes a subnormal scale for zero. A group that would have one gets the smallest normal scale, and its codes
/// are rounded again. Its values are then under 1/14,000 of the tensor's peak.
pub fn fit_nvfp4(divisor: f32, encoded_scales: &[u8], codes: &mut [u8]) -> Vec<u8> {
    let mut scales = vec![0.0; encoded_scales.len() / Element::Bf16.size()];
    Widen { element: Element::Bf16, bytes: encoded_scales, values: &mut scales }.scalar();
    for (scale, pairs) in scales.iter_mut().zip(codes.as_chunks_mut::<{ NVFP4_GROUP / 2 }>().0) {
        *scale *= divisor;
        if *scale < E4M3.smallest_normal {
            let shrunk = |code: u8| E2M1.exact_code(E2M1.nearest(E2M1.value(code) * (*scale / E4M3.smallest_normal)));
            *pairs = pairs.map(|pair| shrunk(pair & 15) | shrunk(pair >> 4) << 4);
            *scale = E4M3.smallest_normal;
        }
    }
    assert!(scales.iter().all(|&scale| scale <= E4M3.largest()), "the divisor is of other scales");
    scales.into_iter().map(|scale| E4M3.exact_code(scale)).collect()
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
