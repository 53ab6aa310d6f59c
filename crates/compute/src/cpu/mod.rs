//! The backend on faer and rayon. It cuts work into tiles of fixed sizes and gives each to one thread
//! of the current pool, so the thread count changes no bit.

mod algebra;
mod attention;
mod backend;
mod delta;
mod encode;
mod gptq;
mod linear;
mod logits;
mod math;
mod pointwise;
mod route;
mod scales;

use std::convert::Infallible;

use faer::{MatMut, MatRef};
use narrowcast_codec::Kernels;
use rayon::prelude::*;

use crate::{BackendTypes, Matrix, View};

/// Values that are worth a task of their own.
const TASK_VALUES: usize = 1 << 15;

/// The backend that runs on the host's cores.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    kernels: Kernels,
    simd: pulp::Arch,
}

impl BackendTypes for Cpu {
    type Buffer = Vec<f32>;
    /// Weights are already in the host's memory, so none is ever staged.
    type Staged = Infallible;
}

impl Cpu {
    /// Decodes weights with `kernels`.
    pub fn new(kernels: Kernels) -> Self {
        Self { kernels, simd: pulp::Arch::new() }
    }

    /// Runs `work` on each row, compiled for this CPU's vectors. It must be `#[inline(always)]`.
    fn each_row(&self, matrix: &mut Matrix<Self>, work: impl Fn(usize, &mut [f32]) + Sync) {
        let columns = matrix.columns;
        let task_rows = TASK_VALUES.div_ceil(columns);
        matrix.buffer.par_chunks_mut(task_rows * columns).enumerate().for_each(|(task, rows)| {
            self.simd.dispatch(
                #[inline(always)]
                || {
                    for (index, row) in rows.chunks_mut(columns).enumerate() {
                        work(task * task_rows + index, row);
                    }
                },
            );
        });
    }

    /// A new matrix, which `work` fills as in [`Self::each_row`].
    fn build(&self, rows: usize, columns: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Matrix<Self> {
        let mut matrix = zeros(rows, columns);
        self.each_row(&mut matrix, work);
        matrix
    }

    /// One result for each row, as in [`Self::each_row`].
    fn map_rows<T: Send>(&self, rows: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let vectorized = |row| {
            self.simd.dispatch(
                #[inline(always)]
                || work(row),
            )
        };
        (0..rows).into_par_iter().map(vectorized).collect()
    }
}

fn zeros(rows: usize, columns: usize) -> Matrix<Cpu> {
    Matrix { buffer: vec![0.0; rows * columns], rows, columns }
}

/// Sets `into` to `factor * left * right`, or adds that to it, on this thread alone.
fn multiply(into: MatMut<f32>, mode: faer::Accum, left: MatRef<f32>, right: MatRef<f32>, factor: f32) {
    faer::linalg::matmul::matmul(into, mode, left, right, factor, faer::Par::Seq);
}

impl Matrix<Cpu> {
    fn faer(&mut self) -> MatMut<'_, f32> {
        MatMut::from_row_major_slice_mut(&mut self.buffer, self.rows, self.columns)
    }
}

impl<'a> View<'a, Cpu> {
    #[inline(always)]
    fn row(self, row: usize) -> &'a [f32] {
        &self.buffer[self.offset + row * self.stride..][..self.columns]
    }

    fn faer(self) -> MatRef<'a, f32> {
        MatRef::from_row_major_slice_with_stride(&self.buffer[self.offset..], self.rows, self.columns, self.stride)
    }
}
