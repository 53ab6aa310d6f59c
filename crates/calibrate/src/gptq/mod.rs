//! Rounds one matrix against the statistics of its input, and falls back step by step to plain rounding.

mod collect;
mod hessian;
pub(crate) mod limits;

use std::ops::Range;

pub(crate) use hessian::{FactoredHessian, Hessian};
use narrowcast_codec::{Format, ScaleRule};
use narrowcast_compute::{Axis, Backend, GptqProblem, Matrix};
use narrowcast_weights::{Band, Weight};

use self::collect::Collector;
use self::hessian::DAMPINGS;
use crate::smoothing::Rescaling;
use crate::{CalibrationSetup, Error};

const SWEEPS: usize = 2;
/// The share of the earlier layers' error that a matrix sets out to undo. All of it does harm on other text.
const PROPAGATED_SHARE: f32 = 0.5;

/// How a matrix learns what the source would have given.
pub(crate) enum ErrorPropagation<'a, B: Backend> {
    /// It aims at its own weights.
    None,
    /// With `X` the inputs and `R` the source's, both before any fold: `(R - X)^T X H^-1`.
    ThroughInputs(&'a Matrix<B>),
    /// With `Y` the outputs that it should give: `X^T Y`.
    ThroughOutputs(&'a Matrix<B>),
}

pub(crate) struct GptqTask<'a, B: Backend> {
    pub weight: &'a Weight,
    pub format: Format,
    pub rule: ScaleRule,
    pub rescaling: Rescaling<'a>,
    pub propagation: ErrorPropagation<'a, B>,
}

/// Serves the matrices that share an input.
pub(crate) struct Solver<'a, B: Backend> {
    backend: &'a B,
    setup: &'a CalibrationSetup<'a>,
    hessian: Option<&'a Hessian<B>>,
    /// The last damping that was tried, and its factored.
    current: (f32, Option<FactoredHessian<B>>),
}

impl<'a, B: Backend> Solver<'a, B> {
    /// Without a hessian, it rounds to nearest.
    pub fn new(backend: &'a B, setup: &'a CalibrationSetup<'a>, hessian: Option<&'a Hessian<B>>) -> Self {
        Self { backend, setup, hessian, current: (0.0, None) }
    }

    /// Stashes the result. Gives the fallback that its Hessian forced, if any.
    pub fn quantize(&mut self, task: &GptqTask<B>) -> Result<Option<&'static str>, Error> {
        let mut fallback = None;
        for (hessian, damping) in
            self.hessian.into_iter().flat_map(|hessian| DAMPINGS.map(|damping| (hessian, damping)))
        {
            if self.current.0 != damping {
                self.current.1 = None;
                self.current = (damping, FactoredHessian::new(self.backend, hessian, damping)?);
            }
            if let Some(factored) = &self.current.1 {
                let mut collector = Collector::new(self.setup, task);
                for rows in task.weight.bands(B::BATCH_TOKENS * task.weight.data.len / task.weight.matrix()[0]) {
                    let band = self.setup.runnable.model.band(task.weight, rows.clone())?;
                    let target = self.target(task, &band, rows.clone(), hessian, factored)?;
                    let (codes, scales) = self.round(task, target, factored)?;
                    collector.add_rounded(&band, rows, codes, &scales);
                }
                if collector.is_near_source() {
                    self.setup.stash.put(task.weight, &collector.finish())?;
                    return Ok(fallback);
                }
            }
            fallback = Some("calibrated with more damping: the Hessian was singular, or took the weights too far");
        }
        self.setup.stash.put(task.weight, &Collector::new(self.setup, task).nearest()?)?;
        Ok(fallback.map(|_| "rounded to nearest: the Hessian was of no use at any damping"))
    }

    /// What to round in place of some rows: `[in, out]`, folded and aimed.
    fn target(
        &self,
        task: &GptqTask<B>,
        band: &Band,
        rows: Range<usize>,
        hessian: &Hessian<B>,
        factored: &FactoredHessian<B>,
    ) -> Result<Matrix<B>, Error> {
        let backend = self.backend;
        let Rescaling { rows: outputs, columns: inputs } = task.rescaling;
        let fold = |matrix: &mut Matrix<B>| {
            let factors = [(Axis::Rows, inputs), (Axis::Columns, outputs.get(rows.clone()).unwrap_or_default())];
            factors
                .into_iter()
                .filter(|(_, factors)| !factors.is_empty())
                .try_for_each(|(axis, factors)| backend.rescale(matrix, axis, factors))
        };
        let mut target = backend.transpose(backend.decode(&band.stored())?.view())?;
        let mut shift = match task.propagation {
            ErrorPropagation::None => return Ok(fold(&mut target).map(|()| target)?),
            ErrorPropagation::ThroughInputs(drift) => {
                let mut shift = backend.zeros(target.rows, target.columns)?;
                backend.cross(&mut shift, drift.view(), target.view(), 1.0)?;
                fold(&mut target).and_then(|()| fold(&mut shift))?;
                shift
            }
            ErrorPropagation::ThroughOutputs(moments) => {
                fold(&mut target)?;
                let mut missed = backend.splice(&[moments.view().columns(rows.start, rows.len())])?;
                backend.cross(&mut missed, hessian.matrix.view(), target.view(), -1.0)?;
                factored.solve(backend, missed)?
            }
        };
        // A row stays recognizably its source's, so that a verifier can tell it from a damaged one.
        let furthest = limits::of(task.format).furthest_target / self.current.0;
        let sizes = backend.squares(target.view(), Axis::Columns)?;
        let shifts = backend.squares(shift.view(), Axis::Columns)?;

        let shares =
            sizes.iter().zip(shifts).map(|(size, shift)| PROPAGATED_SHARE.min(furthest * (size / shift).sqrt()));
        backend.rescale(&mut shift, Axis::Columns, &Vec::from_iter(shares))?;
        add(backend, &mut target, &shift, 1.0)?;
        Ok(target)
    }

    /// The codes, and their scales, `[out, group]`.
    fn round(
        &self,
        task: &GptqTask<B>,
        target: Matrix<B>,
        factored: &FactoredHessian<B>,
    ) -> Result<(Vec<u8>, Vec<f32>), Error> {
        let backend = self.backend;
        let width = task.format.group_shape(target.rows)[1];
        let scales = backend.choose_scales(target.view(), &factored.importance, task.format, task.rule)?;
        let ordered = backend.gather(target.view(), &factored.order)?;

        drop(target);
        let rounded = backend.gptq(&GptqProblem {
            target: ordered.view(),
            hessian: factored.hessian.view(),
            factor: factored.factor.view(),
            format: task.format,
            scales: scales.view(),
            groups: &Vec::from_iter(factored.order.iter().map(|input| input / width)),
            sweeps: SWEEPS,
        })?;
        drop(ordered);
        let values = backend.transpose(backend.gather(rounded.view(), &factored.places)?.view())?;
        let scales = backend.transpose(scales.view())?;
        Ok((backend.encode(values.view(), scales.view(), task.format)?, backend.download(scales.view())?))
    }
}

/// `to += factor * from`.
pub(crate) fn add<B: Backend>(backend: &B, to: &mut Matrix<B>, from: &Matrix<B>, factor: f32) -> Result<(), Error> {
    Ok(backend.scatter_add(to, from.view(), &Vec::from_iter(0..from.rows), &vec![factor; from.rows])?)
}
