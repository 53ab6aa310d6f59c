//! The arguments and results of a [`Backend`](crate::Backend)'s operations.

use std::ops::Range;

use narrowcast_codec::{Format, Stored};

use crate::{BackendTypes, View};

/// `input[tokens] * weight^T + bias`.
pub struct Product<'a, B: BackendTypes> {
    /// The rows of the input and of the output.
    pub tokens: Range<usize>,
    /// Some rows of an `[out, in]` matrix.
    pub weight: WeightOperand<'a, B>,
    /// The column of the output that the first of those rows gives.
    pub column: usize,
    /// One row, with a value for each row of the whole matrix.
    pub bias: Option<View<'a, B>>,
}

/// Where a product's weight is.
pub enum WeightOperand<'a, B: BackendTypes> {
    /// On the host.
    Stored(Stored<'a>),
    /// On the device.
    Staged(&'a B::Staged),
}

/// Whether an operation has one number for each row or for each column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// Each row.
    Rows,
    /// Each column.
    Columns,
}

/// Rounds each of a stack of weights so that its error `E` keeps `trace(E^T H E)` small. Inputs are taken from the last to the first,
/// each to the best value given those before it: GPTQ (Frantar et al., 2022) in the form of Chee et al., 2023.
pub struct GptqProblem<'a, B: BackendTypes> {
    /// The weights, each `[in, out]`.
    pub target: View<'a, B>,
    /// The damped Hessian `H` of each.
    pub hessian: View<'a, B>,
    /// Their upper Cholesky factors.
    pub factor: View<'a, B>,
    /// The format whose grid the values are rounded to.
    pub format: Format,
    /// From [`Backend::choose_scales`](crate::Backend::choose_scales).
    pub scales: View<'a, B>,
    /// For each row of the weights, its row of the scales.
    pub groups: &'a [usize],
    /// How often each input is then rounded again, given all the others.
    pub sweeps: usize,
}

/// `x / sqrt(mean(x^2) + epsilon) * (offset + weight)`.
pub struct Normalization<'a, B: BackendTypes> {
    /// One row.
    pub weight: View<'a, B>,
    /// Added to the weight.
    pub offset: f32,
    /// Added under the root.
    pub epsilon: f32,
    /// Makes it a layer norm: the mean is removed first, and this row is added last.
    pub bias: Option<View<'a, B>>,
}

/// A rotary embedding. Angles are formed in f32.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    /// The size of a head.
    pub head_size: usize,
    /// The first element of a head that is rotated.
    pub start: usize,
    /// The angle of each pair at position 1.
    pub frequencies: &'a [f32],
    /// Multiplies the cosine and the sine.
    pub magnitude: f32,
    /// Whether pair `j` is elements `2j` and `2j + 1`, rather than `j` and `j + pairs`.
    pub interleaved: bool,
}

/// Grouped-query attention. Each matrix holds its heads side by side.
pub struct AttentionOperands<'a, B: BackendTypes> {
    /// The queries.
    pub queries: View<'a, B>,
    /// The keys.
    pub keys: View<'a, B>,
    /// The values.
    pub values: View<'a, B>,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Multiplies the scores.
    pub scale: f32,
    /// Soft-caps the scaled scores.
    pub cap: Option<f32>,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    /// One row, with an extra logit for each head that takes weight and has no value.
    pub sinks: Option<View<'a, B>>,
    /// Further keys, in the same softmax.
    pub pooled: Option<PooledKeys<'a, B>>,
    /// Restricts each token to some keys: of the pooled ones, if there are such.
    pub indexer: Option<IndexerOperands<'a, B>>,
}

/// Entries that each stand for a run of tokens, and are the key and the value of every head. A token sees those whose
/// runs have ended.
pub struct PooledKeys<'a, B: BackendTypes> {
    /// As [`Backend::pool`](crate::Backend::pool) gives them.
    pub entries: View<'a, B>,
    /// The tokens in a run.
    pub ratio: usize,
}

/// Pools runs of tokens. Each channel of an entry is the mean of its run's values, weighed by the softmax of their logits.
pub struct PoolingOperands<'a, B: BackendTypes> {
    /// The values.
    pub values: View<'a, B>,
    /// A logit for each.
    pub logits: View<'a, B>,
    /// A row for each place in a run, which is added to the logits there.
    pub position_bias: View<'a, B>,
    /// Whether an entry is half as wide. It then pools the first halves of the run before with the second of its own.
    pub overlaps: bool,
}

