//! Sums, products and transposes on stacks of matrices.

use narrowcast_compute::{Precision, tiles};

use super::arguments::WARP;
use crate::blas::{DeviceView, Gemm};
use crate::driver::{Queue, Result};

/// Columns are summed in runs of this many rows, and then across the runs.
const COLUMN_SUM_ROWS: usize = 128;
/// cuBLAS has no batched symmetric product. Stripes of this height skip most of a large matrix's lower triangle.
const GRAM_STRIPE: usize = 2048;

/// The columns that the kernel `row_sums` writes.
pub(super) const SQUARES: usize = 0;
/// The sum of squares of a row's difference from another.
pub(super) const SQUARED_ERROR: usize = 1;
pub(super) const PEAK: usize = 2;
pub(super) const ROW_SUMS: usize = 3;

/// A temporary with the [`ROW_SUMS`] of each row.
pub(super) fn row_sums(queue: &mut Queue, from: DeviceView, other: DeviceView) -> Result<DeviceView> {
    let sums = queue.temporary_matrix(from.rows, ROW_SUMS)?;
    queue.launch("row_sums", WARP * from.rows, &[&sums, &from, &other])?;
    Ok(sums)
}

pub(super) fn add_column_squares(queue: &mut Queue, to: DeviceView, from: DeviceView, count: usize) -> Result<()> {
    let height = from.rows / count;
    let runs = height.div_ceil(COLUMN_SUM_ROWS);
    let run_sums = queue.temporary_matrix(count * runs, from.columns)?;
    queue.launch("column_squares", run_sums.values(), &[&run_sums, &from, &height, &COLUMN_SUM_ROWS])?;
    queue.launch("add_runs", count * from.columns, &[&to, &run_sums, &runs])
}

/// `to` is a stack whose members have `height` rows.
pub(super) fn transpose(
    queue: &mut Queue,
    to: DeviceView,
    from: DeviceView,
    height: usize,
    lower_only: bool,
) -> Result<()> {
    // Each block of threads writes a tile of this shape.
    const TILE_ROWS: usize = 8;
    const TILE_COLUMNS: usize = 32;
    let threads = to.rows.next_multiple_of(TILE_ROWS) * to.columns.next_multiple_of(TILE_COLUMNS);
    queue.launch("transpose", threads, &[&to, &from, &height, &lower_only])
}

pub(super) fn cross(
    queue: &mut Queue,
    to: DeviceView,
    [left, right]: [DeviceView; 2],
    count: usize,
    factor: f32,
    precision: Precision,
) -> Result<()> {
    let depth = right.rows / count;
    let left_step = if left.rows == right.rows { depth } else { 0 };
    let product = Gemm::new(
        to.rows(0..left.columns).plain().every_rows(left.columns),
        left.rows(0..depth).transposed().every_rows(left_step),
        right.rows(0..depth).plain().every_rows(depth),
    );
    queue.multiply(Gemm { alpha: factor, beta: 1.0, batches: count, ..product }, precision)
}

pub(super) fn gram(
    queue: &mut Queue,
    to: DeviceView,
    rows: DeviceView,
    count: usize,
    tile_values: usize,
    precision: Precision,
) -> Result<()> {
    let size = rows.columns;
    let first = rows.member(0, count);
    for stripe in tiles(0..size, GRAM_STRIPE.min(tile_values.isqrt())) {
        let from_diagonal = size - stripe.start;
        let product = Gemm::new(
            to.rows(stripe.clone()).columns(stripe.start, from_diagonal).plain().every_rows(size),
            first.columns(stripe.start, stripe.len()).transposed().every_rows(first.rows),
            first.columns(stripe.start, from_diagonal).plain().every_rows(first.rows),
        );
        queue.multiply(Gemm { beta: 1.0, batches: count, ..product }, precision)?;
    }
    Ok(())
}
