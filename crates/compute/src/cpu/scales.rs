//! Chooses the scales of a weight that is held `[in, out]`, so that vectors run across independent outputs.

use narrowcast_codec::{Codec, E2M1, Grid, MX_GROUP, Rounding, ScaleSearch, fp8_scale};

use super::Cpu;
use super::math::MANTISSA_BITS;
use crate::{Matrix, View, tiles};

/// Far below any trained weight, and high enough that no product with an error is subnormal.
const MIN_PEAK: f32 = 1.0 / (1u64 << 50) as f32;
/// The MXFP4 scales that are tried, as fractions of the power of two at or below a group's peak. The first puts the
/// peak in E2M1's top binade, and wins ties.
const SCALE_FRACTIONS: [f32; 3] = [0.25, 0.5, 0.125];

pub(super) fn choose_scales(
    cpu: &Cpu,
    weight: View<Cpu>,
    count: usize,
    importance: &[f32],
    rounding: Rounding,
) -> Matrix<Cpu> {
    let Rounding { format, rule } = rounding;
    let inputs = weight.rows / count;
    let [group_outputs, group_inputs] = format.group_shape(inputs);
    let members = tiles(0..weight.rows, inputs);
    let groups = Vec::from_iter(members.flat_map(|member| tiles(member, group_inputs)));
    cpu.build(
        groups.len(),
        weight.columns,
        #[inline(always)]
        |group, scales| {
            // The row holds each output's largest magnitude first, and then the scale that follows from it.
            let rows = groups[group].clone();
            scales.fill(0.0);
            for row in rows.clone() {
                for (peak, value) in scales.iter_mut().zip(weight.row(row)) {
                    *peak = if value.abs() > *peak { value.abs() } else { *peak };
                }
            }
            match format.codec() {
                Codec::Fp8 => {
                    for block in scales.chunks_mut(group_outputs) {
                        let peak = block.iter().copied().fold(0.0, f32::max);
                        block.fill(fp8_scale(peak, rule));
                    }
                }
                Codec::Mxfp4 => search_mxfp4_scales(weight.rows(rows.clone()), &importance[rows], scales),
                Codec::Nvfp4 | Codec::Int4 => {
                    let search = ScaleSearch::of(format).expect("these codecs search");
                    search_scales(&search, format.spec().grid, weight.rows(rows.clone()), &importance[rows], scales);
                }
            }
        },
    )
}

/// Replaces each peak by the candidate scale with the smallest squared error, where inputs count by `importance`.
#[inline(always)]
fn search_mxfp4_scales(group: View<Cpu>, importance: &[f32], peaks: &mut [f32]) {
    let binades = Vec::from_iter(peaks.iter().map(|peak| power_of_two_below(peak.max(MIN_PEAK))));
    let mut best_costs = vec![f32::INFINITY; peaks.len()];
    let mut costs = vec![0.0; peaks.len()];
    for fraction in SCALE_FRACTIONS {
        let inverses = Vec::from_iter(binades.iter().map(|binade| (binade * fraction).recip()));
        costs.fill(0.0);
        for (row, row_importance) in importance[..MX_GROUP].iter().enumerate() {
            for ((cost, value), inverse) in costs.iter_mut().zip(group.row(row)).zip(&inverses) {
                let scaled = value * inverse;
                let error = (E2M1.nearest(scaled) - scaled) * fraction;
                *cost += row_importance * error * error;
            }
        }
        // The first candidate is always taken, so that a cost that is not finite still leaves a scale.
        let is_first = fraction == SCALE_FRACTIONS[0];
        for (((scale, best_cost), cost), binade) in peaks.iter_mut().zip(&mut best_costs).zip(&costs).zip(&binades) {
            if *cost < *best_cost || is_first {
                *scale = binade * fraction;
                *best_cost = *cost;
            }
        }
    }
}

/// The same among a format's own candidates. Errors are taken relative to the first candidate, so that none overflows.
#[inline(always)]
fn search_scales(search: &ScaleSearch, grid: Grid, group: View<Cpu>, importance: &[f32], scales: &mut [f32]) {
    let peaks = scales.to_vec();
    let candidates_at = |peak_value: f32| Vec::from_iter(peaks.iter().map(|&peak| search.candidate(peak, peak_value)));
    let units = candidates_at(search.peak_values[0]);
    scales.copy_from_slice(&units);
    let mut best_costs = vec![f32::INFINITY; peaks.len()];
    let mut costs = vec![0.0; peaks.len()];
    for &peak_value in search.peak_values {
        let candidates = candidates_at(peak_value);
        let inverses = Vec::from_iter(candidates.iter().map(|scale| scale.recip()));
        costs.fill(0.0);
        for (row, row_importance) in importance.iter().enumerate() {
            for ((cost, value), inverse) in costs.iter_mut().zip(group.row(row)).zip(&inverses) {
                let scaled = value * inverse;
                let error = grid.nearest(scaled) - scaled;
                *cost += row_importance * error * error;
            }
        }
        for output in 0..scales.len() {
            let relative = candidates[output] / units[output];
            let cost = costs[output] * (relative * relative);
            if cost < best_costs[output] {
                scales[output] = candidates[output];
                best_costs[output] = cost;
            }
        }
    }
}

/// Clears the mantissa.
#[inline(always)]
fn power_of_two_below(value: f32) -> f32 {
    f32::from_bits(value.to_bits() >> MANTISSA_BITS << MANTISSA_BITS)
}
