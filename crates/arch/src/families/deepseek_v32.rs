//! DeepSeek-V3.2: V3 with an indexer that makes attention sparse.

use super::deepseek_v3;
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::Family;
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::forward::windows::{LAYER_TYPES, Windows};
use crate::layer::mixer::{Indexer, LatentAttention, Mixer};

pub(super) const FAMILY: Family = Family {
    model_type: "deepseek_v32",
    class: "DeepseekV32ForCausalLM",
    read_architecture: architecture,
    forward: ForwardRules {
        rotary: RotaryRules { interleaved, ..RotaryRules::USUAL },
        windows,
        ..deepseek_v3::FAMILY.forward
    },
    default_positions: 163_840,
    has_f32_norms: true,
    ..deepseek_v3::FAMILY
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = deepseek_v3::latent_attention(config, deepseek_v3::LATENT_DEFAULTS)?;
    let attention = LatentAttention { indexer: Some(indexer(config, 64)?), ..attention };
    deepseek_v3::decoder(config, deepseek_v3::DENSE_LAYERS, |_| Mixer::Latent(attention))
}

pub(super) fn indexer(config: Config, default_heads: usize) -> Result<Indexer, Error> {
    Ok(Indexer {
        heads: config.size_or("index_n_heads", default_heads)?,
        head_size: config.size_or("index_head_dim", 128)?,
    })
}

fn interleaved(fields: &Fields) -> Result<bool, Error> {
    if !fields.flag_or("rope_interleave", true)? {
        return Err(Error::unsupported("rope_interleave", "is false, and this family always interleaves"));
    }
    Ok(true)
}

/// Its `layer_types` may only hold two names for the one kind of layer that it has.
fn windows(fields: &Fields, layers: usize) -> Result<Windows, Error> {
    fields.reading(LAYER_TYPES).per_layer(LAYER_TYPES, layers, "indexed_attention", "deepseek_sparse_attention")?;
    Ok(vec![None; layers])
}
