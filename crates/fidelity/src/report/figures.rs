//! What a report says of the predictions.

use narrowcast_text::{Sample, count_tokens};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
    /// How many records were empty, and were skipped.
    pub empty_records: u64,
    /// How many built-in chats went in as plain text, for want of a template that takes them.
    pub plain_chats: u64,
}

impl TextReport {
    #[doc(hidden)]
    pub fn of(sample: &Sample) -> Self {
        Self {
            name: sample.name.clone(),
            sequences: sample.sequences.len() as u64,
            tokens: count_tokens(&sample.sequences),
            cut_records: sample.cut_records as u64,
            empty_records: sample.empty_records as u64,
            plain_chats: sample.plain_chats as u64,
        }
    }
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
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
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

/// The figures on one text, and the limits that they were held to.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct TextFigures {
    /// The text.
    pub text: TextReport,
    /// The mean KL divergence on it.
    #[schemars(with = "Option<f64>")]
    pub mean_kl: f64,
    /// Its standard error.
    #[schemars(with = "Option<f64>")]
    pub kl_standard_error: f64,
    /// The baseline's mean KL divergence.
    pub baseline_kl: Option<f64>,
    /// The largest `mean_kl` that passes.
    pub max_kl: f64,
    /// The divergence that 99% of its tokens do not exceed.
    #[schemars(with = "Option<f64>")]
    pub p99_kl: f64,
    /// The top-1 agreement.
    pub top1: f64,
    /// The smallest that passes.
    pub min_top1: f64,
    /// The candidate's perplexity.
    #[schemars(with = "Option<f64>")]
    pub perplexity: f64,
    /// The source's.
    #[schemars(with = "Option<f64>")]
    pub source_perplexity: f64,
    /// The figures on the assistant's turns, if it has chats.
    pub assistant: Option<AssistantReport>,
}

/// The predictions of what the assistant says in a user's chats, with the token that ends each turn.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct AssistantReport {
    /// How many tokens that is.
    pub tokens: u64,
    /// The mean KL divergence on them.
    #[schemars(with = "Option<f64>")]
    pub mean_kl: f64,
    /// Its standard error.
    #[schemars(with = "Option<f64>")]
    pub kl_standard_error: f64,
    /// The baseline's mean KL divergence on them.
    pub baseline_kl: Option<f64>,
    /// The largest `mean_kl` that passes, if any limit applies.
    pub max_kl: Option<f64>,
    /// The top-1 agreement on them.
    pub top1: f64,
    /// The mean KL divergence on the chats' other tokens.
    #[schemars(with = "Option<f64>")]
    pub prompt_kl: f64,
    /// How many whole turns there are.
    pub turns: u64,
    /// Those that the candidate's greedy decoding would give word for word.
    pub reproduced: u64,
    /// Those that the source's would.
    pub source_reproduced: u64,
    /// Those in which both rank the same token first throughout.
    pub same_as_source: u64,
}

/// What stands for a sound conversion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum BaselineKind {
    /// The source, rounded to the nearest values of the candidate's formats.
    PlainRounding,
    /// The source in plain MXFP4, since a logits file or a server does not say what made it.
    PlainMxfp4,
    /// The candidate with noise of the size of its formats' rounding, since the source is a file.
    SimulatedRounding,
}

/// The baseline on the same tokens.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct BaselineReport {
    /// What it is.
    pub kind: BaselineKind,
    /// Its mean KL divergence.
    pub mean_kl: f64,
    /// Its top-1 agreement.
    pub top1: f64,
    /// The standard error of the difference between the candidate's divergence and its own, token by token.
    #[schemars(with = "Option<f64>")]
    pub gap_standard_error: f64,
    /// How many times its divergence a sound candidate may have, beside the error bar.
    pub margin: f64,
}

/// The model that the source was tuned from.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct BaseReport {
    /// As it was given.
    pub name: String,
    /// The mean KL divergence from the source of the base, plainly rounded to the candidate's formats.
    #[schemars(with = "Option<f64>")]
    pub converted_kl: f64,
    /// The standard error of `update_kept`.
    pub update_standard_error: Option<f64>,
    /// The share of the change in a tensor's weights that the candidate has: the median over the tuned tensors.
    pub weights_kept: Option<f64>,
}

/// How much a conversion has lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LossLevel {
    /// No more than rounding to BF16 costs.
    Negligible,
    /// What FP8 usually costs.
    Small,
    /// What calibrated MXFP4 usually costs.
    Moderate,
    /// Enough to change answers.
    Heavy,
}

/// The loss on the text where it is largest, whether or not the conversion is sound.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct LossReport {
    /// Its size.
    pub level: LossLevel,
    /// The same in words, with the figures.
    pub summary: String,
    /// What would lose less.
    pub advice: Option<String>,
}
