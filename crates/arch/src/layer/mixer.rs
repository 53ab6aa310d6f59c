//! The blocks that mix tokens. Each ends in a projection onto the residual stream.

use crate::role::Role;

/// A block that mixes the tokens of a sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Grouped-query attention.
    Attention(Attention),
    /// Multi-head latent attention.
    Latent(LatentAttention),
    /// Gated DeltaNet, which is linear attention.
    DeltaNet(DeltaNet),
}

/// Grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attention {
    /// Its module within the layer.
    pub module: &'static str,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The size of each head.
    pub head_size: usize,
    /// Whether the query, key and value projections have biases.
    pub input_bias: bool,
    /// Whether the output projection has one.
    pub output_bias: bool,
    /// Whether each query and key head is normalized.
    pub qk_norm: bool,
    /// Whether each query head is followed by a sigmoid gate for that head's output.
    pub output_gate: bool,
    /// Whether each head has one extra logit, which takes weight and has no value.
    pub sinks: bool,
}

/// Multi-head latent attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentAttention {
    /// Heads, each with its own key and value.
    pub heads: usize,
    /// The query latent's size. Without one, queries are projected directly.
    pub query_rank: Option<usize>,
    /// The key and value latent's size.
    pub kv_rank: usize,
    /// The part of a key head that is not rotated.
    pub plain_size: usize,
    /// The part that is.
    pub rotary_size: usize,
    /// The size of a value head.
    pub value_size: usize,
    /// Whether the projections onto the latents and onto the stream have biases.
    pub bias: bool,
    /// What chooses the keys, if attention is sparse.
    pub indexer: Option<Indexer>,
}

/// The indexer of sparse attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Indexer {
    /// Query heads, which share one key.
    pub heads: usize,
    /// The size of each.
    pub head_size: usize,
}

/// Gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaNet {
    /// Key heads.
    pub key_heads: usize,
    /// The size of a key head.
    pub key_size: usize,
    /// Value heads.
    pub value_heads: usize,
    /// The size of a value head.
    pub value_size: usize,
    /// Taps of the convolution.
    pub taps: usize,
}

impl Mixer {
    /// The role of its projection onto the stream.
    pub fn output_role(&self) -> Role {
        match self {
            Self::Attention(_) | Self::Latent(_) => Role::AttentionOutput,
            Self::DeltaNet(_) => Role::DeltaOutput,
        }
    }

    /// How many values that projection reads.
    pub fn output_width(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.heads * attention.head_size,
            Self::Latent(latent) => latent.heads * latent.value_size,
            Self::DeltaNet(delta) => delta.value_heads * delta.value_size,
        }
    }

    /// Its query heads and its key and value heads, if it is softmax attention.
    pub fn attention_heads(&self) -> Option<[usize; 2]> {
        match self {
            Self::Attention(attention) => Some([attention.heads, attention.kv_heads]),
            Self::Latent(latent) => Some([latent.heads; 2]),
            Self::DeltaNet(_) => None,
        }
    }

    /// Its indexer, if it is sparse attention.
    pub fn indexer(&self) -> Option<Indexer> {
        match self {
            Self::Latent(latent) => latent.indexer,
            Self::Attention(_) | Self::DeltaNet(_) => None,
        }
    }
}

impl LatentAttention {
    /// The size of a query or key head.
    pub fn key_size(&self) -> usize {
        self.plain_size + self.rotary_size
    }
}

impl DeltaNet {
    /// The queries, keys and values, which pass the convolution.
    pub fn convolved_channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }
}
