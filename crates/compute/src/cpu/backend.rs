//! The CPU's operations. Short ones are written here, and the others have modules of their own.

use std::ops::Range;

use narrowcast_codec::{Format, Rounding, Stored};
use rayon::prelude::*;

use super::algebra::{self, Region};
use super::bf16::Bf16Products;
use super::{
    Cpu, TASK_VALUES, attention, blocks, encode, gptq, hyper, linear, logits, math, pointwise, pool, recurrent, route,
    scales,
};
use crate::{
    AttentionOperands, Axis, Backend, BlockPlace, DeltaRuleOperands, DeviceProfile, Error, Gate, GptqProblem,
    HyperOperands, LogitSums, Matrix, Normalization, PoolingOperands, Precision, Product, Rotation, RouterOperands,
    RowFormat, RowPlace, StateSpaceOperands, View,
};

/// A task decodes a multiple of this many rows.
const DECODE_ROW_MULTIPLE: usize = 32;

impl Backend for Cpu {
    fn profile(&self) -> DeviceProfile {
        // Threads take experts one each, so stacking them would only push their matrices out of the cache.
        DeviceProfile { batch_tokens: 2048, step_bytes: 32 << 20, stacked_experts: 1, group_multiple: 1, memory: None }
    }

    fn with_precision(&self, precision: Precision) -> Self {
        Self { bf16: Bf16Products::detect().filter(|_| precision == Precision::Mixed), ..self.clone() }
    }

    fn stage(&self, stored: &Stored) -> Result<linear::Staged, Error> {
        Ok(linear::stage(self, stored))
    }

    fn zeros(&self, rows: usize, columns: usize) -> Result<Matrix<Self>, Error> {
        Ok(self.build(rows, columns, |_, row| row.fill(0.0)))
    }

    fn allocate(&self, rows: usize, columns: usize) -> Result<Matrix<Self>, Error> {
        Ok(self.matrix(rows, columns))
    }

    fn upload(&self, values: Vec<f32>, columns: usize) -> Result<Matrix<Self>, Error> {
        Ok(Matrix { rows: values.len() / columns, buffer: self.recycler.adopt(values), columns })
    }

    fn download(&self, from: View<Self>) -> Result<Vec<f32>, Error> {
        Ok(self.splice(&[from])?.buffer.into_values())
    }

    fn decode(&self, parts: &[Stored]) -> Result<Matrix<Self>, Error> {
        let columns = parts[0].columns;
        let mut matrix = self.matrix(parts.iter().map(|part| part.rows.len()).sum(), columns);
        let task_rows = TASK_VALUES.div_ceil(columns).next_multiple_of(DECODE_ROW_MULTIPLE);
        let mut rest = &mut matrix.buffer[..];
        for part in parts {
            let part_values =
                rest.split_off_mut(..part.rows.len() * columns).expect("the matrix is as tall as its parts");
            part_values.par_chunks_mut(task_rows * columns).enumerate().for_each(|(task, values)| {
                let first = part.rows.start + task * task_rows;
                part.decode(self.kernels, first..first + values.len() / columns, values);
            });
        }
        Ok(matrix)
    }

