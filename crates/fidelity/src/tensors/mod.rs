//! Holds every tensor of the candidate against its source and against plain rounding, whether or not the text reaches it.
//!
//! `comparison` matches the tensors, `read` gives their rows, and `sums` adds those up. `difference` turns the sums into
//! figures, which a `pair` holds to its format's `tolerance`, once any `smoothing` is undone. `resemblance` sums up what
//! the gate needs to know of them all.

mod comparison;
mod difference;
mod pair;
mod read;
mod resemblance;
mod smoothing;
mod sums;
mod tolerance;

pub(crate) use comparison::{TensorComparison, TensorFindings, Turn};
pub(crate) use read::not_finite;
pub(crate) use tolerance::Tolerance;
