//! The `capacity` job. It reads a config and headers, and no weights.
//!
//! `sizes` counts the whole model, and `cache` its KV cache. For one split over one kind of `gpu`, `ranks` gives each
//! rank's weights, `engines` fills what is left as vLLM and SGLang do, and `setup` puts those together. `search` ranks
//! the splits. `docs/capacity.md` gives the conventions and the evidence.

mod cache;
mod capacity;
mod engines;
mod gpu;
mod options;
mod ranks;
mod report;
mod search;
mod setup;
mod sizes;

pub use capacity::{capacity, of_conversion};
pub use options::{CapacityOptions, KvDtype};
pub use report::{CacheSize, CapacityReport, DecodeBounds, GroupSize, SchemeSize, Setup};

/// Why no report could be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An option is wrong, or the model cannot be reached.
    #[error(transparent)]
    Job(#[from] narrowcast_job::Error),
    /// The model cannot be read.
    #[error(transparent)]
    Source(#[from] narrowcast_weights::Error),
    /// The scheme does not apply to it.
    #[error(transparent)]
    Plan(#[from] narrowcast_plan::Error),
}

impl Error {
    fn options(problem: impl Into<String>) -> Self {
        narrowcast_job::Error::Options(problem.into()).into()
    }
}
