//! What a server is to be started with.

use crate::{Engine, Parallel};

/// How an engine is to be started.
pub struct Launch<'a> {
    /// The engine.
    pub engine: Engine,
    /// The checkpoint.
    pub folder: &'a str,
    /// The ranks of a pipeline stage.
    pub parallel: Parallel,
    /// Pipeline stages.
    pub pp: usize,
    /// Whether the KV cache is FP8.
    pub fp8_cache: bool,
    /// The longest request, if it is not the model's own limit.
    pub context: Option<usize>,
    /// The share of each GPU, if it is not the engine's default.
    pub memory_fraction: Option<f64>,
}

/// A flag with its size, unless that is the default of 1.
pub(crate) fn size_flag(flag: &str, size: usize) -> Option<String> {
    (size > 1).then(|| format!("{flag} {size}"))
}
