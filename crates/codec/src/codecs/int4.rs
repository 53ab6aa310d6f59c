//! Integers from -8 to 7 under a 16-bit scale for each group of a row.

use super::search::ScaleSearch;

/// An engine holds scales in its serving type, so each is exact both in BF16 and, up to its range, in F16.
pub(super) const SEARCH: ScaleSearch = ScaleSearch {
    // The first is compressed-tensors' own rule. Those above 8 clip the peak, for finer steps.
    peak_values: &[7.5, 7.0, 8.0, 7.25, 7.75, 8.5, 6.75, 8.25, 6.5, 9.0, 9.5, 10.0],
    plain_candidates: 3,
    mantissa_bits: 7,
    smallest: 1.0 / (1 << 24) as f32,
    has_subnormals: true,
    largest: f32::MAX / 8.0,
};
