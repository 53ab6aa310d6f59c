//! Runs GPTQ on a matrix band by band, with more damping after each attempt that fails.

use std::ops::Range;

use narrowcast_compute::{Axis, Backend, GptqProblem, Matrix};
use narrowcast_weights::{Band, StashedWeight};

use super::collect::Collector;
use super::hessian::{DAMPING_MULTIPLES, FactoredHessian, Hessian};
use super::limits;
use super::task::{ErrorPropagation, GptqTask};
use crate::matrix::add_scaled;
use crate::smoothing::Rescaling;
use crate::{CalibrationSetup, Error};

/// After GPTQ's own pass, each weight is rounded this many more times, given all the others.
const SWEEPS: usize = 2;
/// The share of the earlier layers' error that a matrix sets out to undo. All of it does harm on other text.
const PROPAGATED_SHARE: f32 = 0.5;

const MORE_DAMPING: &str = "calibrated with more damping: the Hessian was singular, or took the weights too far";
const NO_USABLE_HESSIAN: &str = "rounded to nearest: the Hessian was of no use at any damping";

/// Quantizes the matrices that share an input, and so a Hessian.
pub(crate) struct Solver<'a, B: Backend> {
    backend: &'a B,
    setup: &'a CalibrationSetup<'a>,
    hessian: Option<&'a Hessian<B>>,
    /// The multiple of the damping that was tried last.
    last_damping: Option<f32>,
    /// The factorization at that damping, which the next matrix can reuse. `None` if the Hessian was singular.
    factored: Option<FactoredHessian<B>>,
}

impl<'a, B: Backend> Solver<'a, B> {
    /// Without a Hessian, it rounds to nearest.
    pub fn new(backend: &'a B, setup: &'a CalibrationSetup<'a>, hessian: Option<&'a Hessian<B>>) -> Self {
        Self { backend, setup, hessian, last_damping: None, factored: None }
    }

