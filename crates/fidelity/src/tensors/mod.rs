//! Holds every tensor of the candidate against its source, whether or not the text reaches it.

mod comparison;
mod difference;
mod pair;
mod smoothing;

pub(crate) use comparison::{TensorComparison, Turn};
pub(crate) use difference::not_finite;
