//! What each layer keeps for a request.

use std::str::FromStr;

use clap::ValueEnum;
use narrowcast_arch::{Architecture, CompressedAttention, Layer, Mixer, Sparsity};
use schemars::JsonSchema;
use serde::Serialize;

use crate::{Generation, parse_choice};

const BF16_BYTES: usize = 2;
/// FP8 values of the indexer, and of the latent beside it, have an F32 scale for each run of this many.
const SCALED_RUN: usize = 128;
/// Compressed attention's have one byte for each run of this many, and keep their rotary part in BF16.
const COMPRESSED_RUN: usize = 64;

/// The type of the KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KvDtype {
    /// Two bytes a value.
    #[default]
    #[value(aliases = ["bfloat16", "fp16", "f16", "float16", "auto"])]
    Bf16,
    /// One.
    #[value(aliases = ["fp8-e4m3", "fp8-e5m2"])]
    Fp8,
}

impl FromStr for KvDtype {
    type Err = String;

    fn from_str(word: &str) -> Result<Self, String> {
        parse_choice(word).map_err(|error| error.to_string())
    }
}

/// How much of a request a layer keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// Every token.
    Everything,
    /// The last so many.
    Window(usize),
    /// The last `window` tokens, and an entry for each run of `ratio`.
    Pooled {
        /// The tokens that are kept as they are.
        window: usize,
        /// The tokens in a run.
        ratio: usize,
    },
    /// A recurrent mixer's state.
    State,
    /// It has no mixer, or reads another layer's cache.
    Nothing,
}

impl Retention {
    /// The tokens, or entries that stand for several, that are kept of a request.
    pub fn tokens(self, context: usize) -> usize {
        match self {
            Self::Everything => context,
            Self::Window(window) => window.min(context),
            Self::Pooled { window, ratio } => window.min(context) + context / ratio,
            Self::State | Self::Nothing => 0,
        }
    }

    /// How many tokens an entry stands for, beyond any window.
    pub fn tokens_per_entry(self) -> usize {
        if let Self::Pooled { ratio, .. } = self { ratio } else { 1 }
    }
}

/// What one layer keeps of a token, or of a run of tokens that it pools.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenBytes {
    /// Its keys and values, or its latent.
    pub attention: usize,
    /// The indexer's key.
    pub indexer: usize,
}

impl TokenBytes {
    /// Both together.
    pub fn total(self) -> usize {
        self.attention + self.indexer
    }
}

/// A model's cache. Where layers of one kind differ in shape, each counts as the largest, as in a paged pool.
pub struct Cache<'a> {
    /// The model.
    pub architecture: &'a Architecture,
    /// What each of its layers keeps.
    pub layers: Vec<Retention>,
    /// The bytes of a value of a recurrent state, if the config sets that.
    state_value_bytes: Option<usize>,
}

impl<'a> Cache<'a> {
    /// That of a model with these windows and this type of state.
    pub fn new(architecture: &'a Architecture, sparsity: &Sparsity) -> Self {
        let retention = |(layer, window): (&Layer, &Option<usize>)| match layer.mixer() {
            Some(Mixer::Attention(attention)) if attention.takes_keys() => Retention::Nothing,
            Some(Mixer::Compressed(CompressedAttention { compressor: Some(compressor), .. })) => {
                Retention::Pooled { window: window.unwrap_or(0), ratio: compressor.ratio }
            }
            Some(Mixer::Attention(_) | Mixer::Latent(_) | Mixer::Compressed(_)) => {
                window.map_or(Retention::Everything, Retention::Window)
            }
            Some(Mixer::DeltaNet(_) | Mixer::Mamba(_)) => Retention::State,
            None => Retention::Nothing,
        };
        let layers = architecture.layers.iter().zip(&sparsity.windows).map(retention).collect();
        Self { architecture, layers, state_value_bytes: sparsity.state_value_bytes }
    }

    /// Whether it holds latents rather than keys and values.
    pub fn is_latent(&self) -> bool {
        self.architecture.mixers().any(|mixer| matches!(mixer, Mixer::Latent(_)))
    }

    /// The type that it has when a server is asked for one. They keep compressed attention's only in FP8.
    pub fn served_dtype(&self, asked: KvDtype) -> KvDtype {
        let is_compressed = self.architecture.mixers().any(|mixer| matches!(mixer, Mixer::Compressed(_)));
        if is_compressed { KvDtype::Fp8 } else { asked }
    }

    /// The bytes of a token in one layer of a kind on one of `ranks`, as engines store them. Where only some of those
    /// layers have an indexer, its keys are spread over all.
    pub fn token_bytes(&self, kind: Retention, dtype: KvDtype, ranks: usize, generation: Generation) -> TokenBytes {
        let sizes = Vec::from_iter(self.mixers_of(kind).map(|mixer| token_bytes(mixer, dtype, ranks, generation)));
        TokenBytes {
            attention: sizes.iter().map(|bytes| bytes.attention).max().unwrap_or(0),
            indexer: sizes.iter().map(|bytes| bytes.indexer).sum::<usize>().div_ceil(sizes.len().max(1)),
        }
    }

