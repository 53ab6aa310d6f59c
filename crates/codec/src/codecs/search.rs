//! The scales that are tried for a group, in the formats whose scales are finer than powers of two.

use super::{int4, nvfp4};
use crate::format::{Codec, Format};
use crate::minifloat::F32_MANTISSA_BITS;
use crate::scale::ScaleRule;

/// Each candidate puts a group's peak at one of some values of the grid, or near it once the scale is rounded.
#[derive(Clone, Copy, Debug)]
pub struct ScaleSearch {
    /// Those values, the most useful first. An earlier one wins a tie.
    pub peak_values: &'static [f32],
    /// How many of them plain rounding tries. Calibration tries all.
    pub plain_candidates: usize,
    /// The bits that a scale has after its leading one.
    pub mantissa_bits: u32,
    /// The smallest scale. All others are multiples of it, if `has_subnormals`.
    pub smallest: f32,
    /// Whether scales lose bits as they near the smallest.
    pub has_subnormals: bool,
    /// The largest scale under which every code stays finite.
    pub largest: f32,
}

impl ScaleSearch {
    /// `None` for a format whose scales follow from the peak alone, or are powers of two.
    pub const fn of(format: Format) -> Option<Self> {
        match format.codec() {
            Codec::Fp8 | Codec::Mxfp4 => None,
            Codec::Nvfp4 => Some(nvfp4::SEARCH),
            Codec::Int4 => Some(int4::SEARCH),
        }
    }

    /// The peak values that plain rounding tries under a rule.
    #[inline(always)]
    pub(crate) fn plain(&self, rule: ScaleRule) -> &'static [f32] {
        &self.peak_values[..if rule == ScaleRule::LeastError { self.plain_candidates } else { 1 }]
    }

    /// The scale that puts `peak` nearest to `peak_value`. Free of branches, so that loops over it vectorize.
    #[inline(always)]
    pub fn candidate(&self, peak: f32, peak_value: f32) -> f32 {
        let dropped_bits = F32_MANTISSA_BITS - self.mantissa_bits;
        let bits = (peak / peak_value).to_bits();
        let rounded = (bits + (1 << (dropped_bits - 1))).min(self.largest.to_bits()) >> dropped_bits << dropped_bits;
        let scale = f32::from_bits(rounded);
        // The last place of a sum with this is the smallest scale.
        let carrier = self.smallest * (1 << F32_MANTISSA_BITS) as f32;
        let scale = if self.has_subnormals && scale < carrier { scale + carrier - carrier } else { scale };
        if scale > self.smallest { scale } else { self.smallest }
    }
}
