//! Sums of outer products, and Cholesky's method.

use std::ops::Range;

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::triangular::{self, BlockStructure};
use faer::linalg::triangular_solve::{solve_lower_triangular_in_place, solve_upper_triangular_in_place};
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, MatMut, MatRef, Par};
use rayon::prelude::*;

use super::{Cpu, multiply, tiles, zeros};
use crate::{Matrix, View};

const TILE: usize = 384;
const PANEL: usize = 128;
/// A square of this side stays in the first cache while it is turned.
const TURNED: usize = 32;

/// The size of tiles that cut `count` evenly, in whole vectors, and into an even number where that is several.
pub(super) fn even_tile(count: usize, most: usize) -> usize {
    let pieces = count.div_ceil(most);
    count.div_ceil(if pieces > 1 { pieces.next_multiple_of(2) } else { 1 }).next_multiple_of(16).max(16)
}

/// Cuts a matrix into stripes of columns.
pub(super) fn stripes(mut rest: MatMut<'_, f32>, width: usize) -> Vec<(Range<usize>, MatMut<'_, f32>)> {
    let mut stripes = Vec::new();
    for columns in tiles(0..rest.ncols(), width) {
        let stripe;
        (stripe, rest) = rest.split_at_col_mut(columns.len());
        stripes.push((columns, stripe));
    }
    stripes
}

/// With `upper`, only the upper triangle of `into` changes.
pub(super) fn cross(into: &mut Matrix<Cpu>, [left, right]: [View<Cpu>; 2], factor: f32, upper: bool) {
    assert_eq!([into.rows, into.columns, left.rows], [left.columns, right.columns, right.rows]);
    let [height, width] = [into.rows, into.columns].map(|count| even_tile(count, TILE));
    let mut tasks = Vec::new();
    for (columns, stripe) in stripes(into.faer(), width) {
        let wanted = stripes(stripe.transpose_mut(), height)
            .into_iter()
            .filter(|(rows, _)| !upper || rows.start <= columns.start);
        tasks.extend(wanted.map(|(rows, tile)| (rows, columns.clone(), tile.transpose_mut())));
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(rows, columns, tile)| {
        let left = left.columns(rows.start, rows.len()).faer().transpose();
        let right = right.columns(columns.start, columns.len()).faer();
        if upper && rows == columns {
            let half = BlockStructure::TriangularUpper;
            let whole = BlockStructure::Rectangular;
            triangular::matmul(tile, half, Accum::Add, left, whole, right, whole, factor, Par::Seq);
        } else {
            multiply(tile, Accum::Add, left, right, factor);
        }
    });
}

pub(super) fn transpose(from: View<Cpu>) -> Matrix<Cpu> {
    let mut turned = zeros(from.columns, from.rows);
    turned.buffer.par_chunks_mut(TURNED * from.rows).enumerate().for_each(|(stripe, values)| {
        for rows in tiles(0..from.rows, TURNED) {
            let mut square = [[0.0; TURNED]; TURNED];
            for (row, slots) in rows.clone().zip(&mut square) {
                slots.iter_mut().zip(&from.row(row)[stripe * TURNED..]).for_each(|(slot, value)| *slot = *value);
            }
            for (column, values) in values.chunks_mut(from.rows).enumerate() {
                values[rows.clone()].iter_mut().zip(&square).for_each(|(value, row)| *value = row[column]);
            }
        }
    });
    turned
}

pub(super) fn mirror(cpu: &Cpu, matrix: &mut Matrix<Cpu>) {
    let turned = transpose(matrix.view());
    cpu.each_row(matrix, |row, values| values[..row].copy_from_slice(&turned.view().row(row)[..row]));
}

/// Goes down in panels of rows, each of which takes off what the rows above it explain.
pub(super) fn factor(cpu: &Cpu, matrix: &mut Matrix<Cpu>) -> bool {
    let size = matrix.rows;
    let mut whole = matrix.faer();
    let mut room = MemBuffer::new(cholesky_in_place_scratch::<f32>(PANEL, Par::Seq, Default::default()));
    for rows in tiles(0..size, PANEL) {
        let (_, above, _, below) = whole.rb_mut().split_at_mut(rows.start, rows.start);
        let above = above.rb();
        let panel = below.subrows_mut(0, rows.len());
        let reduce = |tile: MatMut<f32>, first: usize| {
            let right = above.subcols(first, tile.ncols());
            multiply(tile, Accum::Add, above.subcols(0, rows.len()).transpose(), right, -1.0);
        };
        let (mut corner, rest) = panel.split_at_col_mut(rows.len());
        reduce(corner.rb_mut(), 0);
        let lower = corner.rb_mut().transpose_mut();
        let stack = MemStack::new(&mut room);
        if cholesky_in_place(lower, Default::default(), Par::Seq, stack, Default::default()).is_err() {
            return false;
        }
        stripes(rest, 2 * PANEL).into_par_iter().for_each(|(columns, mut tile)| {
            reduce(tile.rb_mut(), rows.len() + columns.start);
            solve_lower_triangular_in_place(corner.rb().transpose(), tile, Par::Seq);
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
