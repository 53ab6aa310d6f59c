//! The sizes and parts of a decoder, as its config gives them.

/// The model families whose every tensor is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Llama 3 and 3.1, and the models that share their class.
    Llama,
    /// Qwen2 and Qwen2.5.
    Qwen2,
    /// Dense Qwen3.
    Qwen3,
    /// Qwen3-MoE.
    Qwen3Moe,
    /// Qwen3-Next.
    Qwen3Next,
    /// Mixtral.
    Mixtral,
    /// GraniteMoE.
    GraniteMoe,
    /// DeepSeek-V3 and R1.
    DeepSeekV3,
    /// DeepSeek-V3.2.
    DeepSeekV32,
    /// Kimi K2, which is DeepSeek-V3 under another name.
    KimiK2,
    /// Gemma 2.
    Gemma2,
    /// Text-only Gemma 3.
    Gemma3,
    /// Gemma 3 with its vision tower.
    Gemma3Multimodal,
    /// gpt-oss.
    GptOss,
}

impl Family {
    /// Whether it has DeepSeek's latent attention and MoE block.
    pub fn is_deepseek(self) -> bool {
        matches!(self, Self::DeepSeekV3 | Self::DeepSeekV32 | Self::KimiK2)
    }

    /// Whether each branch has a norm after it as well as before.
    pub fn is_gemma(self) -> bool {
        matches!(self, Self::Gemma2 | Self::Gemma3 | Self::Gemma3Multimodal)
    }
}

/// A decoder of a known family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Architecture {
    /// The family.
    pub family: Family,
    /// The width of the residual stream.
    pub hidden: usize,
    /// Rows of the embedding.
    pub vocab: usize,
    /// Decoder layers, without draft layers.
    pub layers: usize,
    /// Multi-token-prediction layers that a checkpoint may hold. They are numbered on from `layers`.
    pub draft_layers: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// Softmax attention.
    pub attention: Attention,
    /// Linear attention, where some layers have it instead.
    pub delta_net: Option<DeltaNet>,
    /// The width of a dense feed-forward, where some layer has one.
    pub mlp_width: Option<usize>,
    /// Whether a dense feed-forward has biases.
    pub mlp_bias: bool,
    /// The mixture of experts, where some layers have one.
    pub experts: Option<Experts>,
    /// The attention heads and feed-forward width of a vision tower, which engines divide among ranks too.
    pub vision_tower: Option<[usize; 2]>,
}

/// Softmax attention.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attention {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads. Latent attention has as many as query heads.
    pub kv_heads: usize,
    /// The size of a value head, and outside latent attention that of a query or key head.
    pub head_size: usize,
    /// Whether the input projections have biases.
    pub input_bias: bool,
    /// Whether the output projection has one.
    pub output_bias: bool,
    /// Whether each query and key head is normalized.
    pub qk_norm: bool,
    /// DeepSeek's low-rank form.
    pub latent: Option<Latent>,
}

/// Multi-head latent attention.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Latent {
    /// The query latent's size. Without one, queries are projected directly.
    pub query_rank: Option<usize>,
    /// The key and value latent's size.
    pub kv_rank: usize,
    /// The part of a key head that is not rotated.
    pub plain_size: usize,
    /// The part that is.
    pub rotary_size: usize,
    /// The heads and head size of the sparse-attention indexer.
    pub indexer: Option<[usize; 2]>,
}

/// Gated DeltaNet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeltaNet {
    /// For each decoder layer, whether it has this instead of softmax attention.
    pub layers: Vec<bool>,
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

/// A mixture of experts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Experts {
    /// For each decoder layer, whether it has this instead of a dense feed-forward.
    pub layers: Vec<bool>,
    /// Routed experts in a layer.
    pub count: usize,
    /// A routed expert's width.
    pub width: usize,
    /// The width of the expert that every token visits.
    pub shared_width: Option<usize>,
}

impl DeltaNet {
    /// `n`, if every `n`th layer has softmax attention and no other does.
    pub fn interval(&self) -> Option<usize> {
        let interval = self.layers.iter().position(|linear| !linear).unwrap_or(self.layers.len()) + 1;
        self.layers
            .iter()
            .enumerate()
            .all(|(layer, &linear)| linear == ((layer + 1) % interval != 0))
            .then_some(interval)
    }
}

impl Architecture {
    /// Whether both have the same tensors, apart from a tied head and draft layers.
    pub fn has_shapes_of(&self, other: &Self) -> bool {
        let essence = |of: &Self| {
            let family = if of.family == Family::KimiK2 { Family::DeepSeekV3 } else { of.family };
            Self { family, tied: false, draft_layers: 0, ..of.clone() }
        };
        essence(self) == essence(other)
    }
    /// The layer's linear attention, if it has that.
    pub fn delta_net_at(&self, layer: usize) -> Option<&DeltaNet> {
        self.delta_net.as_ref().filter(|delta| delta.layers.get(layer) == Some(&true))
    }

    /// The layer's experts, if it has them. Draft layers do.
    pub fn experts_at(&self, layer: usize) -> Option<&Experts> {
        self.experts.as_ref().filter(|experts| experts.layers.get(layer) != Some(&false))
    }
}
