//! Gemma 4, with or without its towers. Sliding and full layers have heads of different sizes. The larger models have
//! experts beside each feed-forward, and the smaller ones per-layer inputs and layers without keys of their own.

use serde_json::json;

use super::{common, gemma2};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{ExpertStorage, Family, TokenizerChoice, renamed};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::forward::settings::ForwardSettings;
use crate::forward::windows::{self, LAYER_TYPES, Windows};
use crate::layer::feed_forward::{Experts, Mlp, MlpLayout};
use crate::layer::mixer::{Attention, Mixer, NormSpan, Sharing};
use crate::layer::{Block, Branch, Connection, Layer, ResidualRule};
use crate::towers::gemma4;

pub(super) const TEXT_ONLY: Family = Family {
    forward: ForwardRules {
        rotary: RotaryRules {
            theta: 1e6,
            sliding_theta: Some(1e4),
            default_scaling: || json!({"rope_type": "proportional", "partial_rotary_factor": 0.25}),
            kinds: &["default", "proportional"],
            ..RotaryRules::USUAL
        },
        windows,
        activation: gemma2::FAMILY.forward.activation,
        experts_per_token: |fields| fields.size_or("top_k_experts", 1),
        adjust,
        ..ForwardRules::USUAL
    },
    default_positions: 131_072,
    // transformers saves the text model alone under the names that it has beside a tower.
    published_name: |name| renamed(name, &[("model.language_model.", "model.")]),
    expert_storage: ExpertStorage::StackedUnlessAnyIsQuantized { are_transposed: false },
    tokenizer: TokenizerChoice::Named(Some("GemmaTokenizer")),
    ..Family::new("gemma4_text", "Gemma4ForCausalLM", text_model)
};

pub(super) const MULTIMODAL: Family = Family {
    model_type: "gemma4",
    class: "Gemma4ForConditionalGeneration",
    read_architecture: with_towers,
    published_name: str::to_owned,
    tower_tensors: gemma4::tensors,
    ..TEXT_ONLY
};

const SHARED_LAYERS: &str = "num_kv_shared_layers";
const OVERRIDES: &str = "per_layer_config";
const PER_LAYER_VOCAB: &str = "vocab_size_per_layer_input";
/// The keys of its own that give shapes.
const SHAPE_KEYS: &[&str] = &[
    SHARED_LAYERS,
    OVERRIDES,
    PER_LAYER_VOCAB,
    "hidden_size_per_layer_input",
    "global_head_dim",
    "num_global_key_value_heads",
    "attention_k_eq_v",
    "enable_moe_block",
    "use_double_wide_mlp",
    "top_k_experts",
];
/// Without `layer_types`, every layer with such a number sees the whole context.
const FULL_ATTENTION_PERIOD: usize = 6;

fn with_towers(config: Config) -> Result<Architecture, Error> {
    let vision_tower = config.section("vision_config").map(gemma4::read).transpose()?;
    Ok(Architecture { vision_tower, ..common::wrapped(config, text_model, common::MODEL_FIRST, true)? })
}

fn text_model(config: Config) -> Result<Architecture, Error> {
    let attentions = attentions(config)?;
    let per_layer_input = Some(config.count("hidden_size_per_layer_input")?.unwrap_or(256)).filter(|&width| width > 0);
    let model = common::decoder(config, |index| {
        let attention = attentions[index];
        let mixer = Block::Mixer(Mixer::Attention(attention));
        let connections = vec![
            Connection::plain(Branch::between_norms("input_layernorm", mixer, "post_attention_layernorm")),
            feed_forwards(config, attention.takes_keys())?,
        ];
        let mut layer = Layer::of_connections(common::prefix(index), connections);
        layer.per_layer_input = per_layer_input;
        layer.has_scalar = true;
        Ok(layer)
    })?;
    Ok(Architecture {
        tied: config.flag_or("tie_word_embeddings", true)?,
        per_layer_vocab: per_layer_input.map(|_| config.size_or(PER_LAYER_VOCAB, 262_144)).transpose()?,
        ..model
    })
}

fn feed_forwards(config: Config, takes_keys: bool) -> Result<Connection, Error> {
    const BEFORE: &str = "pre_feedforward_layernorm";
    const AFTER: &str = "post_feedforward_layernorm";

    let mut mlp = common::dense_mlp(config)?;
    if takes_keys && config.flag_or("use_double_wide_mlp", false)? {
        mlp.width *= 2;
    }
    if !config.flag_or("enable_moe_block", false)? {
        return Ok(Connection::plain(Branch::between_norms(BEFORE, Block::Mlp(mlp), AFTER)));
    }
    let each = Mlp::new("experts", MlpLayout::ROUTED, config.size("moe_intermediate_size")?);
    config.size("top_k_experts")?;
    let experts = Experts {
        router_norm: Some("router.scale"),
        expert_scale: Some("router.per_expert_scale"),
        ..Experts::new("router.proj", config.size("num_experts")?, each)
    };
    let branches = vec![
        Branch::between_norms(BEFORE, Block::Mlp(mlp), "post_feedforward_layernorm_1"),
        Branch::between_norms("pre_feedforward_layernorm_2", Block::Experts(experts), "post_feedforward_layernorm_2"),
    ];
    Ok(Connection::new(ResidualRule::NormalizedSum(AFTER), branches))
}

