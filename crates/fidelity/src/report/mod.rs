//! What the jobs found. In JSON, a figure that is not finite is null.

mod candidates;
mod figures;
mod subjects;
mod tensors;

use narrowcast_compute::DeviceReport;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::candidates::*;
pub use self::figures::*;
pub use self::subjects::*;
pub use self::tensors::*;

/// Whether a candidate is still its source, and by how much it differs.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct VerifyReport {
    /// The version of this format: 1.
    pub version: u32,
    /// The source, as it was given.
    pub source: String,
    /// The candidate, as it was given.
    pub candidate: String,
    /// The source's files.
    pub judged_source: JudgedModel,
    /// The candidate's.
    pub judged_candidate: JudgedModel,
    /// The program that compared them, with its version and commit.
    pub program: String,
    /// Whether the conversion is sound, and within every limit that was given. `loss` says how good it is.
    pub passed: bool,
    /// What went wrong: the config first, then tensors in the order that they run, then the figures.
    pub failures: Vec<Failure>,
    /// How much was lost.
    pub loss: LossReport,
    /// The limits for all tokens together. Of several texts, each is held to its own.
    pub limits: Limits,
    /// The tokens of all texts, which the figures at this level are of.
    pub text: TextReport,
    /// The figures on each text.
    pub texts: Vec<TextFigures>,
    /// The mean over tokens of KL(source || candidate), in nats.
    #[schemars(with = "Option<f64>")]
    pub mean_kl: f64,
    /// Its standard error, from runs of 32 tokens, since neighbours are alike.
    #[schemars(with = "Option<f64>")]
    pub kl_standard_error: f64,
    /// Its tails.
    pub kl_percentiles: Percentiles,
    /// Its distribution.
    pub kl_histogram: Histogram,
    /// The share of tokens at which both models rank the same token first.
    pub top1: f64,
    /// The candidate's perplexity.
    #[schemars(with = "Option<f64>")]
    pub perplexity: f64,
    /// The source's.
    #[schemars(with = "Option<f64>")]
    pub source_perplexity: f64,
    /// The figures on the assistant's turns, if a text has chats.
    pub assistant: Option<AssistantReport>,
    /// What the default limits come from. There is none if both sides are files.
    pub baseline: Option<BaselineReport>,
    /// The share of a fine-tune's change in predictions that the candidate keeps: 0 for the base, and 1 for the source.
    pub update_kept: Option<f64>,
    /// The mean KL divergence of the base from the source, if a base is known.
    pub base_kl: Option<f64>,
    /// More on that base.
    pub base: Option<BaseReport>,
    /// The difference after each layer. Empty unless both sides are checkpoints.
    pub layers: Vec<LayerReport>,
    /// The mean of the layers' `routing_changed`.
    pub routing_changed: Option<f64>,
    /// The tokens with the largest divergence.
    pub worst_tokens: Vec<TokenReport>,
    /// The comparison of the weights, if both sides are checkpoints.
    pub tensors: Option<TensorsReport>,
    /// The candidate's tensors that the text never used, so that no figure but `tensors` covers them.
    pub unused_tensors: Vec<UnusedTensors>,
    /// How activations were rounded. Without it, the figures cover the weights alone.
    pub activations: Option<Vec<RoundedInputs>>,
    /// The engine, the GPU and any flags whose kernels round them so.
    pub served_as: Option<String>,
    /// How much the figures cover, if the candidate is a server.
    pub server: Option<ServerReport>,
    /// Whether the verdict was written into the candidate's manifest and card.
    pub recorded: bool,
    /// Whether a batch took the measurements from its last run, since only the limits had changed.
    pub reused_measurements: bool,
    /// What these two kinds of input cannot show.
    pub unavailable: Vec<String>,
    /// What the user should know.
    pub warnings: Vec<String>,
    /// Where the models ran.
    pub device: DeviceReport,
    /// The most memory that the run was planned to take.
    pub memory_bytes: u64,
    /// Whether activations waited in the scratch folder.
    pub spilled: bool,
    /// How long it took.
    pub seconds: f64,
}

/// A part of the gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Check {
    /// The configs describe the same function, context and stop tokens, and the tensors as they are.
    Config,
    /// The tokenizer and the chat template give the same tokens.
    Tokenizer,
    /// The candidate has the fine-tune's update.
    Update,
    /// A tensor is present and near its source.
    Tensor,
    /// `check` finds no problem: the files are whole, and the engine reads them rightly.
    Serving,
    /// The mean divergence is within its limit.
    MeanKl,
    /// The top-1 agreement is within its limit.
    Top1,
    /// The assistant's turns are within their limits.
    Assistant,
    /// The perplexity is within its limit.
    Perplexity,
    /// The tail of the divergence is within its limit.
    Tail,
    /// The candidate is no worse than the last release.
    Previous,
}

/// A check that failed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Failure {
    /// Which.
    pub check: Check,
    /// What was found, and where.
    pub message: String,
    /// The layer at fault. For a figure, the one where the error grows most.
    pub layer: Option<u64>,
    /// The tensor at fault, under its published name.
    pub tensor: Option<String>,
}

impl Failure {
    /// One that lies in no layer or tensor.
    #[doc(hidden)]
    pub fn new(check: Check, message: impl Into<String>) -> Self {
        Self { check, message: message.into(), layer: None, tensor: None }
    }
}

/// The limits on the figures.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Limits {
    /// The largest `mean_kl` that passes.
    pub max_kl: f64,
    /// The smallest `top1` that passes.
    pub min_top1: f64,
    /// The candidate's coarsest kind of format: `unquantized`, `fp8`, `nvfp4`, `int4` or `mxfp4`.
    pub defaults: String,
    /// The mean probability of the source's likeliest token.
    pub source_confidence: f64,
    /// Whether the defaults are wide constants, for want of a baseline.
    pub widened: bool,
}
