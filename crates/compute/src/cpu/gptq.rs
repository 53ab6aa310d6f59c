//! Scales and codes for a matrix that is held `[in, out]`, so that vectors run across independent outputs.

use faer::{Accum, MatMut, MatRef};
use narrowcast_codec::{Codec, E2M1, Format, Grid, MX_GROUP, Packing, ScaleRule, fp8_scale};
use rayon::prelude::*;

use super::algebra::{even_tile, stripes};
use super::{Cpu, multiply, tiles};
use crate::{GptqProblem, Matrix, View};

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
    let [outputs, inputs] = format.group_shape(target.rows);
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
            match format.codec() {
                Codec::Fp8 => {
                    for block in scales.chunks_mut(outputs) {
                        block.fill(fp8_scale(block.iter().copied().fold(0.0, f32::max), rule));
                    }
                }
                Codec::Mxfp4 => least_error(target.rows(rows.clone()), &importance[rows], scales),
            }
        },
    )
}

/// With each peak at `m * 2^k`, replaces it by the best of `2^(k-3)`, `2^(k-2)` and `2^(k-1)`.
#[inline(always)]
fn least_error(group: View<Cpu>, importance: &[f32], peaks: &mut [f32]) {
    let binades = Vec::from_iter(peaks.iter().map(|peak| f32::from_bits(peak.max(LEAST_PEAK).to_bits() >> 23 << 23)));
    let mut least = vec![f32::INFINITY; peaks.len()];
    let mut costs = vec![0.0; peaks.len()];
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
                *scale = binade * share;
                *least = *cost;
            }
        }
    }
}

pub(super) fn gptq(cpu: &Cpu, problem: &GptqProblem<Cpu>) -> Matrix<Cpu> {
    let GptqProblem { target, hessian, factor, sweeps, .. } = *problem;
    let mut rounded = super::zeros(target.rows, target.columns);
    let tasks = stripes(rounded.faer(), even_tile(target.columns, LANES));
    tasks.into_par_iter().with_max_len(1).for_each(|(outputs, mut stripe)| {
        let [target, scales] = [target, problem.scales].map(|all| all.columns(outputs.start, outputs.len()));
        let problem = GptqProblem { target, scales, ..*problem };
        let mut errors = vec![[0.0; LANES]; target.rows];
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
                            problem.format.spec().grid,
                            &problem,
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
    grid: Grid,
    problem: &GptqProblem<Cpu>,
    coupling: View<Cpu>,
    first: usize,
    pulls: &mut [[f32; LANES]],
    errors: &mut [[f32; LANES]],
) {
    for (index, errors) in errors.iter_mut().enumerate().rev() {
        let input = first + index;
        let mut pull = pulls[index];
        let couplings = &coupling.row(input)[input..];
        for (changes, coupling) in pulls[index + 1..].iter().zip(&couplings[1..]) {
            for lane in 0..LANES {
                pull[lane] += coupling * changes[lane];
            }
        }
        let ease = couplings[0].recip();
        let operands = problem.target.row(input).iter().zip(problem.scales.row(problem.groups[input]));
        pulls[index] = pull;
        for ((slot, error), (target, scale)) in pulls[index].iter_mut().zip(errors).zip(operands) {
            let moved = grid.nearest((target + *error - *slot * ease) / scale) * scale - target;
            *slot = moved - *error;
            *error = moved;
        }
    }
}

pub(super) fn encode(cpu: &Cpu, values: View<Cpu>, scales: View<Cpu>, format: Format) -> Vec<u8> {
    let width = format.group_shape(values.columns)[1];
    let mut codes = vec![0; format.code_bytes(values.rows, values.columns)];
    let spec = format.spec();
    codes.par_chunks_mut(format.code_bytes(1, values.columns)).enumerate().for_each(|(row, codes)| {
        cpu.simd.dispatch(
            #[inline(always)]
            || {
                let groups = codes.chunks_mut(format.code_bytes(1, width)).zip(values.row(row).chunks(width));
                for ((codes, values), scale) in groups.zip(scales.row(row)) {
                    pack(spec.packing, spec.grid, values, scale.recip(), codes);
                }
            },
        );
    });
    codes
}

/// The codes of values that share a scale.
#[inline(always)]
fn pack(packing: Packing, grid: Grid, values: &[f32], inverse: f32, codes: &mut [u8]) {
    match packing {
        Packing::Bytes => write_codes(grid, values, inverse, codes),
        Packing::Nibbles => {
            // Codes are found a vector's worth at a time, and only then paired.
            const CHUNK: usize = 32;
            for (values, pairs) in values.chunks(CHUNK).zip(codes.chunks_mut(CHUNK / 2)) {
                let mut nibbles = [0; CHUNK];
                write_codes(grid, values, inverse, &mut nibbles);
                pairs.iter_mut().zip(nibbles.as_chunks().0).for_each(|(pair, [low, high])| *pair = low | high << 4);
            }
        }
    }
}

#[inline(always)]
fn write_codes(grid: Grid, values: &[f32], inverse: f32, codes: &mut [u8]) {
    for (code, value) in codes.iter_mut().zip(values) {
        *code = grid.exact_code(grid.nearest(value * inverse));
    }
}
