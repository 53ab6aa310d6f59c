//! The dense linear algebra of calibration: sums of outer products, transposes, and the Cholesky factorization.

use std::ops::Range;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::bf16::{Depth, KERNEL_COLUMNS};
use super::{Cpu, multiply};
use crate::{Matrix, View, tiles};

/// The most rows or columns in one task of a product or a solve.
const TILE: usize = 384;
/// A task in BF16 takes so many of its columns at a time, which leaves little below the diagonal.
const BF16_TILE_COLUMNS: usize = 2 * KERNEL_COLUMNS;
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

/// Adds `factor * left^T * right` to a region of `into`. For the upper triangle, the two operands are the same.
pub(super) fn cross(cpu: &Cpu, into: MatMut<f32>, [left, right]: [View<Cpu>; 2], factor: f32, region: Region) {
    assert_eq!([into.nrows(), into.ncols(), left.rows], [left.columns, right.columns, right.rows]);
    let pack = |operand| cpu.bf16.map(|bf16| bf16.pack(cpu, operand, Depth::DownColumns));
    let left_panels = pack(left);
    let right_panels = if region == Region::Whole { pack(right) } else { None };
    let height = even_tile(into.nrows(), TILE);
    let width = even_tile(into.ncols(), TILE);
    let mut tasks = Vec::new();
    for (columns, stripe) in stripes(into, width) {
        for (rows, transposed_tile) in stripes(stripe.transpose_mut(), height) {
            if region == Region::Whole || rows.start <= columns.start {
                tasks.push((rows, columns.clone(), transposed_tile.transpose_mut()));
            }
        }
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(rows, columns, mut tile)| {
        if let Some((bf16, left_panels)) = cpu.bf16.zip(left_panels.as_ref()) {
            let right_panels = right_panels.as_ref().unwrap_or(left_panels);
            for part in tiles(0..columns.len(), BF16_TILE_COLUMNS) {
                let part_columns = columns.start + part.start..columns.start + part.end;
                let last_row = if region == Region::Whole { rows.end } else { rows.end.min(part_columns.end) };
                let into = tile.rb_mut().submatrix_mut(0, part.start, last_row - rows.start, part.len());
                bf16.multiply(
                    into,
                    Accum::Add,
                    left_panels.lines(rows.start..last_row),
                    right_panels.lines(part_columns),
                    factor,
                );
            }
            return;
        }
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

pub(super) fn transpose(from: View<Cpu>, transposed: &mut [f32]) {
    transposed.par_chunks_mut(TRANSPOSE_TILE * from.rows).enumerate().for_each(|(stripe, output)| {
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
}

pub(super) fn mirror(cpu: &Cpu, squares: &mut Matrix<Cpu>) {
    let size = squares.columns;
    let transposed = transpose_stack(cpu, squares.view(), squares.rows / size);
    cpu.each_row(squares, |row, values| {
        values[..row % size].copy_from_slice(&transposed.view().row(row)[..row % size])
    });
}

pub(super) fn transpose_stack(cpu: &Cpu, from: View<Cpu>, count: usize) -> Matrix<Cpu> {
    let height = from.rows / count;
    let mut transposed = cpu.matrix(count * from.columns, height);
    for (index, values) in transposed.buffer.chunks_mut(height * from.columns).enumerate() {
        transpose(from.member(index, count), values);
    }
    transposed
}

pub(super) fn reorder(cpu: &Cpu, squares: View<Cpu>, order: &[usize], added: &[f32]) -> Matrix<Cpu> {
    let size = squares.columns;
    cpu.build(squares.rows, size, |row, values| {
        let first = row - row % size;
        let source = squares.row(first + order[row]);
        for (value, &column) in values.iter_mut().zip(&order[first..]) {
            *value = source[column];
        }
        values[row % size] += added[row];
    })
}

pub(super) fn factor_stack(cpu: &Cpu, squares: &mut Matrix<Cpu>) {
    let size = squares.columns;
    for mut square in squares.members(size) {
        if !factor(square.rb_mut()) {
            square.fill(f32::NAN);
        }
    }
    cpu.each_row(squares, |row, values| values[..row % size].fill(0.0));
}

/// A blocked Cholesky factorization. For each panel of rows, it subtracts the contribution of the finished rows above,
/// factors the block on the diagonal, and solves for the rest. False if the matrix is not positive definite.
fn factor(mut whole: MatMut<f32>) -> bool {
    let size = whole.nrows();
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
    true
}

pub(super) fn solve(factor: MatRef<f32>, columns: MatMut<f32>) {
    let width = even_tile(columns.ncols(), TILE);
    stripes(columns, width).into_par_iter().with_max_len(1).for_each(|(_, mut stripe)| {
        let mut packed = stripe.to_owned();
        solve_lower_triangular_in_place(factor.transpose(), packed.as_mut(), Par::Seq);
        solve_upper_triangular_in_place(factor, packed.as_mut(), Par::Seq);
        stripe.copy_from(packed);
    });
}
