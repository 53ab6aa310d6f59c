//! Runs GPTQ on a stack of matrices band by band. One that fails is tried again alone, with more damping.

use std::ops::Range;

use narrowcast_codec::{Rounding, STRIP_ROWS};
use narrowcast_compute::{Axis, Backend, GptqProblem, Matrix, Precision};
use narrowcast_weights::{Band, StashedWeight};
use rayon::prelude::*;

use super::collect::Collector;
use super::hessian::{BASE_DAMPING, FactoredHessians, Hessians, RETRY_DAMPINGS};
use super::limits;
use super::task::{ErrorPropagation, GptqTask, SmoothedWeight};
use crate::{CalibrationSetup, Error};

/// After GPTQ's own pass, each weight is rounded this many more times, given all the others.
const SWEEPS: usize = 2;
/// The share of the earlier layers' error that a matrix sets out to undo. All of it does harm on other text.
const PROPAGATED_SHARE: f32 = 0.5;

const MORE_DAMPING: &str = "calibrated with more damping: the Hessian was singular, or took the weights too far";
const NO_USABLE_HESSIAN: &str = "rounded to nearest: the Hessian was of no use at any damping";
const RAGGED_GROUPS: &str = "rounded to nearest: its groups of rows end within a block of scales";

/// Quantizes stacks of matrices that share their inputs, and so their Hessians.
pub(crate) struct Solver<'a, B: Backend> {
    /// In true f32.
    backend: B,
    setup: &'a CalibrationSetup<'a>,
    hessians: Option<Hessians<'a, B>>,
    /// The factorization at the base damping, which the next task reuses.
    factored: Option<FactoredHessians<B>>,
}

impl<'a, B: Backend> Solver<'a, B> {
    /// Without Hessians, it rounds to nearest.
    pub fn new(backend: &B, setup: &'a CalibrationSetup<'a>, hessians: Option<Hessians<'a, B>>) -> Self {
        Self { backend: backend.with_precision(Precision::F32), setup, hessians, factored: None }
    }