    /// The layers of a kind that have an indexer, and the bytes of a key in each: in BF16, and in FP8 as engines store it.
    pub fn indexer_keys(&self, kind: Retention) -> Option<(usize, [usize; 2])> {
        let indexers = Vec::from_iter(self.mixers_of(kind).filter_map(Mixer::indexer));
        let size = indexers.first()?.head_size;
        Some((indexers.len(), [BF16_BYTES * size, with_scales(size)]))
    }

    /// The bytes, in one layer of a kind, of what a compressor holds of a token until its run is pooled.
    pub(crate) fn unpooled_bytes(&self, kind: Retention) -> usize {
        let Some(Mixer::Compressed(attention)) = self.mixers_of(kind).next() else { return 0 };
        let entry_size = attention.head_size + attention.indexer.map_or(0, |indexer| indexer.head_size);
        // Values and their gates.
        attention.compressor.map_or(0, |compressor| 2 * compressor.rows(entry_size) * size_of::<f32>())
    }

    /// A request's convolution and state in one recurrent layer on one of `ranks`. A value of the state has so many
    /// bytes, unless the config says otherwise.
    pub fn state_bytes(&self, ranks: usize, default_value_bytes: usize) -> usize {
        let value_bytes = self.state_value_bytes.unwrap_or(default_value_bytes);
        let of_mixer = |mixer: &Mixer| {
            let (channels, taps, state_values) = match mixer {
                Mixer::DeltaNet(delta) => {
                    (delta.convolved_channels(), delta.taps, delta.value_heads * delta.value_size * delta.key_size)
                }
                Mixer::Mamba(mamba) => (mamba.convolved_channels(), mamba.taps, mamba.channels() * mamba.state_size),
                Mixer::Attention(_) | Mixer::Latent(_) | Mixer::Compressed(_) => return 0,
            };
            channels * (taps - 1) * BF16_BYTES + state_values * value_bytes
        };
        self.architecture.mixers().map(of_mixer).max().unwrap_or(0) / ranks
    }

    fn mixers_of(&self, kind: Retention) -> impl Iterator<Item = &Mixer> {
        let layers = self.architecture.layers.iter().zip(&self.layers);
        layers.filter(move |(_, own)| **own == kind).filter_map(|(layer, _)| layer.mixer())
    }

    /// Each kind that keeps something, with its layers, in order of first appearance.
    pub fn kinds(&self) -> Vec<(Retention, Vec<usize>)> {
        let mut kinds: Vec<(Retention, Vec<usize>)> = Vec::new();
        for (layer, &retention) in self.layers.iter().enumerate().filter(|(_, kind)| **kind != Retention::Nothing) {
            match kinds.iter_mut().find(|(known, _)| *known == retention) {
                Some((_, layers)) => layers.push(layer),
                None => kinds.push((retention, vec![layer])),
            }
        }
        kinds
    }
}

/// The bytes of so many FP8 values and their scales.
fn with_scales(values: usize) -> usize {
    values + size_of::<f32>() * values.div_ceil(SCALED_RUN)
}

fn token_bytes(mixer: &Mixer, dtype: KvDtype, ranks: usize, generation: Generation) -> TokenBytes {
    let value_bytes = match dtype {
        KvDtype::Bf16 => BF16_BYTES,
        KvDtype::Fp8 => 1,
    };
    match mixer {
        Mixer::Attention(attention) => {
            let keys = (attention.kv_heads / ranks).max(1) * attention.head_size;
            TokenBytes { attention: 2 * keys * value_bytes, indexer: 0 }
        }
        Mixer::Latent(latent) => {
            // FlashMLA's sparse kernel keeps scales, and the rotary part in BF16. The others take plain FP8.
            let has_plain_entries = generation == Generation::Blackwell || generation.is_amd();
            let attention = if latent.is_sparse() && dtype == KvDtype::Fp8 && !has_plain_entries {
                with_scales(latent.kv_rank) + latent.rotary_size * BF16_BYTES
            } else {
                (latent.kv_rank + latent.rotary_size) * value_bytes
            };
            TokenBytes { attention, indexer: latent.indexer.map_or(0, |indexer| with_scales(indexer.head_size)) }
        }
        Mixer::Compressed(compressed) => {
            let unrotated = compressed.head_size - compressed.rotary_size;
            let attention = match dtype {
                KvDtype::Bf16 => compressed.head_size * BF16_BYTES,
                KvDtype::Fp8 => {
                    unrotated + compressed.rotary_size * BF16_BYTES + compressed.head_size.div_ceil(COMPRESSED_RUN)
                }
            };
            TokenBytes { attention, indexer: compressed.indexer.map_or(0, |indexer| with_scales(indexer.head_size)) }
        }
        Mixer::DeltaNet(_) | Mixer::Mamba(_) => TokenBytes::default(),
    }
}
