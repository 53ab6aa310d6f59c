//! The settings of the forward pass.

use super::rotary::Rotary;
use super::routing::Routing;
use crate::tensor::Norm;

/// The nonlinearity of a feed-forward.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`.
    Silu,
    /// `gelu(gate) * up`, by the tanh approximation.
    GeluTanh,
    /// `relu(up)^2`, without a gate.
    SquaredRelu,
    /// `silu(gate) * up`, with both clamped first.
    ClampedSilu {
        /// The clamp.
        limit: f32,
    },
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, with both clamped first.
    ClampedSwiglu {
        /// The sigmoid's slope.
        alpha: f32,
        /// The clamp.
        limit: f32,
    },
}

/// The settings of one layer's softmax attention.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSettings {
    /// How many positions a token sees, its own included. `None` is all.
    pub window: Option<usize>,
    /// Whether the window starts at a multiple of its length, rather than sliding.
    pub is_chunked: bool,
    /// The rotary embedding.
    pub rotary: Rotary,
    /// Whether each query and key head is then normalized, without a weight.
    pub normalizes_heads: bool,
    /// Multiplies the scores.
    pub score_scale: f32,
    /// Soft-caps the scores.
    pub score_cap: Option<f32>,
}

/// The settings of hyper-connections.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HyperSettings {
    /// Keeps weights and their sums above zero.
    pub epsilon: f32,
    /// The steps of Sinkhorn's iteration, which bring a matrix of weights to rows and columns that sum to 1.
    pub iterations: usize,
}

/// The settings of the forward pass.
#[derive(Clone, Debug, PartialEq)]
pub struct ForwardSettings {
    /// Added under the root of each RMS norm.
    pub norm_epsilon: f32,
    /// The same in the norms over attention's latents and over the indexer's keys.
    pub(crate) inner_norm_epsilon: f32,
    pub(super) norm_offset: f32,
    /// Multiplies the embedding, but not a tied head.
    pub embedding_scale: f32,
    /// Multiplies each branch before it joins the residual stream.
    pub branch_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// Soft-caps the logits.
    pub logit_cap: Option<f32>,
    /// For each layer, its attention's, if it has softmax attention.
    pub attention: Vec<Option<AttentionSettings>>,
    /// How many keys the sparse-attention indexer keeps.
    pub indexed_keys: Option<usize>,
    /// Whether the indexer's rotary pairs are interleaved, rather than half-split.
    pub is_indexer_interleaved: bool,
    /// That of every feed-forward.
    pub activation: Activation,
    /// How experts are chosen.
    pub routing: Option<Routing>,
    /// Set if there are several residual streams.
    pub hyper: Option<HyperSettings>,
    /// The shortest time step of Mamba-2.
    pub least_time_step: f32,
}

impl ForwardSettings {
    /// What is added to a norm's stored weight.
    pub fn norm_offset(&self, norm: Norm) -> f32 {
        if norm == Norm::Delta { 0.0 } else { self.norm_offset }
    }

    /// What is added under a norm's root.
    pub fn epsilon_of(&self, norm: Norm) -> f32 {
        let is_inner = matches!(norm, Norm::QueryLatent | Norm::KvLatent | Norm::IndexerKey);
        if is_inner { self.inner_norm_epsilon } else { self.norm_epsilon }
    }

    pub(crate) fn each_attention(&mut self) -> impl Iterator<Item = &mut AttentionSettings> {
        self.attention.iter_mut().flatten()
    }

    /// What differs from the settings of another model with the same shapes, in words.
    pub fn differences(&self, other: &Self) -> Vec<&'static str> {
        let attention_differs = |differs: fn(&AttentionSettings, &AttentionSettings) -> bool| {
            let mut pairs = self.attention.iter().flatten().zip(other.attention.iter().flatten());
            pairs.any(|(own, other)| differs(own, other))
        };
        let scales = |of: &Self| [of.embedding_scale, of.branch_scale, of.logit_scale];
        let score_scales_differ = attention_differs(|own, other| own.score_scale != other.score_scale);
        let score_caps_differ = attention_differs(|own, other| own.score_cap != other.score_cap);
        let parts = [
            ("the norms' epsilon", self.norm_epsilon != other.norm_epsilon),
            ("a multiplier", scales(self) != scales(other) || score_scales_differ),
            ("a soft cap", self.logit_cap != other.logit_cap || score_caps_differ),
            ("the sliding windows", attention_differs(|own, other| own.window != other.window)),
            ("the indexer's top-k", self.indexed_keys != other.indexed_keys),
            ("the rotary embedding", attention_differs(|own, other| own.rotary != other.rotary)),
            (
                "the norm of queries and keys",
                attention_differs(|own, other| own.normalizes_heads != other.normalizes_heads),
            ),
            ("the hyper-connections", self.hyper != other.hyper),
            ("the shortest time step", self.least_time_step != other.least_time_step),
            ("the activation", self.activation != other.activation),
            ("the routing", self.routing != other.routing),
        ];
        parts.into_iter().filter(|(_, differs)| *differs).map(|(part, _)| part).collect()
    }
}
