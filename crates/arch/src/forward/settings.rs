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
    /// The rotary embedding.
    pub rotary: Rotary,
    /// Multiplies the scores.
    pub score_scale: f32,
    /// Soft-caps the scores.
    pub score_cap: Option<f32>,
}

/// The settings of the forward pass.
#[derive(Clone, Debug, PartialEq)]
pub struct ForwardSettings {
    /// Added under the root of each RMS norm.
    pub norm_epsilon: f32,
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
}

impl ForwardSettings {
    /// What is added to a norm's stored weight.
    pub fn norm_offset(&self, norm: Norm) -> f32 {
        if norm == Norm::Delta { 0.0 } else { self.norm_offset }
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
            ("the activation", self.activation != other.activation),
            ("the routing", self.routing != other.routing),
        ];
        parts.into_iter().filter(|(_, differs)| *differs).map(|(part, _)| part).collect()
    }
}