    fn splice(&self, parts: &[View<Self>]) -> Result<Matrix<Self>, Error> {
        let columns = parts.iter().map(|part| part.columns).sum();
        Ok(self.build(parts[0].rows, columns, |row, mut rest| {
            for part in parts {
                let slot = rest.split_off_mut(..part.columns).expect("the row is as wide as its parts");
                slot.copy_from_slice(part.row(row));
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

    fn convolve(
        &self,
        input: View<Self>,
        sequences: &[usize],
        taps: View<Self>,
        bias: Option<View<Self>>,
    ) -> Result<Matrix<Self>, Error> {
        Ok(recurrent::convolve(self, input, sequences, taps, bias))
    }

    fn delta_rule(&self, sequences: &[usize], rule: &DeltaRuleOperands<Self>) -> Result<Matrix<Self>, Error> {
        Ok(recurrent::delta_rule(self, sequences, rule))
    }

    fn state_space(&self, sequences: &[usize], space: &StateSpaceOperands<Self>) -> Result<Matrix<Self>, Error> {
        Ok(recurrent::state_space(self, sequences, space))
    }

    fn pool(&self, sequences: &[usize], pooling: &PoolingOperands<Self>) -> Result<Matrix<Self>, Error> {
        Ok(pool::pool(self, sequences, pooling))
    }

    fn hyper_weights(&self, logits: View<Self>, operands: &HyperOperands<Self>) -> Result<Matrix<Self>, Error> {
        Ok(self.build(logits.rows, logits.columns, |token, weights| hyper::weigh(logits.row(token), operands, weights)))
    }

    fn mix_streams(&self, streams: View<Self>, count: usize, weights: View<Self>) -> Result<Matrix<Self>, Error> {
        Ok(hyper::mix_streams(self, streams, count, weights))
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

    fn route(&self, logits: View<Self>, router: &RouterOperands<Self>) -> Result<Matrix<Self>, Error> {
        Ok(self.build(logits.rows, 2 * router.chosen, |token, row| {
            for (slot, (expert, weight)) in route::route(token, logits.row(token), router).into_iter().enumerate() {
                row[slot] = expert as f32;
                row[router.chosen + slot] = weight;
            }
        }))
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
                let expected = reference.row(row);
                let error = math::sum(expected, other.row(row), |left, right| (left - right) * (left - right));
                if error == 0.0 { 0.0 } else { (error / math::dot(expected, expected)).sqrt() }
            },
        ))
    }

    fn compare_logits(
        &self,
        [source, candidate]: [View<Self>; 2],
        targets: &[Option<usize>],
    ) -> Result<Vec<LogitSums>, Error> {
        Ok(self.map_rows(
            targets.len(),
            #[inline(always)]
            |row| logits::compare(source.row(row), candidate.row(row), targets[row]),
        ))
    }

    fn place(&self, to: &mut Matrix<Self>, first: usize, from: View<Self>) -> Result<(), Error> {
        let rows = to.buffer[first * to.columns..][..from.rows * to.columns].par_chunks_mut(to.columns);
        rows.enumerate()
            .with_min_len(TASK_VALUES.div_ceil(to.columns))
            .for_each(|(row, values)| values.copy_from_slice(from.row(row)));
        Ok(())
    }

    fn add_scaled(&self, to: &mut Matrix<Self>, from: View<Self>, factor: f32) -> Result<(), Error> {
        assert_eq!(to.columns, from.columns);
        self.each_row(
            to,
            #[inline(always)]
            |row, sums| math::add_scaled(sums, from.row(row % from.rows), factor),
        );
        Ok(())
    }

    fn transpose(&self, from: View<Self>, count: usize) -> Result<Matrix<Self>, Error> {
        Ok(algebra::transpose_stack(self, from, count))
    }

    fn rescale(&self, matrix: &mut Matrix<Self>, axis: Axis, factors: &[f32]) -> Result<(), Error> {
        pointwise::rescale(self, matrix, axis, factors);
        Ok(())
    }

    fn row_squares(&self, from: View<Self>) -> Result<Matrix<Self>, Error> {
        let squares = self.map_rows(
            from.rows,
            #[inline(always)]
            |row| math::dot(from.row(row), from.row(row)),
        );
        self.upload(squares, 1)
    }

    fn add_column_squares(&self, to: &mut Matrix<Self>, from: View<Self>, count: usize) -> Result<(), Error> {
        for (index, totals) in to.buffer.chunks_mut(from.columns).take(count).enumerate() {
            pointwise::add_column_squares(self, totals, from.member(index, count));
        }
        Ok(())
    }

    fn raise_peak(&self, peak: &mut Matrix<Self>, from: View<Self>) -> Result<(), Error> {
        // The bits of magnitudes sort as the magnitudes do, with NaN above them all.
        let row_peak = |row| from.row(row).iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        let peak_bits = self.map_rows(from.rows, row_peak).into_iter().fold(peak.buffer[0].to_bits(), u32::max);
        peak.buffer[0] = f32::from_bits(peak_bits);
        Ok(())
    }

    fn cross(
        &self,
        to: &mut Matrix<Self>,
        [left, right]: [View<Self>; 2],
        count: usize,
        factor: f32,
    ) -> Result<(), Error> {
        for (index, sums) in to.members(left.columns).take(count).enumerate() {
            let own_left = if left.rows == right.rows { left.member(index, count) } else { left };
            algebra::cross(self, sums, [own_left, right.member(index, count)], factor, Region::Whole);
        }
        Ok(())
    }

    fn gram(&self, to: &mut Matrix<Self>, rows: View<Self>, count: usize) -> Result<(), Error> {
        for (index, sums) in to.members(rows.columns).take(count).enumerate() {
            algebra::cross(self, sums, [rows.member(index, count); 2], 1.0, Region::UpperTriangle);
        }
        Ok(())
    }

    fn mirror(&self, squares: &mut Matrix<Self>) -> Result<(), Error> {
        algebra::mirror(self, squares);
        Ok(())
    }

    fn diagonals(&self, squares: View<Self>) -> Result<Matrix<Self>, Error> {
        let size = squares.columns;
        self.upload((0..squares.rows).map(|row| squares.row(row)[row % size]).collect(), size)
    }

    fn reorder(&self, squares: View<Self>, order: &[usize], added: &[f32]) -> Result<Matrix<Self>, Error> {
        Ok(algebra::reorder(self, squares, order, added))
    }

    fn factor(&self, squares: &mut Matrix<Self>) -> Result<(), Error> {
        algebra::factor_stack(self, squares);
        Ok(())
    }

    fn solve(&self, factors: View<Self>, columns: &mut Matrix<Self>) -> Result<(), Error> {
        let count = factors.rows / factors.columns;
        for (index, member) in columns.members(factors.columns).enumerate() {
            algebra::solve(factors.member(index, count).faer(), member);
        }
        Ok(())
    }

    fn choose_scales(
        &self,
        weights: View<Self>,
        count: usize,
        importance: &[f32],
        rounding: Rounding,
    ) -> Result<Matrix<Self>, Error> {
        Ok(scales::choose_scales(self, weights, count, importance, rounding))
    }

    fn gptq(&self, problem: &GptqProblem<Self>) -> Result<Matrix<Self>, Error> {
        Ok(gptq::gptq(self, problem))
    }

    fn encode(&self, values: View<Self>, scales: View<Self>, format: Format) -> Result<Vec<u8>, Error> {
        Ok(encode::encode(self, values, scales, format))
    }

    fn allocate_block(&self, bytes: usize, _: BlockPlace) -> Result<Vec<f32>, Error> {
        Ok(vec![0.0; bytes.div_ceil(size_of::<f32>())])
    }

    fn upload_block(&self, bytes: &[u8]) -> Result<Vec<f32>, Error> {
        let mut block = self.allocate_block(bytes.len(), BlockPlace::Device)?;
        bytemuck::cast_slice_mut(&mut block)[..bytes.len()].copy_from_slice(bytes);
        Ok(block)
    }

    fn download_block(&self, block: &Vec<f32>) -> Result<Vec<u8>, Error> {
        Ok(bytemuck::cast_slice(block).to_vec())
    }

    fn read_rows(&self, runs: &[(&Vec<f32>, Range<usize>)], format: RowFormat) -> Result<Matrix<Self>, Error> {
        Ok(blocks::read_rows(self, runs, format))
    }

    fn write_rows(
        &self,
        runs: &mut [(&mut Vec<f32>, Range<usize>)],
        format: RowFormat,
        from: View<Self>,
    ) -> Result<(), Error> {
        blocks::write_rows(self, runs, format, from);
        Ok(())
    }

    fn gather_rows(&self, blocks: &[&Vec<f32>], rows: &[RowPlace], columns: usize) -> Result<Matrix<Self>, Error> {
        Ok(blocks::gather_rows(self, blocks, rows, columns))
    }

    fn add_to_rows(
        &self,
        blocks: &mut [&mut Vec<f32>],
        from: View<Self>,
        rows: &[RowPlace],
        factors: &[f32],
    ) -> Result<(), Error> {
        blocks::add_to_rows(self, blocks, from, rows, factors);
        Ok(())
    }
}
