//! Tells apart the tensors that share a [`Role`](crate::Role).

/// Which norm a tensor belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Norm {
    /// Before attention or Gated DeltaNet.
    BeforeMixer,
    /// Gemma's, after attention.
    AfterMixer,
    /// Before the feed-forward or the experts.
    BeforeFeedForward,
    /// Gemma's, after the feed-forward.
    AfterFeedForward,
    /// Over each query head.
    Query,
    /// Over each key head.
    Key,
    /// Over latent attention's query latent.
    QueryLatent,
    /// Over its key and value latent.
    KvLatent,
    /// The indexer's layer norm.
    IndexerKey,
    /// Over each head of Gated DeltaNet's output.
    Delta,
    /// Before the head.
    Final,
}

/// With its role and site, this identifies a tensor of the forward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// The role's main tensor.
    #[default]
    Weight,
    /// Added to its output. Routed experts have one tensor, with a row for each.
    Bias,
    /// A norm's weight.
    Norm(Norm),
    /// Added to the router's scores for choosing experts, and not for weighing them.
    ChoiceBias,
    /// Gated DeltaNet's `A_log`.
    Decay,
}
