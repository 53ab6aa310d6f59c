//! What a comparison of several candidates found.

use narrowcast_compute::DeviceReport;
use schemars::JsonSchema;
use serde::Serialize;

use super::TextReport;

/// How far each of several candidates is from their source.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CompareReport {
    /// The version of this format: 1.
    pub version: u32,
    /// The source, as it was given.
    pub source: String,
    /// The tokens of all texts.
    pub text: TextReport,
    /// Each text.
    pub texts: Vec<TextReport>,
    /// The source's perplexity on them.
    #[schemars(with = "Option<f64>")]
    pub source_perplexity: f64,
    /// In the order that they were given.
    pub candidates: Vec<CandidateReport>,
    /// The index of the one with the least mean KL divergence.
    pub best: u64,
    /// Every pair of them, from the best candidate's on.
    pub differences: Vec<Difference>,
    /// How many standard errors make a difference real. That grows with the number of pairs.
    pub standard_errors_for_real: f64,
    /// What the user should know.
    pub warnings: Vec<String>,
    /// Where the models ran.
    pub device: DeviceReport,
    /// The most memory that the run was planned to take.
    pub memory_bytes: u64,
    /// How long it took.
    pub seconds: f64,
}

/// One candidate's figures.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CandidateReport {
    /// As it was given.
    pub name: String,
    /// The size of all its tensors.
    pub weight_bytes: u64,
    /// The quantized formats among them.
    pub formats: Vec<String>,
    /// The mean over tokens of KL(source || candidate), in nats.
    #[schemars(with = "Option<f64>")]
    pub mean_kl: f64,
    /// Its standard error.
    #[schemars(with = "Option<f64>")]
    pub kl_standard_error: f64,
    /// The mean on each text.
    #[schemars(with = "Vec<Option<f64>>")]
    pub kl_by_text: Vec<f64>,
    /// The divergence that 99% of the tokens do not exceed.
    #[schemars(with = "Option<f64>")]
    pub p99_kl: f64,
    /// The share of tokens at which it ranks the same token first as the source.
    pub top1: f64,
    /// Its perplexity.
    #[schemars(with = "Option<f64>")]
    pub perplexity: f64,
    /// The figures on the assistant's turns, if a text has chats.
    pub assistant: Option<AssistantScore>,
    /// The engine and the GPU whose kernels its inputs were rounded as. Without it, the figures cover the weights alone.
    pub served_as: Option<String>,
}

/// A candidate's predictions of what the assistant says.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct AssistantScore {
    /// How many tokens that is.
    pub tokens: u64,
    /// The mean KL divergence on them.
    #[schemars(with = "Option<f64>")]
    pub mean_kl: f64,
    /// Its standard error.
    #[schemars(with = "Option<f64>")]
    pub kl_standard_error: f64,
    /// The top-1 agreement on them.
    pub top1: f64,
}

/// Two candidates, compared token by token.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Difference {
    /// The index of the one with the lower mean KL divergence.
    pub better: u64,
    /// That of the other.
    pub worse: u64,
    /// How much higher the other's is.
    #[schemars(with = "Option<f64>")]
    pub kl_gap: f64,
    /// The standard error of that. Both lose on the same tokens, so it is below what their own would suggest.
    #[schemars(with = "Option<f64>")]
    pub standard_error: f64,
    /// Whether the gap is too large to be chance.
    pub is_real: bool,
}
