//! What a tensor is for. Recipes and engine rules speak of roles, never of name patterns.

/// How tensor parallelism divides a linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// Each rank takes some output rows.
    Rows,
    /// Each rank takes some input columns.
    Columns,
    /// Each rank holds it all.
    Whole,
}

macro_rules! roles {
    ($($role:ident $name:literal in $group:literal $(split $split:ident)? => $doc:literal,)*) => {
        /// A tensor's part in the model. A bias has the role of its layer.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Role {
            $(#[doc = $doc] $role,)*
        }

        impl Role {
            const ALL: &[Self] = &[$(Self::$role,)*];

            /// The name in recipes and reports.
            pub fn name(self) -> &'static str {
                match self { $(Self::$role => $name,)* }
            }

            /// The wider name that also selects it.
            pub fn group(self) -> &'static str {
                match self { $(Self::$role => $group,)* }
            }

            /// How it is divided, for the linear layers that may be quantized. `None` for all others.
            pub fn split(self) -> Option<Split> {
                match self { $(Self::$role => None$(.or(Some(Split::$split)))?,)* }
            }
        }
    };
}

roles! {
    Embedding "embedding" in "embedding" => "The token embedding.",
    Head "lm-head" in "lm-head" => "The projection onto the vocabulary.",
    ScoreInput "score-input" in "score" => "The first layer of a reward model's head.",
    Score "score" in "score" => "What gives a classifier's or a reward model's scores.",
    Norm "norm" in "norm" => "Any normalization.",
    Query "query" in "attention" split Rows => "The query projection; under latent attention, its second half.",
    Key "key" in "attention" split Rows => "The key projection.",
    Value "value" in "attention" split Rows => "The value projection.",
    QueryKeyValue "query-key-value" in "attention" split Rows => "All queries, then all keys, then all values.",
    AttentionOutput "attention-output" in "attention" split Columns => "The projection after attention.",
    QueryLatent "query-latent" in "attention" split Whole => "Latent attention's `q_a_proj`.",
    KvLatent "kv-latent" in "attention" split Whole => "Latent attention's `kv_a_proj_with_mqa`.",
    KvExpand "kv-expand" in "attention" split Rows => "Latent attention's `kv_b_proj`.",
    GroupedOutput "grouped-output" in "attention" split Rows => "Compressed attention's `wo_a`.",
    CompressorValue "compressor-value" in "compressor" => "What a compressor pools.",
    CompressorGate "compressor-gate" in "compressor" => "The logits by which it weighs that.",
    Sinks "sinks" in "attention" => "One extra attention logit for each head.",
    KvScale "kv-scale" in "kv-scale" => "A scale for an FP8 KV cache.",
    IndexerQuery "indexer-query" in "indexer" split Whole => "The sparse-attention indexer's `wq_b`.",
    IndexerKey "indexer-key" in "indexer" split Whole => "The indexer's `wk`.",
    IndexerWeights "indexer-weights" in "indexer" => "The indexer's weights for its heads.",
    IndexerValue "indexer-value" in "indexer" => "What the indexer's compressor pools.",
    IndexerGate "indexer-gate" in "indexer" => "The logits by which it weighs that.",
    DeltaInput "delta-input" in "linear-attention" split Rows => "Gated DeltaNet's `in_proj_qkvz` or `in_proj_qkv`.",
    DeltaOutputGate "delta-output-gate" in "linear-attention" split Rows => "Gated DeltaNet's `in_proj_z`.",
    DeltaGates "delta-gates" in "linear-attention" => "Gated DeltaNet's `in_proj_ba` or `in_proj_b`.",
    DeltaDecayGate "delta-decay-gate" in "linear-attention" => "Gated DeltaNet's `in_proj_a`.",
    DeltaState "delta-state" in "linear-attention" => "Gated DeltaNet's convolution and decay.",
    DeltaOutput "delta-output" in "linear-attention" split Columns => "Gated DeltaNet's `out_proj`.",
    MambaInput "mamba-input" in "mamba" split Rows => "Mamba-2's `in_proj`.",
    MambaState "mamba-state" in "mamba" => "Mamba-2's convolution, decay, time step and skip connection.",
    MambaOutput "mamba-output" in "mamba" split Columns => "Mamba-2's `out_proj`.",
    MlpGate "mlp-gate" in "mlp" split Rows => "A dense feed-forward's gate.",
    MlpUp "mlp-up" in "mlp" split Rows => "A dense feed-forward's up projection.",
    MlpGateUp "mlp-gate-up" in "mlp" split Rows => "A dense feed-forward's gate, then its up projection.",
    MlpDown "mlp-down" in "mlp" split Columns => "A dense feed-forward's down projection.",
    Router "router" in "router" => "Chooses the experts.",
    ExpertGate "expert-gate" in "experts" split Rows => "A routed expert's gate.",
    ExpertUp "expert-up" in "experts" split Rows => "A routed expert's up projection.",
    ExpertGateUp "expert-gate-up" in "experts" split Rows => "gpt-oss's gate and up, on alternate rows.",
    ExpertDown "expert-down" in "experts" split Columns => "A routed expert's down projection.",
    LatentInput "latent-input" in "expert-latent" => "Projects onto the latent that routed experts read.",
    LatentOutput "latent-output" in "expert-latent" => "Projects their sum back onto the stream.",
    SharedGate "shared-gate" in "shared-experts" split Rows => "The shared expert's gate.",
    SharedUp "shared-up" in "shared-experts" split Rows => "The shared expert's up projection.",
    SharedDown "shared-down" in "shared-experts" split Columns => "The shared expert's down projection.",
    SharedWeight "shared-weight" in "router" => "Weighs the shared expert's output.",
    HyperConnection "hyper-connection" in "hyper-connection" => "Weighs and mixes several residual streams.",
    PerLayerEmbedding "per-layer-embedding" in "per-layer-input" => "A second embedding, with a part for each layer.",
    PerLayerProjection "per-layer-projection" in "per-layer-input" => "Gives each layer a part of the embedding too.",
    PerLayerGate "per-layer-gate" in "per-layer-input" => "Weighs a layer's part of those by the stream.",
    PerLayerOutput "per-layer-output" in "per-layer-input" => "Projects the result onto the stream.",
    LayerScalar "layer-scalar" in "norm" => "Multiplies the stream at the end of a layer.",
    MtpInput "mtp-input" in "mtp-projection" split Whole => "DeepSeek-V4's `e_proj` and `h_proj`.",
    MtpProjection "mtp-projection" in "mtp-projection" => "Joins the embedding and the hidden state in a draft layer.",
    Vision "vision" in "vision" => "Any tensor of a vision or audio tower, or of its projector.",
    Other "other" in "other" => "A tensor that the architecture does not account for.",
}

