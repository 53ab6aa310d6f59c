//! How much of the context and of the experts a token reads. Sizing needs only this, so it is read apart from the
//! settings that merely cannot be run.

use super::{Fields, indexed_keys, routing, windows};
use crate::{Architecture, Config, Error, Family};

/// The settings that decide a model's cache and its active parameters.
#[derive(Clone, Debug)]
pub struct Reach {
    /// As [`Function::windows`](super::Function::windows).
    pub windows: Vec<Option<usize>>,
    /// How many keys the sparse-attention indexer keeps.
    pub indexed_keys: Option<usize>,
    /// How many routed experts a token visits in a layer.
    pub visited: usize,
    /// `max_position_embeddings`, or the default of the family's config class.
    pub positions: usize,
}

impl Reach {
    /// Reads a known family's.
    pub fn from_config(model: &Architecture, config: Config) -> Result<Self, Error> {
        let fields = &Fields::new(config.text_config());
        Ok(Self {
            windows: windows::read(model, fields)?,
            indexed_keys: indexed_keys(model.family, fields)?,
            visited: model.experts.as_ref().map_or(Ok(0), |_| routing::chosen(model.family, fields))?,
            positions: config.text_config().size_or("max_position_embeddings", default_positions(model.family))?,
        })
    }
}

fn default_positions(family: Family) -> usize {
    match family {
        Family::Llama | Family::GraniteMoe => 2048,
        Family::DeepSeekV3 | Family::KimiK2 => 4096,
        Family::Gemma2 => 8192,
        Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe | Family::Qwen3Next => 32_768,
        Family::Mixtral | Family::Gemma3 | Family::Gemma3Multimodal | Family::GptOss => 131_072,
        Family::DeepSeekV32 => 163_840,
    }
}
