//! The backend on faer and rayon. It cuts work into tiles of fixed sizes and gives each to one thread
//! of the current pool, so the thread count changes no bit.

mod algebra;
mod attention;
mod delta;
mod gptq;
mod linear;
mod logits;
mod math;
mod pointwise;
mod route;

use std::convert::Infallible;

use faer::{MatMut, MatRef};
use narrowcast_codec::{Format, Kernels, Rounding, ScaleRule, Stored};
use rayon::prelude::*;

use crate::{
    AttentionOperands, Axis, Backend, DeltaRuleOperands, DeviceMemory, Error, Gate, GptqProblem, LogitSums, Matrix,
    Normalization, Product, Rotation, RouterOperands, Routes, View, positions, tiles,
};

/// Values that are worth a task of their own.
const TASK_VALUES: usize = 1 << 15;

/// This machine's cores.
#[derive(Clone, Copy, Debug)]
pub struct Cpu {
    kernels: Kernels,
    simd: pulp::Arch,
}

impl Cpu {
    /// Decodes weights with `kernels`.
    pub fn new(kernels: Kernels) -> Self {
        Self { kernels, simd: pulp::Arch::new() }
    }

    /// Runs `work` on each row, compiled for this CPU's vectors. It must be `#[inline(always)]`.
    fn each_row(&self, matrix: &mut Matrix<Self>, work: impl Fn(usize, &mut [f32]) + Sync) {
        let columns = matrix.columns;
        let height = TASK_VALUES.div_ceil(matrix.columns);
        matrix.buffer.par_chunks_mut(height * columns).enumerate().for_each(|(task, rows)| {
            self.simd.dispatch(
                #[inline(always)]
                || {
                    for (index, row) in rows.chunks_mut(columns).enumerate() {
                        work(task * height + index, row);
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
        let row = |row| {
            self.simd.dispatch(
                #[inline(always)]
                || work(row),
            )
        };
        (0..rows).into_par_iter().map(row).collect()
    }
}

fn zeros(rows: usize, columns: usize) -> Matrix<Cpu> {
    Matrix { buffer: vec![0.0; rows * columns], rows, columns }
}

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

impl Backend for Cpu {
    type Buffer = Vec<f32>;

    type Staged = Infallible;

    const BATCH_TOKENS: usize = 2048;

    fn device_memory(&self) -> Option<DeviceMemory> {
        None
    }

    fn stage(&self, _: &Stored) -> Result<Option<Infallible>, Error> {
        Ok(None)
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix<Self>, Error> {
        Ok(zeros(rows, columns))
    }

    fn upload(&self, values: Vec<f32>, columns: usize) -> Result<Matrix<Self>, Error> {
        Ok(Matrix { rows: values.len() / columns, buffer: values, columns })
    }

    fn download(&self, from: View<Self>) -> Result<Vec<f32>, Error> {
        Ok(self.splice(&[from])?.buffer)
    }

    fn decode(&self, stored: &Stored) -> Result<Matrix<Self>, Error> {
        let mut matrix = zeros(stored.rows.len(), stored.columns);
        let height = TASK_VALUES.div_ceil(stored.columns).next_multiple_of(32);
        matrix.buffer.par_chunks_mut(height * stored.columns).enumerate().for_each(|(task, values)| {
            let first = stored.rows.start + task * height;
            stored.decode(self.kernels, first..first + values.len() / stored.columns, values);
        });
        Ok(matrix)
    }

    fn splice(&self, parts: &[View<Self>]) -> Result<Matrix<Self>, Error> {
        Ok(self.build(parts[0].rows, parts.iter().map(|part| part.columns).sum(), |row, mut rest| {
            for part in parts {
                rest.split_off_mut(..part.columns).expect("the row has room").copy_from_slice(part.row(row));
            }
        }))
    }

    fn linear(&self, input: View<Self>, products: &[Product<Self>], output: &mut Matrix<Self>) -> Result<(), Error> {
        linear::linear(self, input, products, output);
        Ok(())
    }

    fn round(&self, input: View<Self>, rounding: Rounding) -> Result<Matrix<Self>, Error> {
        Ok(pointwise::round(self, input, rounding))
    }

    fn normalize(&self, input: View<Self>, norm: &Normalization<Self>) -> Result<Matrix<Self>, Error> {
        Ok(pointwise::normalize(self, input, norm))
    }

    fn rotate(&self, heads: &mut Matrix<Self>, sequences: &[usize], rotation: &Rotation) -> Result<(), Error> {
        pointwise::rotate(self, heads, sequences, rotation);
        Ok(())
    }

    fn attend(&self, sequences: &[usize], attention: &AttentionOperands<Self>) -> Result<Matrix<Self>, Error> {
        Ok(attention::attend(self, sequences, attention))
    }

    fn convolve(&self, input: View<Self>, sequences: &[usize], taps: View<Self>) -> Result<Matrix<Self>, Error> {
        Ok(delta::convolve(self, input, sequences, taps))
    }

    fn delta_rule(&self, sequences: &[usize], rule: &DeltaRuleOperands<Self>) -> Result<Matrix<Self>, Error> {
        Ok(delta::delta_rule(self, sequences, rule))
    }

    fn gate(&self, kind: Gate, gates: View<Self>, values: View<Self>) -> Result<Matrix<Self>, Error> {
        Ok(pointwise::gate(self, kind, gates, values))
    }

    fn clamped_gate(&self, pairs: View<Self>, alpha: f32, limit: f32) -> Result<Matrix<Self>, Error> {
        Ok(pointwise::clamped_gate(self, pairs, alpha, limit))
    }

    fn scale(&self, values: &mut Matrix<Self>, factor: f32, cap: Option<f32>) -> Result<(), Error> {
        self.each_row(
            values,
            #[inline(always)]
            |_, row| {
                row.iter_mut().for_each(|value| *value *= factor);
                math::soft_cap(row, cap);
            },
        );
        Ok(())
    }

    fn route(&self, logits: View<Self>, router: &RouterOperands<Self>) -> Result<Routes, Error> {
        let routes = self.map_rows(logits.rows, |row| route::route(logits.row(row), router));
        let (experts, weights) = routes.into_iter().flatten().unzip();
        Ok(Routes { chosen: router.chosen, experts, weights })
    }

    fn gather(&self, from: View<Self>, rows: &[usize]) -> Result<Matrix<Self>, Error> {
        Ok(self.build(rows.len(), from.columns, |index, row| row.copy_from_slice(from.row(rows[index]))))
    }

    fn scatter_add(
        &self,
        to: &mut Matrix<Self>,
        from: View<Self>,
        rows: &[usize],
        factors: &[f32],
    ) -> Result<(), Error> {
        pointwise::scatter_add(self, to, from, rows, factors);
        Ok(())
    }

    fn distances(&self, reference: View<Self>, other: View<Self>) -> Result<Vec<f32>, Error> {
        Ok(self.map_rows(
            reference.rows,
            #[inline(always)]
            |row| {
                let reference = reference.row(row);
                let other = other.row(row);
                let error = math::sum(reference, other, |left, right| (left - right) * (left - right));
                if error == 0.0 { 0.0 } else { (error / math::dot(reference, reference)).sqrt() }
            },
        ))
    }

    fn compare_logits(&self, logits: [View<Self>; 2], targets: &[Option<usize>]) -> Result<Vec<LogitSums>, Error> {
        Ok(self.map_rows(
            targets.len(),
            #[inline(always)]
            |row| logits::compare([logits[0].row(row), logits[1].row(row)], targets[row]),
        ))
    }

    fn place(&self, to: &mut Matrix<Self>, first: usize, from: View<Self>) -> Result<(), Error> {
        let rows = to.buffer[first * to.columns..][..from.rows * to.columns].par_chunks_mut(to.columns);
        rows.enumerate()
            .with_min_len(TASK_VALUES.div_ceil(to.columns))
            .for_each(|(row, values)| values.copy_from_slice(from.row(row)));
        Ok(())
    }

    fn transpose(&self, from: View<Self>) -> Result<Matrix<Self>, Error> {
        Ok(algebra::transpose(from))
    }

    fn rescale(&self, matrix: &mut Matrix<Self>, axis: Axis, factors: &[f32]) -> Result<(), Error> {
        pointwise::rescale(self, matrix, axis, factors);
        Ok(())
    }

    fn squares(&self, from: View<Self>, axis: Axis) -> Result<Vec<f32>, Error> {
        Ok(pointwise::squares(self, from, axis))
    }

    fn peak(&self, from: View<Self>) -> Result<f32, Error> {
        let of_row = |row| from.row(row).iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        Ok(f32::from_bits(self.map_rows(from.rows, of_row).into_iter().max().unwrap_or(0)))
    }

    fn cross(&self, to: &mut Matrix<Self>, left: View<Self>, right: View<Self>, factor: f32) -> Result<(), Error> {
        algebra::cross(to, [left, right], factor, false);
        Ok(())
    }

    fn gram(&self, to: &mut Matrix<Self>, rows: View<Self>) -> Result<(), Error> {
        algebra::cross(to, [rows; 2], 1.0, true);
        Ok(())
    }

    fn mirror(&self, square: &mut Matrix<Self>) -> Result<(), Error> {
        algebra::mirror(self, square);
        Ok(())
    }

    fn add_diagonal(&self, square: &mut Matrix<Self>, values: &[f32]) -> Result<(), Error> {
        square.buffer.iter_mut().step_by(square.columns + 1).zip(values).for_each(|(entry, value)| *entry += value);
        Ok(())
    }

    fn factor(&self, square: &mut Matrix<Self>) -> Result<bool, Error> {
        Ok(algebra::factor(self, square))
    }

    fn solve(&self, factor: View<Self>, columns: &mut Matrix<Self>) -> Result<(), Error> {
        algebra::solve(factor.faer(), columns);
        Ok(())
    }

    fn choose_scales(
        &self,
        weight: View<Self>,
        importance: &[f32],
        format: Format,
        rule: ScaleRule,
    ) -> Result<Matrix<Self>, Error> {
        Ok(gptq::choose_scales(self, weight, importance, format, rule))
    }

    fn gptq(&self, problem: &GptqProblem<Self>) -> Result<Matrix<Self>, Error> {
        Ok(gptq::gptq(self, problem))
    }

    fn encode(&self, values: View<Self>, scales: View<Self>, format: Format) -> Result<Vec<u8>, Error> {
        Ok(gptq::encode(self, values, scales, format))
    }
}
