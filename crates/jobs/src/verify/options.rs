//! What the jobs are asked to do.

use std::path::PathBuf;

use narrowcast_engines::Engine;
use narrowcast_fidelity::gate::Thresholds;
use narrowcast_text::{Data, Sample, Selection};

use super::rounding::Serving;
use crate::{Error, Resources};

/// Which tokens a model is run on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TextOptions {
    /// A file, a folder, a pattern or a Hub dataset. Defaults to the tokens of a saved file, or the built-in text.
    pub file: Option<PathBuf>,
    /// Further texts. Each is held to the limits by itself.
    pub more_files: Vec<PathBuf>,
    /// Take only so many sequences of each.
    pub sequences: Option<usize>,
    /// The most tokens in a sequence. By default plain text is cut every 512, and records stay whole.
    pub length: Option<usize>,
    /// Draws the sequences at random. By default they are the first.
    pub seed: Option<u64>,
    /// Columns with names of their own, each as `FIELD=COLUMN`, or as a bare column of text or chats.
    pub columns: Vec<String>,
}

/// What to compare, and the limits to hold it to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VerifyOptions {
    /// A folder, a Hub id, a saved reference or a logits file.
    pub source: PathBuf,
    /// PEFT adapters to merge into the source, in order. The source without them is then the base.
    pub adapters: Vec<PathBuf>,
    /// The model that the source was tuned from.
    pub base: Option<PathBuf>,
    /// A folder, a Hub id, a logits file, or the URL of a vLLM or SGLang server.
    pub candidate: PathBuf,
    /// The tokens.
    pub text: TextOptions,
    /// The largest mean KL divergence that passes. The default follows from plain rounding of the source.
    pub max_kl: Option<f64>,
    /// The smallest top-1 agreement that passes, from 0 to 1. The default follows the same.
    pub min_top1: Option<f64>,
    /// The largest relative error of a tensor that passes. The default follows the same.
    pub max_tensor_error: Option<f64>,
    /// The largest 99th percentile of the KL divergence that passes.
    pub max_p99_kl: Option<f64>,
    /// The largest perplexity that passes, as a multiple of the source's.
    pub max_perplexity_ratio: Option<f64>,
    /// The largest mean KL divergence on the assistant's turns that passes.
    pub max_assistant_kl: Option<f64>,
    /// The smallest share of the assistant's turns that greedy decoding must reproduce, from 0 to 1.
    pub min_reproduced: Option<f64>,
    /// The last release's report, as JSON. The candidate must be no further from its source than that release was.
    pub previous: Option<PathBuf>,
    /// Round the input of each of the candidate's quantized matrices, as `engine` does on `gpu`. Defaults to true.
    pub activations: bool,
    /// Defaults to vLLM, or to SGLang for a checkpoint that only it reads.
    pub engine: Option<Engine>,
    /// A name from `capacity`'s list, or a TOML file. Defaults to an H100.
    pub gpu: Option<String>,
    /// How many of its likeliest tokens a server is asked for. Defaults to 20.
    pub top_logprobs: Option<usize>,
    /// Which of its models is asked, if it has several.
    pub served_model: Option<String>,
    /// Write the verdict and the figures into the candidate's manifest and card.
    pub record: bool,
    /// Limits on what the job uses.
    pub resources: Resources,
}

/// Which logits to write.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LogitsOptions {
    /// A folder or a Hub id.
    pub model: PathBuf,
    /// PEFT adapters to merge into it, in order.
    pub adapters: Vec<PathBuf>,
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
    /// PEFT adapters to merge into it, in order.
    pub adapters: Vec<PathBuf>,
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
    /// Sets the first text, and any further ones.
    pub fn set_files(&mut self, files: impl IntoIterator<Item = PathBuf>) {
        let mut files = files.into_iter();
        self.file = files.next();
        self.more_files = files.collect();
    }

    pub(crate) fn open(&self, resources: &Resources) -> Result<Vec<Data>, Error> {
        self.file.iter().chain(&self.more_files).map(|name| crate::data::open(name, resources)).collect()
    }

    pub(crate) fn selection(&self) -> Result<Selection, Error> {
        Selection::checked(self.sequences, self.length, self.seed, &self.columns).map_err(Error::options)
    }
}

impl VerifyOptions {
    pub(super) fn serving(&self) -> Serving<'_> {
        Serving { engine: self.engine, gpu: self.gpu.as_deref() }
    }

    pub(super) fn thresholds(&self) -> Result<Thresholds, Error> {
        let Self {
            max_kl,
            min_top1,
            max_tensor_error,
            max_p99_kl,
            max_perplexity_ratio,
            max_assistant_kl,
            min_reproduced,
            ..
        } = *self;
        let sizes = [
            ("--max-kl", max_kl),
            ("--max-tensor-error", max_tensor_error),
            ("--max-p99-kl", max_p99_kl),
            ("--max-assistant-kl", max_assistant_kl),
        ];
        for (flag, value) in sizes {
            if let Some(value) = value.filter(|value| !(0.0..f64::INFINITY).contains(value)) {
                return Err(Error::options(format!("{flag} {value} is not a finite number from 0 on")));
            }
        }
        for (flag, share) in [("--min-top1", min_top1), ("--min-reproduced", min_reproduced)] {
            if let Some(share) = share.filter(|share| !(0.0..=1.0).contains(share)) {
                return Err(Error::options(format!("{flag} {share} is not a share from 0 to 1. For 90%, give 0.9")));
            }
        }
        if let Some(ratio) = max_perplexity_ratio.filter(|ratio| !(1.0..f64::INFINITY).contains(ratio)) {
            let problem =
                format!("--max-perplexity-ratio {ratio} is not a finite number from 1 on. For 5% more, give 1.05");
            return Err(Error::options(problem));
        }
        Ok(Thresholds {
            max_kl,
            min_top1,
            max_tensor_error,
            max_p99_kl,
            max_perplexity_ratio,
            max_assistant_kl,
            min_reproduced,
        })
    }

    /// Refuses a limit on the assistant's turns that nothing would be held to.
    pub(super) fn check_has_turns(&self, samples: &[Sample]) -> Result<(), Error> {
        let has_limit = self.max_assistant_kl.or(self.min_reproduced).is_some();
        if has_limit && samples.iter().all(|sample| sample.turns.is_empty()) {
            return Err(Error::options(
                "--max-assistant-kl and --min-reproduced need chats. Give a --text whose records have an assistant's `messages`",
            ));
        }
        Ok(())
    }

    /// Options with every other field at its default.
    pub fn new(source: impl Into<PathBuf>, candidate: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            adapters: Vec::new(),
            base: None,
            candidate: candidate.into(),
            text: TextOptions::default(),
            max_kl: None,
            min_top1: None,
            max_tensor_error: None,
            max_p99_kl: None,
            max_perplexity_ratio: None,
            max_assistant_kl: None,
            min_reproduced: None,
            previous: None,
            activations: true,
            engine: None,
            gpu: None,
            top_logprobs: None,
            served_model: None,
            record: false,
            resources: Resources::default(),
        }
    }
}

impl LogitsOptions {
    /// Options with every other field at its default.
    pub fn new(model: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            model: model.into(),
            adapters: Vec::new(),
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
            adapters: Vec::new(),
            output: output.into(),
            text: TextOptions::default(),
            with_head: false,
            overwrite: false,
            resources: Resources::default(),
        }
    }
}