/// For each layer, whether it slides. transformers makes the last one see everything, whatever the config says.
fn sliding_layers(config: Config) -> Result<Vec<bool>, Error> {
    let layers = common::layer_count(config)?;
    let listed = config.per_layer(LAYER_TYPES, layers, "sliding_attention", "full_attention")?;
    let mut slides = listed.unwrap_or_else(|| (0..layers).map(windows::all_but_every(FULL_ATTENTION_PERIOD)).collect());
    slides[layers - 1] = false;
    Ok(slides)
}

/// The last layers take the keys and values of the last layer of their kind that has its own.
fn attentions(config: Config) -> Result<Vec<Attention>, Error> {
    let slides = sliding_layers(config)?;
    let of_layer = |(index, &slides): (usize, &bool)| attention(config, index, slides);
    let mut attentions = slides.iter().enumerate().map(of_layer).collect::<Result<Vec<_>, _>>()?;
    let first_taking = slides.len().saturating_sub(config.count(SHARED_LAYERS)?.unwrap_or(0));
    let mut donors = Vec::new();
    for index in first_taking..slides.len() {
        let keys_of = |layer: usize| (attentions[layer].kv_heads, attentions[layer].head_size);
        let donor = slides[..first_taking].iter().rposition(|&kind| kind == slides[index]);
        let Some(donor) = donor.filter(|&donor| keys_of(donor) == keys_of(index)) else {
            let problem = format!("leaves layer {index} no earlier layer of its kind to take keys from");
            return Err(Error::new(SHARED_LAYERS, problem));
        };
        let slot = donors.iter().position(|&known| known == donor).unwrap_or(donors.len());
        if slot == donors.len() {
            donors.push(donor);
        }
        attentions[donor].sharing = Some(Sharing::Leaves(slot));
        attentions[index].sharing = Some(Sharing::Takes(slot));
    }
    Ok(attentions)
}

fn attention(config: Config, index: usize, slides: bool) -> Result<Attention, Error> {
    let mut attention = Attention {
        kv_heads: config.size_or("num_key_value_heads", 4)?,
        qk_norm: Some(NormSpan::EachHead),
        keys_are_values: !slides && config.flag_or("attention_k_eq_v", false)?,
        normalizes_values: true,
        ..common::attention(config, Some(256))?
    };
    // A config that transformers has saved has the sizes of full layers as overrides, under each one's number.
    if config.0.contains_key(OVERRIDES) {
        let mut listed = config.section(OVERRIDES).into_iter().flat_map(|section| section.0);
        let own = listed.find(|(number, _)| number.parse() == Ok(index)).and_then(|(_, own)| own.as_object());
        let Some(own) = own.map(Config) else { return Ok(attention) };
        if let Some(key) = own.0.keys().find(|key| !["head_dim", "num_key_value_heads"].contains(&key.as_str())) {
            return Err(Error::unsupported(
                OVERRIDES,
                format!("sets `{key}` for layer {index}, which cannot be followed"),
            ));
        }
        attention.head_size = own.size_or("head_dim", attention.head_size)?;
        attention.kv_heads = own.size_or("num_key_value_heads", attention.kv_heads)?;
    } else if !slides {
        attention.head_size = config.size_or("global_head_dim", 512)?;
        if attention.keys_are_values {
            attention.kv_heads = config.size_or("num_global_key_value_heads", attention.kv_heads)?;
        }
    }
    Ok(attention)
}

fn windows(fields: &Fields, _: usize) -> Result<Windows, Error> {
    let width = windows::width(fields, Some(512))?;
    Ok(sliding_layers(fields.reading(LAYER_TYPES))?.into_iter().map(|slides| width.filter(|_| slides)).collect())
}

fn adjust(settings: &mut ForwardSettings, model: &Architecture, fields: &Fields) -> Result<(), Error> {
    fields.ignore(SHAPE_KEYS);
    // Only the tokens of an image then see each other.
    fields.word("use_bidirectional_attention", &["vision"])?;
    if let Some(key) =
        ["rope_theta", "rope_scaling", "rope_local_base_freq"].into_iter().find(|&key| fields.get(key).is_some())
    {
        return Err(Error::unsupported(key, "is set, and this family reads only `rope_parameters`"));
    }
    if model.per_layer_vocab.is_some_and(|rows| rows < model.vocab) {
        return Err(Error::unsupported(PER_LAYER_VOCAB, "is below `vocab_size`, so some tokens have no input"));
    }
    settings.embedding_scale = (model.hidden as f64).sqrt() as f32;
    settings.logit_cap = fields.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    settings.each_attention().for_each(|attention| attention.score_scale = 1.0);
    Ok(())
}
