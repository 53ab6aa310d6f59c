//! Gemma 2: a norm after each branch as well as before it, and soft caps.

use serde_json::{Map, Value};

use super::common;
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rules::{ForwardRules, read_activation};
use crate::forward::settings::{Activation, ForwardSettings};
use crate::forward::windows::{self, Windows};
use crate::layer::mixer::{Attention, Mixer, NormSpan};
use crate::layer::{Block, Branch, Layer};

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        norm_offset: 1.0,
        windows: |fields, layers| windows(fields, layers, 2),
        activation,
        adjust: read_scales_and_caps,
        ..ForwardRules::USUAL
    },
    default_positions: 8192,
    tokenizer: TokenizerChoice::Named(Some("GemmaTokenizer")),
    ..Family::new("gemma2", "Gemma2ForCausalLM", |config| architecture(config, GENERATION))
};

const GENERATION: Generation = Generation { default_vocab: 256_000, qk_norm: false, root: "" };

/// What differs between the shapes of Gemma 2 and Gemma 3.
pub(super) struct Generation {
    pub default_vocab: usize,
    pub qk_norm: bool,
    /// What the names of the layers start with, before `model.`.
    pub root: &'static str,
}

pub(super) fn architecture(config: Config, generation: Generation) -> Result<Architecture, Error> {
    // A multimodal config's `text_config` omits every value that equals the class's default.
    let defaults = [
        ("vocab_size", generation.default_vocab),
        ("hidden_size", 2304),
        ("intermediate_size", 9216),
        ("num_hidden_layers", 26),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
    ];
    let mut settings: Map<String, Value> =
        defaults.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
    settings.extend(config.text_config().0.clone());
    let text = Config(&settings);

    let attention =
        Attention { qk_norm: generation.qk_norm.then_some(NormSpan::EachHead), ..common::attention(text, Some(256))? };
    let mlp = common::dense_mlp(text)?;
    let branches = [
        Branch::between_norms("input_layernorm", Block::Mixer(Mixer::Attention(attention)), "post_attention_layernorm"),
        Branch::between_norms("pre_feedforward_layernorm", Block::Mlp(mlp), "post_feedforward_layernorm"),
    ];
    let layer = |index| Ok(Layer::new(format!("{}{}", generation.root, common::prefix(index)), branches.clone()));
    let tied = config.flag_or("tie_word_embeddings", text.flag_or("tie_word_embeddings", true)?)?;
    Ok(Architecture { tied, ..common::decoder(text, layer)? })
}

/// Every `period`th layer sees the whole context.
pub(super) fn windows(fields: &Fields, layers: usize, period: usize) -> Result<Windows, Error> {
    windows::in_some_layers(fields, layers, windows::width(fields, Some(4096))?, windows::all_but_every(period))
}

fn activation(fields: &Fields) -> Result<Activation, Error> {
    // Published configs name an activation here that the model does not use.
    fields.ignore(&["hidden_act"]);
    read_activation(fields, "hidden_activation", Activation::GeluTanh)
}

pub(super) fn read_scales(settings: &mut ForwardSettings, model: &Architecture, fields: &Fields) -> Result<(), Error> {
    settings.embedding_scale = (model.hidden as f64).sqrt() as f32;
    let score_scale = fields.positive("query_pre_attn_scalar")?.unwrap_or(256.0).sqrt().recip() as f32;
    settings.each_attention().for_each(|attention| attention.score_scale = score_scale);
    Ok(())
}

fn read_scales_and_caps(settings: &mut ForwardSettings, model: &Architecture, fields: &Fields) -> Result<(), Error> {
    // Null means no cap, and only absence means the default.
    let cap = |key, default: f32| {
        let stated = fields.positive(key)?.map(|cap| cap as f32);
        Ok(if fields.has(key) { stated } else { Some(default) })
    };
    let score_cap = cap("attn_logit_softcapping", 50.0)?;
    settings.each_attention().for_each(|attention| attention.score_cap = score_cap);
    settings.logit_cap = cap("final_logit_softcapping", 30.0)?;
    read_scales(settings, model, fields)
}
