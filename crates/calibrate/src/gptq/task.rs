//! What GPTQ is asked to do with a stack of matrices of one shape.

use narrowcast_codec::Rounding;
use narrowcast_compute::{Backend, View};
use narrowcast_weights::Weight;

use crate::smoothing::Rescaling;

/// How a matrix makes up for the error that the quantized matrices before it have left in its input. That input is `X`
/// in the quantized model, and `R` in the source.
pub(crate) enum ErrorPropagation<'a, B: Backend> {
    /// It does not: its own weights are rounded.
    None,
    /// `(R - X)^T X H^-1` before smoothing, which all matrices of the stack share.
    SharedCorrection(View<'a, B>),
    /// A stack of `(R - X)^T X`, after smoothing.
    InputErrors(View<'a, B>),
    /// A stack of `X^T Y`, where `Y` is the output that a matrix should give.
    WantedOutputs(View<'a, B>),
}

/// A weight, and the smoothing scales that are applied to it before it is rounded.
#[derive(Clone, Copy)]
pub(crate) struct SmoothedWeight<'a> {
    pub weight: &'a Weight,
    pub rescaling: Rescaling<'a>,
}

pub(crate) struct GptqTask<'a, B: Backend> {
    /// They are stored alike, and either all or none of them are smoothed.
    pub matrices: &'a [SmoothedWeight<'a>],
    pub rounding: Rounding,
    pub propagation: ErrorPropagation<'a, B>,
}

impl<B: Backend> GptqTask<'_, B> {
    /// The task of one of its matrices.
    pub fn member(&self, index: usize) -> Self {
        let count = self.matrices.len();
        let propagation = match self.propagation {
            ErrorPropagation::None => ErrorPropagation::None,
            ErrorPropagation::SharedCorrection(shared) => ErrorPropagation::SharedCorrection(shared),
            ErrorPropagation::InputErrors(stack) => ErrorPropagation::InputErrors(stack.member(index, count)),
            ErrorPropagation::WantedOutputs(stack) => ErrorPropagation::WantedOutputs(stack.member(index, count)),
        };
        Self { matrices: &self.matrices[index..=index], rounding: self.rounding, propagation }
    }
}
