//! GPTQ on a weight that is held `[in, out]`, so that vectors run across independent outputs.
//!
//! The first pass rounds the inputs from the last to the first, and propagates each rounding error through the
//! Hessian's Cholesky factor. Each sweep after it rounds them again, given the errors of all others, through the
//! Hessian itself. `coupling` is whichever of the two matrices a pass uses.

use std::ops::Range;

use faer::{Accum, MatMut, MatRef};
use narrowcast_codec::Grid;
use rayon::prelude::*;

use super::algebra::{even_tile, stripes};
use super::{Cpu, math, multiply};
use crate::{GptqProblem, Matrix, View, tiles};

/// The most outputs in a task.
const TASK_OUTPUTS: usize = 128;
/// GPTQ's block size: the inputs that are rounded between two matrix products.
const BLOCK_SIZE: usize = 64;

/// One input's value for each output of a task.
type Row = [f32; TASK_OUTPUTS];

pub(super) fn gptq(cpu: &Cpu, problem: &GptqProblem<Cpu>) -> Matrix<Cpu> {
    let inputs = problem.hessian.columns;
    let count = problem.target.rows / inputs;
    let mut rounded = cpu.matrix(problem.target.rows, problem.target.columns);
    let mut tasks = Vec::new();
    for (index, member) in rounded.members(inputs).enumerate() {
        for (outputs, stripe) in stripes(member, even_tile(problem.target.columns, TASK_OUTPUTS)) {
            let part = GptqProblem {
                target: problem.target.member(index, count).columns(outputs.start, outputs.len()),
                hessian: problem.hessian.member(index, count),
                factor: problem.factor.member(index, count),
                scales: problem.scales.columns(outputs.start, outputs.len()),
                groups: &problem.groups[index * inputs..][..inputs],
                ..*problem
            };
            tasks.push((part, stripe));
        }
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(part, stripe)| round_stripe(cpu, &part, stripe));
    rounded
}

/// Solves the problem of one weight of at most [`TASK_OUTPUTS`] outputs.
fn round_stripe(cpu: &Cpu, problem: &GptqProblem<Cpu>, mut rounded: MatMut<f32>) {
    let inputs = problem.target.rows;
    let outputs = problem.target.columns;
    // An error is the rounded value less the target, and zero until its input is rounded.
    let mut errors = vec![[0.0; TASK_OUTPUTS]; inputs];
    let mut propagated = vec![[0.0; TASK_OUTPUTS]; BLOCK_SIZE];
    let blocks = Vec::from_iter(tiles(0..inputs, BLOCK_SIZE));
    for pass in 0..=problem.sweeps {
        let coupling = if pass == 0 { problem.factor } else { problem.hessian };
        for block in blocks.iter().rev() {
            let rounded_inputs = if pass == 0 { block.end..inputs } else { 0..inputs };
            propagate(coupling, block, rounded_inputs, &errors, outputs, &mut propagated);
            cpu.vectorized(
                #[inline(always)]
                || {
                    let grid = problem.format.spec().grid;
                    let block_errors = &mut errors[block.clone()];
                    round_block(grid, problem, coupling, block.start, &mut propagated[..block.len()], block_errors);
                },
            );
        }
    }
    for (input, row) in errors.iter_mut().enumerate() {
        math::add_scaled(row, problem.target.row(input), 1.0);
    }
    rounded.copy_from(matrix_of(&errors).subcols(0, outputs));
}

/// For each input of `block`, sums the errors of the inputs `sources`, weighted by its row of `coupling`.
fn propagate(
    coupling: View<Cpu>,
    block: &Range<usize>,
    sources: Range<usize>,
    errors: &[Row],
    outputs: usize,
    propagated: &mut [Row],
) {
    let sums = MatMut::from_row_major_slice_mut(propagated.as_flattened_mut(), BLOCK_SIZE, TASK_OUTPUTS);
    let weights = coupling.faer().submatrix(block.start, sources.start, block.len(), sources.len());
    let source_errors = matrix_of(errors).submatrix(sources.start, 0, sources.len(), outputs);
    multiply(sums.submatrix_mut(0, 0, block.len(), outputs), Accum::Replace, weights, source_errors, 1.0);
}

fn matrix_of(rows: &[Row]) -> MatRef<'_, f32> {
    MatRef::from_row_major_slice(rows.as_flattened(), rows.len(), TASK_OUTPUTS)
}

/// Rounds a block's inputs from the last to the first. Once an input is rounded, its row of `propagated` holds the
/// change in its error, for the rest of the block to take in.
#[inline(always)]
fn round_block(
    grid: Grid,
    problem: &GptqProblem<Cpu>,
    coupling: View<Cpu>,
    first_input: usize,
    propagated: &mut [Row],
    errors: &mut [Row],
) {
    for (index, input_errors) in errors.iter_mut().enumerate().rev() {
        let input = first_input + index;
        let from_diagonal = &coupling.row(input)[input..];
        let mut sums = propagated[index];
        for (changes, weight) in propagated[index + 1..].iter().zip(&from_diagonal[1..]) {
            for output in 0..TASK_OUTPUTS {
                sums[output] += weight * changes[output];
            }
        }
        let inverse_diagonal = from_diagonal[0].recip();
        let targets_and_scales = problem.target.row(input).iter().zip(problem.scales.row(problem.groups[input]));
        propagated[index] = sums;
        for ((slot, error), (target, scale)) in propagated[index].iter_mut().zip(input_errors).zip(targets_and_scales) {
            let optimum = target + *error - *slot * inverse_diagonal;
            let new_error = grid.nearest(optimum / scale) * scale - target;
            *slot = new_error - *error;
            *error = new_error;
        }
    }
}
