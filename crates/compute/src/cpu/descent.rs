//! Scales and codes for a matrix that is held `[in, out]`, so that vectors run across independent outputs.

use faer::{Accum, MatMut, MatRef};
use narrowcast_codec::{E2M1, Format, MX_GROUP, Minifloat, ScaleRule};
use rayon::prelude::*;

use super::algebra::{even_tile, stripes};
use super::{Cpu, multiply, tiles};
use crate::{Descent, Matrix, View};

/// The outputs of a task.
const LANES: usize = 128;
/// The inputs that are rounded between two matrix products.
const BLOCK: usize = 64;
/// Far below any trained weight, and high enough that no product with an error is subnormal.
const LEAST_PEAK: f32 = 1.0 / (1u64 << 50) as f32;

pub(super) fn choose_scales(
    cpu: &Cpu,
    target: View<Cpu>,
    importance: &[f32],
    format: Format,
    rule: ScaleRule,
) -> Matrix<Cpu> {
    let [outputs, inputs] = format.block(target.rows);
    cpu.build(
        target.rows.div_ceil(inputs),
        target.columns,
        #[inline(always)]
        |group, scales| {
            let rows = group * inputs..target.rows.min((group + 1) * inputs);
            for row in rows.clone() {
                for (peak, value) in scales.iter_mut().zip(target.row(row)) {
                    *peak = if value.abs() > *peak { value.abs() } else { *peak };
                }
            }
            if format == Format::Mxfp4 {
                return least_error(target.rows(rows.clone()), &importance[rows], scales);
            }
            for block in scales.chunks_mut(outputs) {
                block.fill(rule.fp8_scale(block.iter().copied().fold(0.0, f32::max)));
            }
        },
    )
}

/// With each peak at `m * 2^k`, replaces it by the best of `2^(k-3)`, `2^(k-2)` and `2^(k-1)`.
#[inline(always)]
fn least_error(group: View<Cpu>, importance: &[f32], peaks: &mut [f32]) {
    let binades = Vec::from_iter(peaks.iter().map(|peak| f32::from_bits(peak.max(LEAST_PEAK).to_bits() >> 23 << 23)));
    let (mut least, mut costs) = (vec![f32::INFINITY; peaks.len()], vec![0.0; peaks.len()]);
    for share in [0.25, 0.5, 0.125] {
        let inverses = Vec::from_iter(binades.iter().map(|binade| (binade * share).recip()));
        costs.fill(0.0);
        for (row, importance) in importance[..MX_GROUP].iter().enumerate() {
            for ((cost, value), inverse) in costs.iter_mut().zip(group.row(row)).zip(&inverses) {
                let error = (E2M1.nearest(value * inverse) - value * inverse) * share;
                *cost += importance * error * error;
            }
        }
        for (((scale, least), cost), binade) in peaks.iter_mut().zip(&mut least).zip(&costs).zip(&binades) {
            if cost < least || share == 0.25 {
                (*scale, *least) = (binade * share, *cost);
            }
        }
    }
}

pub(super) fn descend(cpu: &Cpu, descent: &Descent<Cpu>) -> Matrix<Cpu> {
    let Descent { target, hessian, factor, sweeps, .. } = *descent;
    let mut rounded = super::zeros(target.rows, target.columns);
    let tasks = stripes(rounded.faer(), even_tile(target.columns, LANES));
    tasks.into_par_iter().with_max_len(1).for_each(|(outputs, mut stripe)| {
        let [target, scales] = [target, descent.scales].map(|all| all.columns(outputs.start, outputs.len()));
        let (descent, mut errors) = (Descent { target, scales, ..*descent }, vec![[0.0; LANES]; target.rows]);
        let mut pulls = vec![[0.0; LANES]; BLOCK];
        for pass in 0..=sweeps {
            let coupling = if pass == 0 { factor } else { hessian };
            for block in tiles(0..target.rows, BLOCK).collect::<Vec<_>>().into_iter().rev() {
                let from = if pass == 0 { block.end } else { 0 };
                multiply(
                    MatMut::from_row_major_slice_mut(pulls.as_flattened_mut(), BLOCK, LANES).submatrix_mut(
                        0,
                        0,
                        block.len(),
                        outputs.len(),
                    ),
                    Accum::Replace,
                    coupling.faer().submatrix(block.start, from, block.len(), target.rows - from),
                    matrix_of(&errors).submatrix(from, 0, target.rows - from, outputs.len()),
                    1.0,
                );
                cpu.simd.dispatch(
                    #[inline(always)]
                    || {
                        round_block(
                            &descent,
                            coupling,
                            block.start,
                            &mut pulls[..block.len()],
                            &mut errors[block.clone()],
                        )
                    },
                );
            }
        }
        for (row, errors) in errors.iter_mut().enumerate() {
            super::math::add_scaled(errors, target.row(row), 1.0);
        }
        stripe.copy_from(matrix_of(&errors).subcols(0, outputs.len()));
    });
    rounded
}

fn matrix_of(rows: &[[f32; LANES]]) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(rows.as_flattened(), rows.len(), LANES)
}

/// Rounds inputs from the last to the first. Each one's pull is replaced by the change in its error.
#[inline(always)]
fn round_block(
    descent: &Descent<Cpu>,
    coupling: View<Cpu>,
    first: usize,
    pulls: &mut [[f32; LANES]],
    errors: &mut [[f32; LANES]],
) {
    let codes: Minifloat = descent.format.codes();
    for (index, errors) in errors.iter_mut().enumerate().rev() {
        let (input, mut pull) = (first + index, pulls[index]);
        let couplings = &coupling.row(input)[input..];
        for (changes, coupling) in pulls[index + 1..].iter().zip(&couplings[1..]) {
            for lane in 0..LANES {
                pull[lane] += coupling * changes[lane];
            }
        }
        let (ease, operands) =
            (couplings[0].recip(), descent.target.row(input).iter().zip(descent.scales.row(descent.groups[input])));
        pulls[index] = pull;
        for ((slot, error), (target, scale)) in pulls[index].iter_mut().zip(errors).zip(operands) {
            let moved = codes.nearest((target + *error - *slot * ease) / scale) * scale - target;
            (*slot, *error) = (moved - *error, moved);
        }
    }
}

pub(super) fn encode(cpu: &Cpu, values: View<Cpu>, scales: View<Cpu>, format: Format) -> Vec<u8> {
    let (width, mut codes) = (format.block(values.columns)[1], vec![0; format.code_bytes(values.rows, values.columns)]);
    codes.par_chunks_mut(format.code_bytes(1, values.columns)).enumerate().for_each(|(row, codes)| {
        cpu.simd.dispatch(
            #[inline(always)]
            || {
                let groups = codes.chunks_mut(format.code_bytes(1, width)).zip(values.row(row).chunks(width));
                for ((codes, values), scale) in groups.zip(scales.row(row)) {
                    pack(format, values, scale.recip(), codes);
                }
            },
        );
    });
    codes
}

/// The codes of values that share a scale.
#[inline(always)]
fn pack(format: Format, values: &[f32], inverse: f32, codes: &mut [u8]) {
    let mut nibbles = [0; MX_GROUP];
    let slots = if format == Format::Mxfp4 { &mut nibbles } else { &mut *codes };
    for (slot, value) in slots.iter_mut().zip(values) {
        *slot = format.codes().exact_code(format.codes().nearest(value * inverse));
    }
    if format == Format::Mxfp4 {
        codes.iter_mut().zip(nibbles.as_chunks().0).for_each(|(pair, [low, high])| *pair = low | high << 4);
    }
}
