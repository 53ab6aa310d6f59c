//! DeepSeek-V4's attention. One vector for each position is the key and the value of all heads.

use super::mixer::Indexer;

/// Attention over a window of tokens, and over entries that each pool a run of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CompressedAttention {
    /// Query heads.
    pub heads: usize,
    /// The size of each, and of the key.
    pub head_size: usize,
    /// How many of a head's last elements are rotated.
    pub rotary_size: usize,
    /// The query latent's size.
    pub query_rank: usize,
    /// Groups of heads. Each has its own rows of the first of two output projections.
    pub groups: usize,
    /// How many rows those are.
    pub group_rank: usize,
    /// Without one, it sees only its window.
    pub compressor: Option<Compressor>,
    /// What chooses among the pooled entries, if they are not all seen. It pools its own keys as the compressor does.
    pub indexer: Option<Indexer>,
}

/// Pools runs of tokens, with a softmax over the tokens for each channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compressor {
    /// The tokens in a run.
    pub ratio: usize,
    /// Whether an entry also pools the run before its own, from a second set of channels.
    pub overlaps: bool,
}

impl CompressedAttention {
    /// How many values a group's heads give.
    pub fn group_width(&self) -> usize {
        self.heads * self.head_size / self.groups
    }
}

impl Compressor {
    /// The rows of each of its two projections, for entries of this size.
    pub fn rows(self, entry_size: usize) -> usize {
        if self.overlaps { 2 * entry_size } else { entry_size }
    }
}
