//! What the jobs found. In JSON, a figure that is not finite is null.

use narrowcast_compute::DeviceReport;
use schemars::JsonSchema;
use serde::Serialize;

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
    /// Whether there is no failure.
    pub passed: bool,
    /// What went wrong: the config first, then tensors in the order that they run, then the figures.
    pub failures: Vec<Failure>,
    /// What the figures were held to.
    pub limits: Limits,
    /// The tokens.
    pub text: TextReport,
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Check {
    /// The config describes the same function, and the tensors as they are.
    Config,
    /// The tokenizer gives the same tokens.
    Tokenizer,
    /// A tensor is present and near its source.
    Tensor,
    /// The mean divergence is within its limit.
    MeanKl,
    /// The top-1 agreement is within its limit.
    Top1,
}

/// A check that failed.
#[derive(Clone, Debug, Serialize, JsonSchema)]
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

/// The limits on the figures.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Limits {
    /// The largest `mean_kl` that passes.
    pub max_kl: f64,
    /// The smallest `top1` that passes.
    pub min_top1: f64,
    /// Whose defaults apply: `unquantized`, `fp8` or `mxfp4`.
    pub defaults: String,
    /// The mean probability of the source's likeliest token.
    pub source_confidence: f64,
    /// Whether the defaults are the wider ones, for a mixture of experts with a confidence under 0.25.
    pub widened: bool,
}

/// The tokens of a run.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TextReport {
    /// Where they are from.
    pub name: String,
    /// How many sequences there are.
    pub sequences: u64,
    /// How many tokens they have in all.
    pub tokens: u64,
    /// How many records were cut at the length.
    pub cut_records: u64,
    /// How many built-in chats went in as plain text, for want of a template that takes them.
    pub plain_chats: u64,
}

/// The divergence that this share of the tokens does not exceed.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Percentiles {
    /// Half.
    #[schemars(with = "Option<f64>")]
    pub p50: f64,
    /// 90%.
    #[schemars(with = "Option<f64>")]
    pub p90: f64,
    /// 99%.
    #[schemars(with = "Option<f64>")]
    pub p99: f64,
    /// 99.9%.
    #[schemars(with = "Option<f64>")]
    pub p999: f64,
    /// All.
    #[schemars(with = "Option<f64>")]
    pub max: f64,
}

/// Tokens by their divergence, in four bins for each power of ten.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Histogram {
    /// Each bin's lower edge. The first bin also has all below it, and the last all above.
    pub edges: Vec<f64>,
    /// The tokens in each.
    pub counts: Vec<u64>,
}

/// The two models after one layer.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct LayerReport {
    /// The layer, from 0.
    pub layer: u64,
    /// The mean over tokens of the distance between the residual streams, relative to the source's norm.
    #[schemars(with = "Option<f64>")]
    pub error: f64,
    /// The share of tokens whose set of experts differs.
    pub routing_changed: Option<f64>,
}

/// One position. Tokens are given as text, or as `<id>` without a tokenizer.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TokenReport {
    /// Its sequence, from 0.
    pub sequence: u64,
    /// Its position there, from 0.
    pub position: u64,
    /// The divergence between the two predictions of what follows it.
    #[schemars(with = "Option<f64>")]
    pub kl: f64,
    /// The text up to and with it.
    pub context: String,
    /// What follows in the text.
    pub next: Option<String>,
    /// The source's likeliest token.
    pub source_top: String,
    /// Its probability.
    pub source_probability: f64,
    /// The candidate's likeliest token.
    pub candidate_top: String,
    /// Its probability.
    #[schemars(with = "Option<f64>")]
    pub candidate_probability: f64,
}

/// Every tensor against its source.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TensorsReport {
    /// How many the source has.
    pub compared: u64,
    /// How many have exactly the source's values.
    pub identical: u64,
    /// How many were compared after undoing a rescaling of channels that keeps the function.
    pub rescaled: u64,
    /// How many failed. `failures` lists the first hundred.
    pub failed: u64,
    /// Those nearest to their limits, or furthest past them.
    pub worst: Vec<TensorReport>,
}

/// One tensor against its source.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TensorReport {
    /// Its published name.
    pub name: String,
    /// How the candidate stores it.
    pub format: String,
    /// The Frobenius norm of the difference, over the source's.
    #[schemars(with = "Option<f64>")]
    pub relative_error: f64,
    /// The largest that passes.
    pub limit: f64,
}

/// Tensors that played no part, for one reason.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct UnusedTensors {
    /// Why.
    pub reason: String,
    /// Their published names.
    pub names: Vec<String>,
}

/// Quantized matrices whose inputs are treated alike.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct RoundedInputs {
    /// What the inputs are rounded to, in words.
    pub rounding: String,
    /// How many matrices there are.
    pub tensors: u64,
}
