//! The blocks that mix tokens. Each ends in a projection onto the residual stream.

use super::compressed::CompressedAttention;
use super::recurrent::{DeltaNet, Mamba};
use crate::role::Role;

/// A block that mixes the tokens of a sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Grouped-query attention.
    Attention(Attention),
    /// Multi-head latent attention.
    Latent(LatentAttention),
    /// Attention over a window, and over keys that are pooled from all earlier tokens.
    Compressed(CompressedAttention),
    /// Gated DeltaNet, which is linear attention.
    DeltaNet(DeltaNet),
    /// Mamba-2, which is a selective state space.
    Mamba(Mamba),
}

/// How a mixer shares its keys and values, or the inputs of its indexer, with those of other layers. Those wait in a
/// numbered slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// It leaves its own there.
    Leaves(usize),
    /// It has none of its own, and takes what was left there last.
    Takes(usize),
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
    /// Set if queries and keys are normalized.
    pub qk_norm: Option<NormSpan>,
    /// Whether each query head is followed by a sigmoid gate for that head's output.
    pub output_gate: bool,
    /// Whether each head has one extra logit, which takes weight and has no value.
    pub sinks: bool,
    /// Whether the query, key and value projections are stored as one matrix.
    pub is_fused: bool,
    /// Whether the key projection gives the values too.
    pub keys_are_values: bool,
    /// Whether each value head is normalized, without a weight.
    pub normalizes_values: bool,
    /// Set if it shares its keys and values.
    pub sharing: Option<Sharing>,
}

/// What one norm of queries or of keys runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormSpan {
    /// Each head by itself, with one weight for all of them.
    EachHead,
    /// All heads together.
    AllHeads,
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
    /// What chooses the keys, if attention is sparse and the layer makes that choice itself.
    pub indexer: Option<Indexer>,
    /// Set if it shares an indexer.
    pub sharing: Option<Sharing>,
}

/// The indexer of sparse attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Indexer {
    /// Query heads, which share one key.
    pub heads: usize,
    /// The size of each.
    pub head_size: usize,
}

impl Mixer {
    /// The role of its projection onto the stream.
    pub fn output_role(&self) -> Role {
        match self {
            Self::Attention(_) | Self::Latent(_) | Self::Compressed(_) => Role::AttentionOutput,
            Self::DeltaNet(_) => Role::DeltaOutput,
            Self::Mamba(_) => Role::MambaOutput,
        }
    }

    /// How many values that projection reads.
    pub fn output_width(&self) -> usize {
        match self {
            Self::Attention(attention) => attention.heads * attention.head_size,
            Self::Latent(latent) => latent.heads * latent.value_size,
            Self::Compressed(compressed) => compressed.groups * compressed.group_rank,
            Self::DeltaNet(delta) => delta.value_heads * delta.value_size,
            Self::Mamba(mamba) => mamba.channels(),
        }
    }

    /// Its query heads and its key and value heads, if it is softmax attention.
    pub fn attention_heads(&self) -> Option<[usize; 2]> {
        match self {
            Self::Attention(attention) => Some([attention.heads, attention.kv_heads]),
            Self::Latent(latent) => Some([latent.heads; 2]),
            Self::Compressed(compressed) => Some([compressed.heads, 1]),
            Self::DeltaNet(_) | Self::Mamba(_) => None,
        }
    }

    /// Its indexer, if it has one.
    pub fn indexer(&self) -> Option<Indexer> {
        match self {
            Self::Latent(latent) => latent.indexer,
            Self::Compressed(compressed) => compressed.indexer,
            Self::Attention(_) | Self::DeltaNet(_) | Self::Mamba(_) => None,
        }
    }

    /// How it shares with other layers, if it does.
    pub fn sharing(&self) -> Option<Sharing> {
        match self {
            Self::Attention(attention) => attention.sharing,
            Self::Latent(latent) => latent.sharing,
            Self::Compressed(_) | Self::DeltaNet(_) | Self::Mamba(_) => None,
        }
    }

    /// The values for each token that it leaves to later layers, if it leaves any.
    pub(crate) fn shared_width(&self) -> usize {
        match self {
            Self::Attention(attention) => 2 * attention.kv_heads * attention.head_size,
            _ => self.indexer().map_or(0, |indexer| indexer.widths().iter().sum()),
        }
    }
}

impl Attention {
    /// The rows of its query, key and value projections.
    pub fn input_rows(&self) -> [usize; 3] {
        let queries = self.heads * self.head_size;
        let keys = self.kv_heads * self.head_size;
        [if self.output_gate { 2 * queries } else { queries }, keys, keys]
    }

    /// Whether its keys and values are those of an earlier layer.
    pub fn takes_keys(&self) -> bool {
        matches!(self.sharing, Some(Sharing::Takes(_)))
    }

    /// The matrices that read its input, each with its module, its role and its number of rows.
    pub(crate) fn input_projections(&self) -> Vec<(&'static str, Role, usize)> {
        let [queries, keys, values] = self.input_rows();
        if self.is_fused {
            vec![("qkv_proj", Role::QueryKeyValue, queries + keys + values)]
        } else if self.keys_are_values {
            vec![("q_proj", Role::Query, queries), ("k_proj", Role::Key, keys)]
        } else {
            vec![("q_proj", Role::Query, queries), ("k_proj", Role::Key, keys), ("v_proj", Role::Value, values)]
        }
    }
}

impl LatentAttention {
    /// Whether a token attends only to the keys that some indexer has chosen.
    pub fn is_sparse(&self) -> bool {
        self.indexer.is_some() || self.sharing.is_some()
    }

    /// The size of a query or key head.
    pub fn key_size(&self) -> usize {
        self.plain_size + self.rotary_size
    }
}

impl Indexer {
    /// The values of a token's queries, of its key, and of the weights of its heads.
    pub fn widths(self) -> [usize; 3] {
        [self.heads * self.head_size, self.head_size, self.heads]
    }
}
