//! How a model is divided among ranks.

/// Both servers pad the vocabulary to this before they divide it.
pub const VOCAB_PADDING: usize = 64;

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
