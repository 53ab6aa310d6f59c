//! Llama 4, with or without its tower. Most layers rotate their heads and attend within chunks, and the others see
//! everything and rotate nothing. A routing weight scales its expert's input.

use serde_json::Value;

use super::{common, mixtral};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{ExpertStorage, Family, renamed};
use crate::forward::fields::Fields;
use crate::forward::rotary::{QueryGrowth, RotaryRules};
use crate::forward::routing::{self, Routing, Scoring};
use crate::forward::rules::ForwardRules;
use crate::forward::settings::ForwardSettings;
use crate::forward::windows::{LAYER_TYPES, Windows};
use crate::layer::Block;
use crate::layer::feed_forward::{Mlp, MlpLayout};
use crate::layer::mixer::Mixer;
use crate::towers::llama4;

pub(super) const TEXT_ONLY: Family = Family {
    forward: ForwardRules {
        norm_epsilon: ("rms_norm_eps", 1e-5),
        rotary: RotaryRules { theta: 5e5, interleaved: |_| Ok(true), ..RotaryRules::USUAL },
        windows,
        experts_per_token: |fields| routing::experts_per_token(fields, 1),
        routing: |_, chosen| {
            Ok(Routing { scoring: Scoring::Sigmoid, weighs_inputs: true, ..Routing::softmax(chosen, false) })
        },
        adjust,
        ..ForwardRules::USUAL
    },
    default_positions: 131_072,
    published_name: |name| renamed(name, &[("language_model.", "")]),
    expert_storage: ExpertStorage::StackedUnlessAnyIsQuantized { are_transposed: true },
    ..Family::new("llama4_text", "Llama4ForCausalLM", text_model)
};

pub(super) const MULTIMODAL: Family = Family {
    model_type: "llama4",
    class: "Llama4ForConditionalGeneration",
    read_architecture: with_tower,
    published_name: str::to_owned,
    tower_tensors: llama4::tensors,
    ..TEXT_ONLY
};

const CHUNK_SIZE: &str = "attention_chunk_size";
const ROTATED_LAYERS: &str = "no_rope_layers";
const SPARSE_LAYERS: &str = "moe_layers";
const SPARSE_STEP: &str = "interleave_moe_layer_step";
const DENSE_WIDTH: &str = "intermediate_size_mlp";

fn with_tower(config: Config) -> Result<Architecture, Error> {
    let vision_tower = config.section("vision_config").map(llama4::read).transpose()?;
    // Here it is the text model that has the head.
    let tied = config.text_config().flag_or("tie_word_embeddings", false)?;
    Ok(Architecture { vision_tower, tied, ..common::wrapped(config, text_model, common::TEXT_FIRST, tied)? })
}

fn text_model(config: Config) -> Result<Architecture, Error> {
    let attention = common::attention(config, Some(128))?;
    let experts = mixtral::experts(config, "feed_forward.router", "feed_forward.experts", MlpLayout::ROUTED)?;
    let shared = Mlp::new("feed_forward.shared_expert", MlpLayout::SHARED, experts.mlp.width);
    let dense = Mlp::new("feed_forward", MlpLayout::DENSE, config.size_or(DENSE_WIDTH, 16_384)?);
    let step = config.size_or(SPARSE_STEP, 1)?;
    let listed = config.get(SPARSE_LAYERS).map(|_| config.counts(SPARSE_LAYERS)).transpose()?;
    common::decoder(config, |index| {
        let is_sparse = listed.as_ref().map_or((index + 1).is_multiple_of(step), |listed| listed.contains(&index));
        let blocks =
            if is_sparse { vec![Block::Experts(experts), Block::Mlp(shared)] } else { vec![Block::Mlp(dense)] };
        Ok(common::layer(common::prefix(index), Mixer::Attention(attention), blocks))
    })
}

/// For each layer, whether it rotates its heads. Despite the key's name, a 1 there says that it does.
fn rotated_layers(fields: &Fields, layers: usize) -> Result<Vec<bool>, Error> {
    let interval = fields.size_or("no_rope_layer_interval", 4)?;
    let listed = fields.reading(ROTATED_LAYERS).counts(ROTATED_LAYERS)?;
    match listed.len() {
        0 => Ok((0..layers).map(|index| !(index + 1).is_multiple_of(interval)).collect()),
        entries if entries < layers => {
            Err(Error::new(ROTATED_LAYERS, format!("has {entries} entries for {layers} layers")))
        }
        _ => Ok(listed[..layers].iter().map(|&entry| entry > 0).collect()),
    }
}

fn windows(fields: &Fields, layers: usize) -> Result<Windows, Error> {
    // Null means no chunks, and only absence means the default.
    let size = if fields.has(CHUNK_SIZE) { fields.reading(CHUNK_SIZE).optional_size(CHUNK_SIZE)? } else { Some(8192) };
    let listed = fields.reading(LAYER_TYPES).per_layer(LAYER_TYPES, layers, "chunked_attention", "full_attention")?;
    let chunked = listed.unwrap_or(rotated_layers(fields, layers)?);
    Ok(chunked.into_iter().map(|is_chunked| size.filter(|_| is_chunked)).collect())
}

fn adjust(settings: &mut ForwardSettings, model: &Architecture, fields: &Fields) -> Result<(), Error> {
    // No loader reads the last two, which Meta's own configs have.
    fields.ignore(&[SPARSE_LAYERS, SPARSE_STEP, DENSE_WIDTH, "for_llm_compressor", "nope_layer_interval"]);
    let normalizes_heads = fields.flag_or("use_qk_norm", true)?;
    let growth = QueryGrowth {
        strength: if fields.has("attn_scale") { fields.nonzero("attn_scale")?.unwrap_or(0.0) } else { 0.1 },
        period: fields.size_or("floor_scale", 8192)?,
        first_position: 1,
    };
    // Early configs have a number here, which loaders take for true.
    let grows = match fields.get("attn_temperature_tuning").and_then(Value::as_u64) {
        Some(number) => number > 0,
        None => fields.flag_or("attn_temperature_tuning", true)?,
    };
    for (attention, is_rotated) in settings.each_attention().zip(rotated_layers(fields, model.layers.len())?) {
        attention.is_chunked = true;
        attention.normalizes_heads = normalizes_heads && is_rotated;
        if !is_rotated {
            attention.rotary.frequencies.clear();
            attention.rotary.query_growth = grows.then_some(growth);
        }
    }
    Ok(())
}
