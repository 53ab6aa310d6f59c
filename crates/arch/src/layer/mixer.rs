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
    /// Set if queries and keys are normalized.
    pub qk_norm: Option<NormSpan>,
    /// Whether each query head is followed by a sigmoid gate for that head's output.
    pub output_gate: bool,
    /// Whether each head has one extra logit, which takes weight and has no value.
    pub sinks: bool,
    /// Whether the query, key and value projections are stored as one matrix.
    pub is_fused: bool,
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
    /// Whether it attends to the keys that an earlier layer's indexer has chosen.
    pub shares_indexer: bool,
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
    /// How its input projections are stored.
    pub projections: DeltaProjections,
}

/// How Gated DeltaNet's input projections are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeltaProjections {
    /// `in_proj_qkvz` and `in_proj_ba`, each with the rows of one key head after those of another.
    ByKeyHead,
    /// `in_proj_qkv`, which has all queries, then all keys and then all values, and `in_proj_z`, `in_proj_b` and `in_proj_a`.
    Separate,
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

    /// Its indexer, if it has one.
    pub fn indexer(&self) -> Option<Indexer> {
        match self {
            Self::Latent(latent) => latent.indexer,
            Self::Attention(_) | Self::DeltaNet(_) => None,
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

    /// The matrices that read its input, each with its module, its role and its number of rows.
    pub(crate) fn input_projections(&self) -> Vec<(&'static str, Role, usize)> {
        let [queries, keys, values] = self.input_rows();
        if self.is_fused {
            vec![("qkv_proj", Role::QueryKeyValue, queries + keys + values)]
        } else {
            vec![("q_proj", Role::Query, queries), ("k_proj", Role::Key, keys), ("v_proj", Role::Value, values)]
        }
    }
}

impl LatentAttention {
    /// Whether a token attends only to the keys that some indexer has chosen.
    pub fn is_sparse(&self) -> bool {
        self.indexer.is_some() || self.shares_indexer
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

impl DeltaNet {
    /// The matrices that read its input, each with its module, its role and its number of rows.
    pub(crate) fn input_projections(&self) -> Vec<(&'static str, Role, usize)> {
        let values = self.value_heads * self.value_size;
        match self.projections {
            DeltaProjections::ByKeyHead => vec![
                ("in_proj_qkvz", Role::DeltaInput, self.convolved_channels() + values),
                ("in_proj_ba", Role::DeltaGates, 2 * self.value_heads),
            ],
            DeltaProjections::Separate => vec![
                ("in_proj_qkv", Role::DeltaInput, self.convolved_channels()),
                ("in_proj_z", Role::DeltaOutputGate, values),
                ("in_proj_b", Role::DeltaGates, self.value_heads),
                ("in_proj_a", Role::DeltaDecayGate, self.value_heads),
            ],
        }
    }

    /// The queries, keys and values, which pass the convolution.
    pub fn convolved_channels(&self) -> usize {
        2 * self.key_heads * self.key_size + self.value_heads * self.value_size
    }
}
