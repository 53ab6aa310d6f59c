//! What the jobs are asked to do.

use std::path::PathBuf;

use narrowcast_engines::Engine;
use narrowcast_fidelity::gate::Thresholds;
use narrowcast_text::Selection;

use super::rounding::Serving;
use crate::{Error, Resources};

/// Which tokens a model is run on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TextOptions {
    /// Plain text, or records in `.jsonl` or `.json`. Defaults to the tokens of a saved file, or the built-in text.
    pub file: Option<PathBuf>,
    /// Take only the first so many sequences.
    pub sequences: Option<usize>,
    /// The most tokens in a sequence. By default plain text is cut every 512, and records stay whole.
    pub length: Option<usize>,
}

/// What to compare, and the limits to hold it to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// A folder, a Hub id, a saved reference or a logits file.
    pub source: PathBuf,
    /// A folder, a Hub id or a logits file.
    pub candidate: PathBuf,
    /// The tokens.
    pub text: TextOptions,
    /// The largest mean KL divergence that passes. The default follows the candidate's coarsest format.
    pub max_kl: Option<f64>,
    /// The smallest top-1 agreement that passes, from 0 to 1. The default follows the same.
    pub min_top1: Option<f64>,
    /// The largest relative error of a tensor that passes. The default follows each tensor's format.
    pub max_tensor_error: Option<f64>,
    /// Round the input of each of the candidate's quantized matrices, as `engine` does on `gpu`. Defaults to true.
    pub activations: bool,
    /// Defaults to vLLM, or to SGLang for a checkpoint that only it reads.
    pub engine: Option<Engine>,
    /// A name from `capacity`'s list, or a TOML file. Defaults to an H100.
    pub gpu: Option<String>,
    /// Limits on what the job uses.
    pub resources: Resources,
}

/// Which logits to write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogitsOptions {
    /// A folder or a Hub id.
    pub model: PathBuf,
    /// The safetensors file to write.
    pub output: PathBuf,
    /// The tokens.
    pub text: TextOptions,
    /// Round activations as vLLM does on an H100.
    pub activations: bool,
    /// Replace an output that is not an earlier logits file.
    pub overwrite: bool,
    /// Limits on what the job uses.
    pub resources: Resources,
}

/// Which reference to save.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReferenceOptions {
    /// A folder or a Hub id.
    pub source: PathBuf,
    /// The safetensors file to write.
    pub output: PathBuf,
    /// The tokens.
    pub text: TextOptions,
    /// Include the source's head, for candidates that do not hold it unchanged.
    pub with_head: bool,
    /// Replace an output that is not an earlier reference.
    pub overwrite: bool,
    /// Limits on what the job uses.
    pub resources: Resources,
}

impl TextOptions {
    pub(super) fn selection(&self) -> Result<Selection, Error> {
        Selection::checked(self.sequences, self.length).map_err(Error::options)
    }
}

impl VerifyOptions {
    pub(super) fn serving(&self) -> Serving<'_> {
        Serving { engine: self.engine, gpu: self.gpu.as_deref() }
    }

    pub(super) fn thresholds(&self) -> Result<Thresholds, Error> {
        let Self { max_kl, min_top1, max_tensor_error, .. } = *self;
        for (flag, value) in [("--max-kl", max_kl), ("--max-tensor-error", max_tensor_error)] {
            if let Some(value) = value.filter(|value| !(0.0..f64::INFINITY).contains(value)) {
                return Err(Error::options(format!("{flag} {value} is not a finite number from 0 on")));
            }
        }
        if let Some(share) = min_top1.filter(|share| !(0.0..=1.0).contains(share)) {
            return Err(Error::options(format!("--min-top1 {share} is not a share from 0 to 1. For 90%, give 0.9")));
        }
        Ok(Thresholds { max_kl, min_top1, max_tensor_error })
    }

    /// Options with every other field at its default.
    pub fn new(source: impl Into<PathBuf>, candidate: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            candidate: candidate.into(),
            text: TextOptions::default(),
            max_kl: None,
            min_top1: None,
            max_tensor_error: None,
            activations: true,
            engine: None,
            gpu: None,
            resources: Resources::default(),
        }
    }
}

impl LogitsOptions {
    /// Options with every other field at its default.
    pub fn new(model: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            output: output.into(),
            text: TextOptions::default(),
            activations: false,
            overwrite: false,
            resources: Resources::default(),
        }
    }
}

impl ReferenceOptions {
    /// Options with every other field at its default.
    pub fn new(source: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            output: output.into(),
            text: TextOptions::default(),
            with_head: false,
            overwrite: false,
            resources: Resources::default(),
        }
    }
}