    /// Stashes the result. Gives the fallback that its Hessian forced, if any.
    pub fn quantize(&mut self, task: &GptqTask<B>) -> Result<Option<&'static str>, Error> {
        let Some(hessian) = self.hessian else {
            self.round_to_nearest(task)?;
            return Ok(None);
        };
        for (attempt, damping) in DAMPING_MULTIPLES.into_iter().enumerate() {
            if self.last_damping != Some(damping) {
                // The memory plan allows for only one factorization at a time.
                self.factored = None;
                self.factored = FactoredHessian::new(self.backend, hessian, damping)?;
                self.last_damping = Some(damping);
            }
            let Some(factored) = &self.factored else { continue };
            if let Some(quantized) = self.attempt(task, hessian, factored)? {
                self.setup.stash.put(task.weight, &quantized)?;
                return Ok((attempt > 0).then_some(MORE_DAMPING));
            }
        }
        self.round_to_nearest(task)?;
        Ok(Some(NO_USABLE_HESSIAN))
    }

    fn round_to_nearest(&self, task: &GptqTask<B>) -> Result<(), Error> {
        let rounded = Collector::new(self.setup, task).round_to_nearest()?;
        Ok(self.setup.stash.put(task.weight, &rounded)?)
    }

    /// Runs GPTQ at one damping. Gives `None` if the result is too far from the source.
    fn attempt(
        &self,
        task: &GptqTask<B>,
        hessian: &Hessian<B>,
        factored: &FactoredHessian<B>,
    ) -> Result<Option<StashedWeight>, Error> {
        let [height, _] = task.weight.matrix();
        let band_bytes = B::BATCH_TOKENS * task.weight.data.len / height;
        let mut collector = Collector::new(self.setup, task);
        for rows in task.weight.bands(band_bytes) {
            let band = self.setup.runnable.model.band(task.weight, rows.clone())?;
            let target = self.target(task, &band, rows.clone(), hessian, factored)?;
            let (codes, scales) = self.round(task, target, factored)?;
            collector.add_codes(&band, rows, codes, &scales);
        }
        Ok(collector.is_near_source().then(|| collector.finish()))
    }

    /// What to round in place of some rows, as `[in, out]`: the smoothed weights, shifted by error propagation.
    fn target(
        &self,
        task: &GptqTask<B>,
        band: &Band,
        rows: Range<usize>,
        hessian: &Hessian<B>,
        factored: &FactoredHessian<B>,
    ) -> Result<Matrix<B>, Error> {
        let backend = self.backend;
        let mut target = backend.transpose(backend.decode(&band.stored())?.view())?;
        let mut shift = match task.propagation {
            ErrorPropagation::None => {
                self.smooth(&mut target, task.rescaling, &rows)?;
                return Ok(target);
            }
            ErrorPropagation::ThroughInputs(input_correction) => {
                let mut shift = backend.zeros(target.rows, target.columns)?;
                backend.cross(&mut shift, input_correction.view(), target.view(), 1.0)?;
                self.smooth(&mut target, task.rescaling, &rows)?;
                self.smooth(&mut shift, task.rescaling, &rows)?;
                shift
            }
            ErrorPropagation::ThroughOutputs(cross_moments) => {
                // The least-squares step from the weights `W` is `H^-1 (X^T Y - H W)`.
                self.smooth(&mut target, task.rescaling, &rows)?;
                let mut residual = backend.splice(&[cross_moments.view().columns(rows.start, rows.len())])?;
                backend.cross(&mut residual, hessian.matrix.view(), target.view(), -1.0)?;
                factored.solve(backend, residual)?
            }
        };

        // Each output's shift is limited relative to its weights, and more tightly on each further attempt.
        let largest_shift = limits::of(task.format).furthest_target / factored.damping_multiple;
        let weight_squares = backend.squares(target.view(), Axis::Columns)?;
        let shift_squares = backend.squares(shift.view(), Axis::Columns)?;
        let shares: Vec<f32> = weight_squares
            .iter()
            .zip(shift_squares)
            .map(|(of_weights, of_shift)| PROPAGATED_SHARE.min(largest_shift * (of_weights / of_shift).sqrt()))
            .collect();
        backend.rescale(&mut shift, Axis::Columns, &shares)?;
        add_scaled(backend, &mut target, shift.view(), 1.0)?;
        Ok(target)
    }

    /// Applies smoothing scales to some rows of a weight, which are held `[in, out]`.
    fn smooth(&self, transposed: &mut Matrix<B>, rescaling: Rescaling, rows: &Range<usize>) -> Result<(), Error> {
        let input_scales = rescaling.columns;
        if !input_scales.is_empty() {
            self.backend.rescale(transposed, Axis::Rows, input_scales)?;
        }
        let output_scales = rescaling.rows.get(rows.clone()).unwrap_or_default();
        if !output_scales.is_empty() {
            self.backend.rescale(transposed, Axis::Columns, output_scales)?;
        }
        Ok(())
    }

    /// Gives the codes, and their scales as `[out, group]`. Groups stay in place, whatever the activation order.
    fn round(
        &self,
        task: &GptqTask<B>,
        target: Matrix<B>,
        factored: &FactoredHessian<B>,
    ) -> Result<(Vec<u8>, Vec<f32>), Error> {
        let backend = self.backend;
        let [_, group_width] = task.format.group_shape(target.rows);
        let scales = backend.choose_scales(target.view(), &factored.importance, task.format, task.rule)?;
        let ordered = backend.gather(target.view(), &factored.order)?;
        drop(target);

        let rounded = backend.gptq(&GptqProblem {
            target: ordered.view(),
            hessian: factored.hessian.view(),
            factor: factored.factor.view(),
            format: task.format,
            scales: scales.view(),
            groups: &Vec::from_iter(factored.order.iter().map(|input| input / group_width)),
            sweeps: SWEEPS,
        })?;
        drop(ordered);

        let values = backend.transpose(backend.gather(rounded.view(), &factored.inverse_order)?.view())?;
        let scales_by_row = backend.transpose(scales.view())?;
        let codes = backend.encode(values.view(), scales_by_row.view(), task.format)?;
        Ok((codes, backend.download(scales_by_row.view())?))
    }
}
