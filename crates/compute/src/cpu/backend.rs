//! The CPU's operations. Short ones are written here, and the others have modules of their own.

use std::convert::Infallible;

use narrowcast_codec::{Format, Rounding, ScaleRule, Stored};
use rayon::prelude::*;

use super::algebra::{self, Region};
use super::{Cpu, TASK_VALUES, attention, delta, encode, gptq, linear, logits, math, pointwise, route, scales, zeros};
use crate::{
    AttentionOperands, Axis, Backend, DeltaRuleOperands, DeviceMemory, Error, Gate, GptqProblem, LogitSums, Matrix,
    Normalization, Product, Rotation, RouterOperands, Routes, View,
};

/// A task decodes a multiple of this many rows.
const DECODE_ROW_MULTIPLE: usize = 32;

impl Backend for Cpu {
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
        let task_rows = TASK_VALUES.div_ceil(stored.columns).next_multiple_of(DECODE_ROW_MULTIPLE);
        matrix.buffer.par_chunks_mut(task_rows * stored.columns).enumerate().for_each(|(task, values)| {
            let first = stored.rows.start + task * task_rows;
            stored.decode(self.kernels, first..first + values.len() / stored.columns, values);
        });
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
        // The bits of magnitudes sort as the magnitudes do, with NaN above them all.
        let row_peak = |row| from.row(row).iter().map(|value| value.abs().to_bits()).max().unwrap_or(0);
        let peak_bits = self.map_rows(from.rows, row_peak).into_iter().max().unwrap_or(0);
        Ok(f32::from_bits(peak_bits))
    }

    fn cross(&self, to: &mut Matrix<Self>, left: View<Self>, right: View<Self>, factor: f32) -> Result<(), Error> {
        algebra::cross(to, left, right, factor, Region::Whole);
        Ok(())
    }

    fn gram(&self, to: &mut Matrix<Self>, rows: View<Self>) -> Result<(), Error> {
        algebra::cross(to, rows, rows, 1.0, Region::UpperTriangle);
        Ok(())
    }

    fn mirror(&self, square: &mut Matrix<Self>) -> Result<(), Error> {
        algebra::mirror(self, square);
        Ok(())
    }

    fn add_diagonal(&self, square: &mut Matrix<Self>, values: &[f32]) -> Result<(), Error> {
        let diagonal = square.buffer.iter_mut().step_by(square.columns + 1);
        for (entry, value) in diagonal.zip(values) {
            *entry += value;
        }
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
        Ok(scales::choose_scales(self, weight, importance, format, rule))
    }

    fn gptq(&self, problem: &GptqProblem<Self>) -> Result<Matrix<Self>, Error> {
        Ok(gptq::gptq(self, problem))
    }

    fn encode(&self, values: View<Self>, scales: View<Self>, format: Format) -> Result<Vec<u8>, Error> {
        Ok(encode::encode(self, values, scales, format))
    }
}
