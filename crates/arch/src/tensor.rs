//! One tensor of a model: what it is for, and where it sits.

use crate::role::Role;

/// Where in the model a tensor sits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    /// The decoder layer. Draft layers are numbered on from the last one.
    pub layer: Option<usize>,
    /// The routed expert.
    pub expert: Option<usize>,
    /// Whether it belongs to multi-token prediction, which plays no part in the logits.
    pub draft: bool,
}

/// One logical tensor. A matrix is `[out, in]`, and each routed expert's is a tensor of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    /// The published name. Where experts are published stacked, the name that engines give one expert.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// Which of that role's tensors it is.
    pub parameter: Parameter,
    /// Where it sits.
    pub site: Site,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Whether a checkpoint may omit it, as a copy of another tensor or as one that nothing reads.
    pub optional: bool,
}

impl TensorSpec {
    /// The main tensor of a role, outside the layers.
    pub fn new(name: String, role: Role, shape: &[usize]) -> Self {
        Self { name, role, parameter: Parameter::Weight, site: Site::default(), shape: shape.to_vec(), optional: false }
    }

    /// The name of the layer that this is the weight of.
    pub fn module(&self) -> &str {
        self.name.strip_suffix(".weight").unwrap_or(&self.name)
    }

    /// Whether it is the weight of a linear layer or of an embedding.
    pub fn is_matrix(&self) -> bool {
        self.shape.len() == 2 && self.name.ends_with(".weight")
    }

    /// Whether it is the weight of a linear layer that engines can take quantized.
    pub fn is_quantizable(&self) -> bool {
        self.role.split().is_some() && self.is_matrix()
    }

    /// Whether it is the embedding or the head. Those are quantized only where a rule names them.
    pub fn spans_vocabulary(&self) -> bool {
        self.role.spans_vocabulary() && !self.site.draft && self.is_matrix()
    }
}

/// Which norm a tensor belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Norm {
    /// Before the branch that has this index in its layer.
    BranchInput(u8),
    /// After that branch.
    BranchOutput(u8),
    /// Over the sum of the branches of the connection that has this index.
    Sum(u8),
    /// Over queries.
    Query,
    /// Over keys.
    Key,
    /// Over latent attention's query latent.
    QueryLatent,
    /// Over its key and value latent.
    KvLatent,
    /// Over the keys that a compressor has pooled.
    Pooled,
    /// Over the indexer's keys.
    IndexerKey,
    /// Over each head of Gated DeltaNet's output.
    Delta,
    /// Over each group of Mamba-2's output.
    Mamba,
    /// Before a router that reads the stream itself.
    Router,
    /// Over each layer's part of the projected embedding.
    PerLayerInput,
    /// Over what a layer makes of that.
    PerLayerOutput,
    /// Before the head.
    Final,
}

/// With its role and site, this identifies a tensor of the forward pass.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Parameter {
    /// The role's main tensor.
    #[default]
    Weight,
    /// Added to its output. Routed experts have one tensor, with a row for each.
    Bias,
    /// A norm's weight.
    Norm(Norm),
    /// Added to the router's scores for choosing experts, and not for weighing them.
    ChoiceBias,
    /// Multiplies each expert's routing weight.
    ExpertScale,
    /// The numbers of the experts for each token id.
    ExpertTable,
    /// A recurrent mixer's `A_log`.
    Decay,
    /// Mamba-2's `dt_bias`.
    StepBias,
    /// Mamba-2's `D`.
    Skip,
    /// Added to a compressor's logits, by a token's place in its run.
    PositionBias,
    /// A tensor of the hyper-connection that has this index in its layer.
    Hyper(u8, HyperPart),
}

/// One of a hyper-connection's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HyperPart {
    /// The matrix from all streams to the logits of their weights.
    Projection,
    /// Added to those logits.
    Base,
    /// Multiplies each kind of them first.
    Scale,
}
