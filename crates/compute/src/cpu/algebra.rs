//! The dense linear algebra of calibration: sums of outer products, transposes, and the Cholesky factorization.

use std::ops::Range;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::{Cpu, multiply, zeros};
use crate::{Matrix, View, tiles};

/// The most rows or columns in one task of a product or a solve.
const TILE: usize = 384;
/// The rows that one step of the Cholesky factorization finishes.
const PANEL_ROWS: usize = 128;
/// The columns of a panel in one task.
const PANEL_TASK_COLUMNS: usize = 2 * PANEL_ROWS;
/// A square of this side stays in the L1 cache while it is transposed.
const TRANSPOSE_TILE: usize = 32;
/// The f32 values in the widest SIMD vector.
const VECTOR_VALUES: usize = 16;

/// Which entries of a product are computed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Region {
    Whole,
    UpperTriangle,
}

/// A tile size that cuts `count` evenly, in whole vectors, into one tile or an even number of them.
pub(super) fn even_tile(count: usize, largest: usize) -> usize {
    let fewest_tiles = count.div_ceil(largest);
    let tile_count = if fewest_tiles > 1 { fewest_tiles.next_multiple_of(2) } else { 1 };
    count.div_ceil(tile_count).next_multiple_of(VECTOR_VALUES).max(VECTOR_VALUES)
}

/// Cuts a matrix into stripes of columns.
pub(super) fn stripes(mut rest: MatMut<'_, f32>, width: usize) -> Vec<(Range<usize>, MatMut<'_, f32>)> {
    let mut stripes = Vec::new();
    for columns in tiles(0..rest.ncols(), width) {
        let (stripe, remaining) = rest.split_at_col_mut(columns.len());
        rest = remaining;
        stripes.push((columns, stripe));
    }
    stripes
}

/// Adds `factor * left^T * right` to a region of `into`.
pub(super) fn cross(into: &mut Matrix<Cpu>, left: View<Cpu>, right: View<Cpu>, factor: f32, region: Region) {
    assert_eq!(into.rows, left.columns);
    assert_eq!(into.columns, right.columns);
    assert_eq!(left.rows, right.rows);
    let height = even_tile(into.rows, TILE);
    let width = even_tile(into.columns, TILE);
    let mut tasks = Vec::new();
    for (columns, stripe) in stripes(into.faer(), width) {
        for (rows, transposed_tile) in stripes(stripe.transpose_mut(), height) {
            if region == Region::Whole || rows.start <= columns.start {
                tasks.push((rows, columns.clone(), transposed_tile.transpose_mut()));
            }
        }
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(rows, columns, tile)| {
        let left_part = left.columns(rows.start, rows.len()).faer().transpose();
        let right_part = right.columns(columns.start, columns.len()).faer();
        if region == Region::UpperTriangle && rows == columns {
            let upper = BlockStructure::TriangularUpper;
            let whole = BlockStructure::Rectangular;
            triangular::matmul(tile, upper, Accum::Add, left_part, whole, right_part, whole, factor, Par::Seq);
        } else {
            multiply(tile, Accum::Add, left_part, right_part, factor);
        }
    });
}

pub(super) fn transpose(from: View<Cpu>) -> Matrix<Cpu> {
    let mut transposed = zeros(from.columns, from.rows);
    transposed.buffer.par_chunks_mut(TRANSPOSE_TILE * from.rows).enumerate().for_each(|(stripe, output)| {
        let first_column = stripe * TRANSPOSE_TILE;
        for rows in tiles(0..from.rows, TRANSPOSE_TILE) {
            let mut square = [[0.0; TRANSPOSE_TILE]; TRANSPOSE_TILE];
            for (row, slots) in rows.clone().zip(&mut square) {
                for (slot, value) in slots.iter_mut().zip(&from.row(row)[first_column..]) {
                    *slot = *value;
                }
            }
            for (column, output_row) in output.chunks_mut(from.rows).enumerate() {
                for (value, square_row) in output_row[rows.clone()].iter_mut().zip(&square) {
                    *value = square_row[column];
                }
            }
        }
    });
    transposed
}

pub(super) fn mirror(cpu: &Cpu, matrix: &mut Matrix<Cpu>) {
    let transposed = transpose(matrix.view());
    cpu.each_row(matrix, |row, values| values[..row].copy_from_slice(&transposed.view().row(row)[..row]));
}

/// A blocked Cholesky factorization. For each panel of rows, it subtracts the contribution of the finished rows above,
/// factors the block on the diagonal, and solves for the rest.
pub(super) fn factor(cpu: &Cpu, matrix: &mut Matrix<Cpu>) -> bool {
    let size = matrix.rows;
    let mut whole = matrix.faer();
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(PANEL_ROWS, Par::Seq, Default::default()));
    for rows in tiles(0..size, PANEL_ROWS) {
        let (_, above, _, below) = whole.rb_mut().split_at_mut(rows.start, rows.start);
        let above = above.rb();
        let subtract_above = |tile: MatMut<f32>, first_column: usize| {
            let left = above.subcols(0, rows.len()).transpose();
            let right = above.subcols(first_column, tile.ncols());
            multiply(tile, Accum::Add, left, right, -1.0);
        };
        let panel = below.subrows_mut(0, rows.len());
        let (mut diagonal_block, rest) = panel.split_at_col_mut(rows.len());
        subtract_above(diagonal_block.rb_mut(), 0);
        let lower = diagonal_block.rb_mut().transpose_mut();
        let stack = MemStack::new(&mut scratch);
        if cholesky_in_place(lower, Default::default(), Par::Seq, stack, Default::default()).is_err() {
            return false;
        }
        stripes(rest, PANEL_TASK_COLUMNS).into_par_iter().for_each(|(columns, mut tile)| {
            subtract_above(tile.rb_mut(), rows.len() + columns.start);
            solve_lower_triangular_in_place(diagonal_block.rb().transpose(), tile, Par::Seq);
        });
    }
    cpu.each_row(matrix, |row, values| values[..row].fill(0.0));
    matrix.buffer.iter().step_by(size + 1).all(|pivot| pivot.is_normal())
}

pub(super) fn solve(factor: MatRef<f32>, columns: &mut Matrix<Cpu>) {
    let width = even_tile(columns.columns, TILE);
    stripes(columns.faer(), width).into_par_iter().with_max_len(1).for_each(|(_, mut stripe)| {
        let mut packed = stripe.to_owned();
        solve_lower_triangular_in_place(factor.transpose(), packed.as_mut(), Par::Seq);
        solve_upper_triangular_in_place(factor, packed.as_mut(), Par::Seq);
        stripe.copy_from(packed);
    });
}
