//! The backend on faer and rayon. It cuts work into tiles of fixed sizes and gives each to one thread
//! of the current pool, so the thread count changes no bit.

mod algebra;
mod attention;
mod backend;
mod bf16;
mod blocks;
mod buffer;
mod encode;
mod gptq;
mod hyper;
mod linear;
mod logits;
mod math;
mod pointwise;
mod pool;
mod recurrent;
mod route;
mod scales;

use std::sync::Arc;

use faer::{MatMut, MatRef};
use narrowcast_codec::Kernels;
use rayon::prelude::*;

use self::bf16::Bf16Products;
use self::buffer::{Buffer, Recycler};
use crate::{BackendTypes, Matrix, View};

/// Values that are worth a task of their own.
const TASK_VALUES: usize = 1 << 15;

/// The backend that runs on the host's cores.
#[derive(Clone)]
pub struct Cpu {
    kernels: Kernels,
    simd: pulp::Arch,
    /// Set if products round their operands to BF16.
    bf16: Option<Bf16Products>,
    recycler: Arc<Recycler>,
}

impl BackendTypes for Cpu {
    type Buffer = Buffer;
    type Staged = linear::Staged;
    /// Its words hold two values each where rows are BF16.
    type Block = Vec<f32>;
}

impl Cpu {
    /// The most that the memory of freed matrices takes, which it keeps for the next ones.
    pub const RECYCLED_BYTES: usize = buffer::RECYCLED_BYTES;

    /// Decodes weights with `kernels`.
    pub fn new(kernels: Kernels) -> Self {
        Self { kernels, simd: pulp::Arch::new(), bf16: None, recycler: Arc::default() }
    }

    /// Runs `work` compiled for this CPU's vectors. It must be `#[inline(always)]`. The bound matters: a closure that is
    /// not declared `FnOnce` is called through a shim, which stays out of line and so gets no vector instructions.
    #[inline(always)]
    fn vectorized<T>(&self, work: impl FnOnce() -> T) -> T {
        self.simd.dispatch(work)
    }

    /// Runs `work` on each row, compiled for this CPU's vectors. It must be `#[inline(always)]`.
    fn each_row(&self, matrix: &mut Matrix<Self>, work: impl Fn(usize, &mut [f32]) + Sync) {
        let columns = matrix.columns;
        let task_rows = TASK_VALUES.div_ceil(columns);
        matrix.buffer.par_chunks_mut(task_rows * columns).enumerate().for_each(|(task, rows)| {
            self.vectorized(
                #[inline(always)]
                || {
                    for (index, row) in rows.chunks_mut(columns).enumerate() {
                        work(task * task_rows + index, row);
                    }
                },
            );
        });
    }

    /// A matrix with the values that some earlier one left.
    fn matrix(&self, rows: usize, columns: usize) -> Matrix<Self> {
        Matrix { buffer: self.recycler.take(rows * columns), rows, columns }
    }

    /// A new matrix, all of which `work` writes as in [`Self::each_row`].
    fn build(&self, rows: usize, columns: usize, work: impl Fn(usize, &mut [f32]) + Sync) -> Matrix<Self> {
        let mut matrix = self.matrix(rows, columns);
        self.each_row(&mut matrix, work);
        matrix
    }

    /// One result for each row, as in [`Self::each_row`].
    fn map_rows<T: Send>(&self, rows: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let vectorized = |row| {
            self.vectorized(
                #[inline(always)]
                || work(row),
            )
        };
        (0..rows).into_par_iter().map(vectorized).collect()
    }
}

/// Sets `into` to `factor * left * right`, or adds that to it, on this thread alone.
fn multiply(into: MatMut<f32>, mode: faer::Accum, left: MatRef<f32>, right: MatRef<f32>, factor: f32) {
    faer::linalg::matmul::matmul(into, mode, left, right, factor, faer::Par::Seq);
}

impl Matrix<Cpu> {
    /// The matrices of a stack in which each has so many rows.
    fn members(&mut self, height: usize) -> impl Iterator<Item = MatMut<'_, f32>> {
        let columns = self.columns;
        self.buffer
            .chunks_mut(height * columns)
            .map(move |values| MatMut::from_row_major_slice_mut(values, height, columns))
    }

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
