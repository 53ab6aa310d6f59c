//! The GPUs that serve a model, and how it is divided among them.

use crate::Generation;

/// Both servers pad the vocabulary to this before they divide it.
pub const VOCAB_PADDING: usize = 64;

/// What a verdict is about, beside the checkpoint and the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cluster {
    /// The GPUs' generation.
    pub generation: Generation,
    /// The ranks of a pipeline stage.
    pub parallel: Parallel,
    /// The slots that each layer has beyond its experts.
    pub copies: ExpertCopies,
}

/// A number of ranks, and how many ways they divide the experts. Each expert is sliced `tp / ep` ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parallel {
    /// Ranks.
    pub tp: usize,
    /// Groups of experts.
    pub ep: usize,
    /// Groups with their own attention and requests.
    pub dp: usize,
}

/// Further slots in each layer, for copies of hot experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertCopies {
    /// Each expert has one slot.
    None,
    /// So many, which a map fills. An engine that cannot use the map serves without them.
    Mapped(usize),
    /// So many, which the engine's own balancer must fill.
    Balanced(usize),
}

impl Cluster {
    /// One GPU of the default generation.
    pub const ONE: Self = Self { generation: Generation::DEFAULT, parallel: Parallel::ONE, copies: ExpertCopies::None };

    /// One of its GPUs.
    pub fn one_rank(self) -> Self {
        Self { generation: self.generation, ..Self::ONE }
    }
}

impl Parallel {
    /// One rank.
    pub const ONE: Self = Self { tp: 1, ep: 1, dp: 1 };

    /// The ranks that divide a request's attention heads.
    pub fn attention_ranks(self) -> usize {
        self.tp / self.dp
    }

    /// The ranks that slice each expert.
    pub fn expert_slices(self) -> usize {
        self.tp / self.ep
    }
}
