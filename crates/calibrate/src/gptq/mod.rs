//! Rounds one matrix against the statistics of its input, and falls back step by step to plain rounding.

mod encode;
mod system;

use std::ops::Range;

use narrowcast_codec::{Format, ScaleRule};
use narrowcast_compute::{Axis, Backend, Descent, Matrix};
use narrowcast_weights::{Band, Weight};
pub(crate) use system::{Curvature, System};

use self::encode::Encoder;
use self::system::DAMPINGS;
use crate::folds::Rescaling;
use crate::{Error, Setup};

const SWEEPS: usize = 2;
/// The share of the earlier layers' error that a matrix sets out to undo. All of it does harm on other text.
const AIM: f32 = 0.5;

/// How a matrix learns what the source would have given.
pub(crate) enum Aim<'a, B: Backend> {
    /// It aims at its own weights.
    Weights,
    /// With `X` the inputs and `R` the source's, both before any fold: `(R - X)^T X H^-1`.
    Drift(&'a Matrix<B>),
    /// With `Y` the outputs that it should give: `X^T Y`.
    Outputs(&'a Matrix<B>),
}

pub(crate) struct Task<'a, B: Backend> {
    pub weight: &'a Weight,
    pub format: Format,
    pub rule: ScaleRule,
    pub rescaling: Rescaling<'a>,
    pub aim: Aim<'a, B>,
}

/// Serves the matrices that share an input.
pub(crate) struct Solver<'a, B: Backend> {
    backend: &'a B,
    setup: &'a Setup<'a>,
    curvature: Option<&'a Curvature<B>>,
    /// The last damping that was tried, and its system.
    current: (f32, Option<System<B>>),
}

impl<'a, B: Backend> Solver<'a, B> {
    /// Without a curvature, it rounds to nearest.
    pub fn new(backend: &'a B, setup: &'a Setup<'a>, curvature: Option<&'a Curvature<B>>) -> Self {
        Self { backend, setup, curvature, current: (0.0, None) }
    }

    /// Stashes the result. Gives the fallback that its Hessian forced, if any.
    pub fn quantize(&mut self, task: &Task<B>) -> Result<Option<&'static str>, Error> {
        let mut fallback = None;
        for (curvature, damping) in
            self.curvature.into_iter().flat_map(|curvature| DAMPINGS.map(|damping| (curvature, damping)))
        {
            if self.current.0 != damping {
                self.current.1 = None;
                self.current = (damping, System::new(self.backend, curvature, damping)?);
            }
            if let Some(system) = &self.current.1 {
                let mut encoder = Encoder::new(self.setup, task);
                for rows in task.weight.bands(B::APPETITE * task.weight.data.len / task.weight.matrix()[0]) {
                    let band = self.setup.description.model.band(task.weight, rows.clone())?;
                    let target = self.target(task, &band, rows.clone(), curvature, system)?;
                    let (codes, scales) = self.round(task, target, system)?;
                    encoder.add_rounded(&band, rows, codes, &scales);
                }
                if encoder.is_near_source() {
                    self.setup.stash.put(task.weight, &encoder.finish())?;
                    return Ok(fallback);
                }
            }
            fallback = Some("calibrated with more damping: the Hessian was singular, or took the weights too far");
        }
        self.setup.stash.put(task.weight, &Encoder::new(self.setup, task).nearest()?)?;
        Ok(fallback.map(|_| "rounded to nearest: the Hessian was of no use at any damping"))
    }

    /// What to round in place of some rows: `[in, out]`, folded and aimed.
    fn target(
        &self,
        task: &Task<B>,
        band: &Band,
        rows: Range<usize>,
        curvature: &Curvature<B>,
        system: &System<B>,
    ) -> Result<Matrix<B>, Error> {
        let (backend, Rescaling { rows: outputs, columns: inputs }) = (self.backend, task.rescaling);
        let fold = |matrix: &mut Matrix<B>| {
            let factors = [(Axis::Rows, inputs), (Axis::Columns, outputs.get(rows.clone()).unwrap_or_default())];
            factors
                .into_iter()
                .filter(|(_, factors)| !factors.is_empty())
                .try_for_each(|(axis, factors)| backend.rescale(matrix, axis, factors))
        };
        let mut target = backend.transpose(backend.decode(&band.stored())?.view())?;
        let mut shift = match task.aim {
            Aim::Weights => return Ok(fold(&mut target).map(|()| target)?),
            Aim::Drift(drift) => {
                let mut shift = backend.zeros(target.rows, target.columns)?;
                backend.cross(&mut shift, drift.view(), target.view(), 1.0)?;
                fold(&mut target).and_then(|()| fold(&mut shift))?;
                shift
            }
            Aim::Outputs(moments) => {
                fold(&mut target)?;
                let mut missed = backend.splice(&[moments.view().columns(rows.start, rows.len())])?;
                backend.cross(&mut missed, curvature.hessian.view(), target.view(), -1.0)?;
                system.solve(backend, missed)?
            }
        };
        // A row stays recognizably its source's, so that a verifier can tell it from a damaged one.
        let furthest = if task.format == Format::Mxfp4 { 0.15 } else { 0.04 } / self.current.0;
        let (sizes, shifts) =
            (backend.squares(target.view(), Axis::Columns)?, backend.squares(shift.view(), Axis::Columns)?);

        let shares = sizes.iter().zip(shifts).map(|(size, shift)| AIM.min(furthest * (size / shift).sqrt()));
        backend.rescale(&mut shift, Axis::Columns, &Vec::from_iter(shares))?;
        add(backend, &mut target, &shift, 1.0)?;
        Ok(target)
    }

    /// The codes, and their scales, `[out, group]`.
    fn round(&self, task: &Task<B>, target: Matrix<B>, system: &System<B>) -> Result<(Vec<u8>, Vec<f32>), Error> {
        let (backend, width) = (self.backend, task.format.block(target.rows)[1]);
        let scales = backend.choose_scales(target.view(), &system.importance, task.format, task.rule)?;
        let ordered = backend.gather(target.view(), &system.order)?;

        drop(target);
        let rounded = backend.descend(&Descent {
            target: ordered.view(),
            hessian: system.hessian.view(),
            factor: system.factor.view(),
            format: task.format,
            scales: scales.view(),
            groups: &Vec::from_iter(system.order.iter().map(|input| input / width)),
            sweeps: SWEEPS,
        })?;
        drop(ordered);
        let values = backend.transpose(backend.gather(rounded.view(), &system.places)?.view())?;
        let scales = backend.transpose(scales.view())?;
        Ok((backend.encode(values.view(), scales.view(), task.format)?, backend.download(scales.view())?))
    }
}

/// `to += factor * from`.
pub(crate) fn add<B: Backend>(backend: &B, to: &mut Matrix<B>, from: &Matrix<B>, factor: f32) -> Result<(), Error> {
    Ok(backend.scatter_add(to, from.view(), &Vec::from_iter(0..from.rows), &vec![factor; from.rows])?)
}