    /// Stashes the results. Gives for each matrix the fallback that its Hessian forced, if any.
    pub fn quantize(&mut self, task: &GptqTask<B>) -> Result<Vec<Option<&'static str>>, Error> {
        let members = 0..task.matrices.len();
        let Some(hessians) = &self.hessians else {
            return members.map(|index| self.round_to_nearest(&task.member(index)).map(|()| None)).collect();
        };
        let factored = match self.factored.take() {
            Some(factored) => factored,
            None => FactoredHessians::new(&self.backend, hessians, BASE_DAMPING)?,
        };
        let succeeded = self.attempt(task, hessians, &factored)?;
        // The memory plan allows for only one factorization at a time.
        self.factored = Some(factored).filter(|_| !succeeded.contains(&false));
        let fallback_of = |index: usize| {
            (!succeeded[index]).then(|| self.retry(&task.member(index), &hessians.member(index))).transpose()
        };
        members.map(fallback_of).collect()
    }

    /// [`Self::quantize`], for one matrix whose equal groups of rows each have an input, and so a Hessian, of their own.
    pub fn quantize_groups(
        &self,
        matrix: SmoothedWeight,
        rounding: Rounding,
        hessians: &[Hessians<B>],
    ) -> Result<Option<&'static str>, Error> {
        let task = GptqTask { matrices: &[matrix], rounding, propagation: ErrorPropagation::None };
        let group_rows = matrix.weight.matrix()[0] / hessians.len();
        if !group_rows.is_multiple_of(STRIP_ROWS) {
            return self.round_to_nearest(&task).map(|()| Some(RAGGED_GROUPS));
        }
        'dampings: for damping in [BASE_DAMPING].into_iter().chain(RETRY_DAMPINGS) {
            let mut collectors = [Some(Collector::new(self.setup, matrix, rounding))];
            for (group, hessian) in hessians.iter().enumerate() {
                let factored = FactoredHessians::new(&self.backend, hessian, damping)?;
                if factored.is_definite != [true] {
                    continue 'dampings;
                }
                self.round_band(
                    &task,
                    group * group_rows..(group + 1) * group_rows,
                    hessian,
                    &factored,
                    &mut collectors,
                )?;
            }
            let [collector] = collectors;
            if let Some(collector) = collector.filter(Collector::is_near_source) {
                return self
                    .stash(matrix, &collector.finish())
                    .map(|()| (damping > BASE_DAMPING).then_some(MORE_DAMPING));
            }
        }
        self.round_to_nearest(&task).map(|()| Some(NO_USABLE_HESSIAN))
    }

    /// For a single matrix.
    fn retry(&self, task: &GptqTask<B>, hessian: &Hessians<B>) -> Result<&'static str, Error> {
        for damping in RETRY_DAMPINGS {
            if self.attempt(task, hessian, &FactoredHessians::new(&self.backend, hessian, damping)?)? == [true] {
                return Ok(MORE_DAMPING);
            }
        }
        self.round_to_nearest(task)?;
        Ok(NO_USABLE_HESSIAN)
    }

    /// For a single matrix.
    fn round_to_nearest(&self, task: &GptqTask<B>) -> Result<(), Error> {
        let matrix = task.matrices[0];
        self.stash(matrix, &Collector::new(self.setup, matrix, task.rounding).round_to_nearest()?)
    }

    fn stash(&self, matrix: SmoothedWeight, quantized: &StashedWeight) -> Result<(), Error> {
        Ok(self.setup.stash.put(matrix.weight, quantized)?)
    }

    /// Runs GPTQ at one damping. Gives for each matrix whether its result is near the source, and so is stashed.
    fn attempt(
        &self,
        task: &GptqTask<B>,
        hessians: &Hessians<B>,
        factored: &FactoredHessians<B>,
    ) -> Result<Vec<bool>, Error> {
        if !factored.is_definite.contains(&true) {
            return Ok(factored.is_definite.clone());
        }
        let first = task.matrices[0].weight;
        let [height, _] = first.matrix();
        let collector_of =
            |(&matrix, is_definite): (_, &bool)| is_definite.then(|| Collector::new(self.setup, matrix, task.rounding));
        let mut collectors: Vec<_> = task.matrices.iter().zip(&factored.is_definite).map(collector_of).collect();
        for rows in first.bands(self.setup.memory.sizes.band_rows * first.data.len / height) {
            self.round_band(task, rows, hessians, factored, &mut collectors)?;
        }
        let stash_if_near = |(collector, &matrix): (Option<Collector>, _)| match collector {
            Some(collector) if collector.is_near_source() => self.stash(matrix, &collector.finish()).map(|()| true),
            _ => Ok(false),
        };
        collectors.into_par_iter().zip(task.matrices).map(stash_if_near).collect()
    }

    /// Rounds some rows of each matrix, and gives the results to the collectors that there are.
    fn round_band(
        &self,
        task: &GptqTask<B>,
        rows: Range<usize>,
        hessians: &Hessians<B>,
        factored: &FactoredHessians<B>,
        collectors: &mut [Option<Collector>],
    ) -> Result<(), Error> {
        let count = task.matrices.len();
        let band_of = |matrix: &SmoothedWeight| self.setup.runnable.model.band(matrix.weight, rows.clone());
        let bands = task.matrices.iter().map(band_of).collect::<Result<Vec<_>, _>>()?;
        let targets = self.targets(task, &bands, rows.clone(), hessians, factored)?;
        let (codes, scales) = self.round(task, targets, factored)?;
        let results = codes.par_chunks(codes.len() / count).zip(scales.par_chunks(scales.len() / count));
        collectors.par_iter_mut().zip(&bands).zip(results).for_each(|((collector, band), (codes, scales))| {
            if let Some(collector) = collector {
                collector.add_codes(band, rows.clone(), codes.to_vec(), scales);
            }
        });
        Ok(())
    }

    /// What to round in place of some rows of each matrix, as `[in, out]`: the smoothed weights, shifted by error
    /// propagation.
    fn targets(
        &self,
        task: &GptqTask<B>,
        bands: &[Band],
        rows: Range<usize>,
        hessians: &Hessians<B>,
        factored: &FactoredHessians<B>,
    ) -> Result<Matrix<B>, Error> {
        let backend = &self.backend;
        let count = bands.len();
        let mut targets =
            backend.transpose(backend.decode(&Vec::from_iter(bands.iter().map(Band::stored)))?.view(), count)?;
        // Both kinds of correction are small beside the weights, so they need no more precision than the inputs had.
        let correction = |left, weights: &Matrix<B>| {
            let mut product = backend.zeros(weights.rows, weights.columns)?;
            backend.with_precision(self.setup.precision).cross(&mut product, [left, weights.view()], count, 1.0)?;
            Ok::<_, Error>(product)
        };
        let mut shifts = match task.propagation {
            ErrorPropagation::None => {
                self.smooth(&mut targets, task, &rows)?;
                return Ok(targets);
            }
            ErrorPropagation::SharedCorrection(shared) => {
                let mut shifts = correction(shared, &targets)?;
                self.smooth(&mut targets, task, &rows)?;
                self.smooth(&mut shifts, task, &rows)?;
                shifts
            }
            // The least-squares step from the weights `W` is `H^-1 X^T (R - X) W`, or `H^-1 (X^T Y - H W)`.
            ErrorPropagation::InputErrors(cross_moments) => {
                self.smooth(&mut targets, task, &rows)?;
                factored.solve(backend, correction(cross_moments, &targets)?)?
            }
            ErrorPropagation::WantedOutputs(cross_moments) => {
                self.smooth(&mut targets, task, &rows)?;
                let mut residuals = backend.splice(&[cross_moments.columns(rows.start, rows.len())])?;
                backend.cross(&mut residuals, [hessians.matrices, targets.view()], count, -1.0)?;
                factored.solve(backend, residuals)?
            }
        };

        // Each output's shift is limited relative to its weights, and more tightly on each further attempt.
        let largest_shift = limits::of(task.rounding.format).furthest_target / factored.damping_multiple;
        let mut squares = backend.zeros(2 * count, rows.len())?;
        backend.add_column_squares(&mut squares, shifts.view(), count)?;
        let mut weight_squares = backend.zeros(count, rows.len())?;
        backend.add_column_squares(&mut weight_squares, targets.view(), count)?;
        backend.place(&mut squares, count, weight_squares.view())?;
        let squares = backend.download(squares.view())?;
        let (of_shifts, of_weights) = squares.split_at(count * rows.len());
        let share_of =
            |(of_weights, of_shift): (&f32, &f32)| PROPAGATED_SHARE.min(largest_shift * (of_weights / of_shift).sqrt());
        let shares: Vec<f32> = of_weights.iter().zip(of_shifts).map(share_of).collect();
        backend.rescale(&mut shifts, Axis::Columns, &shares)?;
        backend.add_scaled(&mut targets, shifts.view(), 1.0)?;
        Ok(targets)
    }

    /// Applies smoothing scales to some rows of each weight, which are held `[in, out]`.
    fn smooth(&self, transposed: &mut Matrix<B>, task: &GptqTask<B>, rows: &Range<usize>) -> Result<(), Error> {
        let mut input_scales = Vec::new();
        let mut output_scales = Vec::new();
        for SmoothedWeight { rescaling, .. } in task.matrices {
            input_scales.extend_from_slice(rescaling.columns);
            output_scales.extend_from_slice(rescaling.rows.get(rows.clone()).unwrap_or_default());
        }
        for (axis, scales) in [(Axis::Rows, input_scales), (Axis::Columns, output_scales)] {
            if !scales.is_empty() {
                self.backend.rescale(transposed, axis, &scales)?;
            }
        }
        Ok(())
    }

    /// Gives each matrix's codes, and their scales as `[out, group]`. Groups stay in place, whatever the activation order.
    fn round(
        &self,
        task: &GptqTask<B>,
        targets: Matrix<B>,
        factored: &FactoredHessians<B>,
    ) -> Result<(Vec<u8>, Vec<f32>), Error> {
        let backend = &self.backend;
        let format = task.rounding.format;
        let count = task.matrices.len();
        let inputs = targets.rows / count;
        let [_, group_width] = format.group_shape(inputs);
        let group_of = |row: &usize| row / inputs * inputs.div_ceil(group_width) + row % inputs / group_width;
        let scales = backend.choose_scales(targets.view(), count, &factored.importance, task.rounding)?;
        let ordered = backend.gather(targets.view(), &factored.order)?;
        drop(targets);

        let rounded = backend.gptq(&GptqProblem {
            target: ordered.view(),
            hessian: factored.hessians.view(),
            factor: factored.factors.view(),
            format,
            scales: scales.view(),
            groups: &Vec::from_iter(factored.order.iter().map(group_of)),
            sweeps: SWEEPS,
        })?;
        drop(ordered);

        let values = backend.transpose(backend.gather(rounded.view(), &factored.inverse_order)?.view(), count)?;
        let scales_by_row = backend.transpose(scales.view(), count)?;
        let codes = backend.encode(values.view(), scales_by_row.view(), format)?;
        Ok((codes, backend.download(scales_by_row.view())?))
    }
}