impl Role {
    /// Whether it belongs to a routed expert.
    pub fn is_routed(self) -> bool {
        matches!(self, Self::ExpertGate | Self::ExpertUp | Self::ExpertGateUp | Self::ExpertDown)
    }

    /// Whether it is one of a recurrent mixer's tensors that ranks divide by rows, though it is never quantized.
    pub fn is_recurrent_parameter(self) -> bool {
        matches!(self, Self::DeltaGates | Self::DeltaDecayGate | Self::DeltaState | Self::MambaState)
    }

    /// The roles whose rows it holds, if it is stored fused. A recipe's name for any of them selects it.
    fn parts(self) -> &'static [Self] {
        match self {
            Self::QueryKeyValue => &[Self::Query, Self::Key, Self::Value],
            Self::MlpGateUp => &[Self::MlpGate, Self::MlpUp],
            _ => &[],
        }
    }

    /// Whether it is the embedding or the head.
    pub fn spans_vocabulary(self) -> bool {
        matches!(self, Self::Embedding | Self::Head)
    }

    /// Whether it belongs to a shared expert.
    pub fn is_shared(self) -> bool {
        matches!(self, Self::SharedGate | Self::SharedUp | Self::SharedDown)
    }
}

/// What a user's word for a role selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoleSet {
    /// The roles that have this name or are in this group.
    Named(&'static str),
    /// Everything in the multi-token-prediction layers.
    Mtp,
}

impl RoleSet {
    /// Reads a name in any case, with `_` or a space for `-`, singular or plural.
    pub fn parse(word: &str) -> Option<Self> {
        let word = word.trim().to_lowercase().replace(['_', ' '], "-");
        let stem = match word.trim_end_matches('s') {
            "mtp" => return Some(Self::Mtp),
            "routed-expert" => "expert",
            "head" => "lm-head",
            "audio" => "vision",
            stem => stem,
        };
        let mut names = Role::ALL.iter().flat_map(|role| [role.name(), role.group()]);
        names.find(|name| name.trim_end_matches('s') == stem).map(Self::Named)
    }

    /// The group names, for messages.
    pub fn groups() -> Vec<&'static str> {
        let mut groups = vec!["mtp"];
        for role in Role::ALL {
            if !groups.contains(&role.group()) {
                groups.push(role.group());
            }
        }
        groups
    }

    /// Whether it selects a tensor.
    pub fn contains(self, role: Role, in_mtp: bool) -> bool {
        match self {
            Self::Named(name) => {
                name == role.name() || name == role.group() || role.parts().iter().any(|part| part.name() == name)
            }
            Self::Mtp => in_mtp,
        }
    }
}
