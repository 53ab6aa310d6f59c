//! What GPTQ is asked to do with one matrix.

use narrowcast_codec::{Format, ScaleRule};
use narrowcast_compute::{Backend, Matrix};
use narrowcast_weights::Weight;

use crate::smoothing::Rescaling;

/// How a matrix makes up for the error that the quantized matrices before it have left in its input.
pub(crate) enum ErrorPropagation<'a, B: Backend> {
    /// It does not: its own weights are rounded.
    None,
    /// `(R - X)^T X H^-1`, where `X` is its input and `R` the source's, both before smoothing.
    ThroughInputs(&'a Matrix<B>),
    /// `X^T Y`, where `Y` is the output that it should give.
    ThroughOutputs(&'a Matrix<B>),
}

pub(crate) struct GptqTask<'a, B: Backend> {
    pub weight: &'a Weight,
    pub format: Format,
    pub rule: ScaleRule,
    /// The smoothing scales, which are applied before rounding.
    pub rescaling: Rescaling<'a>,
    pub propagation: ErrorPropagation<'a, B>,
}