impl<B: BackendTypes> PoolingOperands<'_, B> {
    /// The values of an entry.
    pub fn entry_size(&self) -> usize {
        if self.overlaps { self.values.columns / 2 } else { self.values.columns }
    }
}

/// Ranks key `s` for token `t` by the sum over heads of `weights[t, h] * relu(queries[t, h] . keys[s])`.
pub struct IndexerOperands<'a, B: BackendTypes> {
    /// The heads, side by side.
    pub queries: View<'a, B>,
    /// One head, for all of them.
    pub keys: View<'a, B>,
    /// A column for each head.
    pub weights: View<'a, B>,
    /// How many keys a token keeps. Ties go to the earlier key.
    pub kept: usize,
}

/// Gated DeltaNet's recurrence. Each query and key head is brought to unit length first.
pub struct DeltaRuleOperands<'a, B: BackendTypes> {
    /// All query heads, then all key heads, then all value heads.
    pub channels: View<'a, B>,
    /// For each value head the logit of the write strength, then for each the logit of the time step.
    pub gates: View<'a, B>,
    /// One row: the logarithm of each value head's decay rate.
    pub decay: View<'a, B>,
    /// One row, added to the logits of the time step.
    pub step_bias: View<'a, B>,
    /// Key heads.
    pub key_heads: usize,
    /// The size of a key head.
    pub key_size: usize,
}

/// Mamba-2's recurrence. With a time step `t`, a head's state becomes `exp(-rate * t) * state + t * input * B^T`, and
/// its output is `state * C + skip * input`.
pub struct StateSpaceOperands<'a, B: BackendTypes> {
    /// All heads' inputs, then each group's `B`, then each group's `C`.
    pub channels: View<'a, B>,
    /// For each head, the logit of the time step.
    pub steps: View<'a, B>,
    /// One row: the logarithm of each head's decay rate.
    pub decay: View<'a, B>,
    /// One row, added to the logits of the time step.
    pub step_bias: View<'a, B>,
    /// One row, with a value for each head.
    pub skip: View<'a, B>,
    /// Groups of heads.
    pub groups: usize,
    /// The size of a group's `B` and of its `C`.
    pub state_size: usize,
    /// No time step is shorter.
    pub least_step: f32,
}

impl<B: BackendTypes> StateSpaceOperands<'_, B> {
    /// The channels of all heads.
    pub fn width(&self) -> usize {
        self.channels.columns - 2 * self.groups * self.state_size
    }
}

/// Turns a hyper-connection's logits into weights (Xie et al., 2025).
///
/// The logits are one for each stream that it reads and, unless it only reads, one for each that it writes and then a
/// matrix from stream to stream. The weights have that matrix before those for writing, so that the two together mix
/// the streams and an output.
pub struct HyperOperands<'a, B: BackendTypes> {
    /// How many streams there are.
    pub streams: usize,
    /// One row, with a factor for each kind of logit.
    pub scales: View<'a, B>,
    /// One row, added to the scaled logits.
    pub base: View<'a, B>,
    /// Keeps weights and their sums above zero.
    pub epsilon: f32,
    /// The steps of Sinkhorn's iteration.
    pub iterations: usize,
}

/// The function of a gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU, by the tanh approximation.
    GeluTanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `max(x, 0)`.
    Relu,
    /// SiLU, where a gate is at most this limit, and a value lies within it of zero.
    ClampedSilu(f32),
}

/// How a router's logit becomes a score.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Score {
    /// By the softmax over all experts.
    Softmax,
    /// By its sigmoid.
    Sigmoid,
    /// By the root of its softplus.
    SqrtSoftplus,
}

/// How logits choose experts. Ties go to the lower number.
pub struct RouterOperands<'a, B: BackendTypes> {
    /// Experts for each token.
    pub chosen: usize,
    /// What gives the scores.
    pub score: Score,
    /// A row with the numbers of each token's experts in ascending order, if the scores only weigh them.
    pub listed: Option<View<'a, B>>,
    /// One row, added to the scores for choosing and not for weighing.
    pub bias: Option<View<'a, B>>,
    /// How many equal groups there are, and how many are kept, by the sum of their two best.
    pub groups: [usize; 2],
    /// Whether the chosen scores are divided by their sum.
    pub renormalize: bool,
    /// Multiplies the weights.
    pub scale: f32,
}
