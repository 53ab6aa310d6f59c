//! The config keys, names and layers that most families share.

use crate::architecture::{Architecture, OuterModules};
use crate::config::{Config, Error};
use crate::forward::fields::Fields;
use crate::head::Head;
use crate::layer::feed_forward::{Mlp, MlpLayout};
use crate::layer::mixer::{Attention, Mixer};
use crate::layer::{Block, Branch, Layer};

const MAX_LAYERS: usize = 4096;
pub(super) const MODULES: OuterModules =
    OuterModules { embedding: "model.embed_tokens", final_norm: "model.norm", head: "lm_head" };

/// Where most multimodal checkpoints have their text model.
pub(super) const TEXT_FIRST: OuterModules = OuterModules {
    embedding: "language_model.model.embed_tokens",
    final_norm: "language_model.model.norm",
    head: "language_model.lm_head",
};

/// Where the others have it, as transformers does in memory.
pub(super) const MODEL_FIRST: OuterModules = OuterModules {
    embedding: "model.language_model.embed_tokens",
    final_norm: "model.language_model.norm",
    head: "lm_head",
};

/// From transformers' names in memory to those that go with [`TEXT_FIRST`].
pub(super) fn text_first_name(name: &str) -> String {
    match name.strip_prefix("model.") {
        Some(inner) => inner.replacen("language_model.", "language_model.model.", 1),
        None if name.starts_with("lm_head.") => format!("language_model.{name}"),
        None => name.to_owned(),
    }
}

pub(super) fn layer_count(config: Config) -> Result<usize, Error> {
    limited_layers("num_hidden_layers", config.size("num_hidden_layers")?)
}

pub(super) fn limited_layers(key: &str, count: usize) -> Result<usize, Error> {
    if count > MAX_LAYERS {
        return Err(Error::new(key, format!("is {count}, over the limit of {MAX_LAYERS}")));
    }
    Ok(count)
}

/// A decoder whose layers `layer` gives by their index.
pub(super) fn decoder(config: Config, layer: impl Fn(usize) -> Result<Layer, Error>) -> Result<Architecture, Error> {
    decoder_of(config, (0..layer_count(config)?).map(layer).collect::<Result<_, _>>()?)
}

pub(super) fn decoder_of(config: Config, layers: Vec<Layer>) -> Result<Architecture, Error> {
    Ok(Architecture {
        hidden: config.size("hidden_size")?,
        streams: 1,
        vocab: config.size("vocab_size")?,
        head: Head::Tokens,
        tied: config.flag_or("tie_word_embeddings", false)?,
        layers,
        per_layer_vocab: None,
        vision_tower: None,
        modules: MODULES,
        draft_layers: Vec::new(),
    })
}

/// A decoder whose layers are all alike.
pub(super) fn uniform_decoder(
    config: Config,
    attention: Attention,
    feed_forward: Block,
) -> Result<Architecture, Error> {
    decoder(config, |index| Ok(layer(prefix(index), Mixer::Attention(attention), vec![feed_forward.clone()])))
}

/// The text model of a multimodal config, which `read` takes from `text_config`, under these names.
///
/// The tie is read at the top level, since that is the class which has the head.
pub(super) fn wrapped(
    config: Config,
    read: fn(Config) -> Result<Architecture, Error>,
    modules: OuterModules,
    tied_by_default: bool,
) -> Result<Architecture, Error> {
    let text_config = config.section("text_config").ok_or_else(|| Error::new("text_config", "is missing"))?;
    let text_model = moved_to(read(text_config)?, modules);
    Ok(Architecture { tied: config.flag_or("tie_word_embeddings", tied_by_default)?, ..text_model })
}

/// A model that has the usual names, under others.
pub(crate) fn moved_to(mut model: Architecture, modules: OuterModules) -> Architecture {
    let mut names = Vec::from_iter(model.layers.iter_mut().map(|layer| &mut layer.prefix));
    for draft in &mut model.draft_layers {
        names.push(&mut draft.layer.prefix);
        names.extend(draft.before.iter_mut().chain(&mut draft.after).map(|tensor| &mut tensor.name));
    }
    for name in names {
        if let Some(within) = name.strip_prefix(MODULES.root()) {
            *name = format!("{}{within}", modules.root());
        }
    }
    Architecture { modules, ..model }
}

pub(super) fn prefix(index: usize) -> String {
    format!("model.layers.{index}.")
}

/// A mixer and then a feed-forward, each behind a norm.
pub(super) fn layer(prefix: String, mixer: Mixer, feed_forward: Vec<Block>) -> Layer {
    let branches = [
        Branch::new("input_layernorm", vec![Block::Mixer(mixer)]),
        Branch::new("post_attention_layernorm", feed_forward),
    ];
    Layer::new(prefix, branches)
}

/// Without `head_dim` or a default for it, the heads divide the stream among them.
pub(super) fn attention(config: Config, default_head_size: Option<usize>) -> Result<Attention, Error> {
    let hidden = config.size("hidden_size")?;
    let heads = config.size("num_attention_heads")?;
    let bias = config.flag_or("attention_bias", false)?;
    Ok(Attention {
        module: "self_attn",
        heads,
        kv_heads: config.size_or("num_key_value_heads", heads)?,
        head_size: config.size_or("head_dim", default_head_size.unwrap_or(hidden / heads).max(1))?,
        input_bias: bias,
        output_bias: bias,
        qk_norm: None,
        output_gate: false,
        sinks: false,
        is_fused: false,
        keys_are_values: false,
        normalizes_values: false,
        sharing: None,
    })
}

pub(super) fn dense_mlp(config: Config) -> Result<Mlp, Error> {
    Ok(Mlp::new("mlp", MlpLayout::DENSE, config.size("intermediate_size")?))
}

/// The bytes of a value of a recurrent state, if the config names their type under this key.
pub(super) fn state_value_bytes(fields: &Fields, key: &'static str) -> Result<Option<usize>, Error> {
    let dtype = fields.word(key, &["float32", "bfloat16", "float16"])?;
    Ok(dtype.map(|dtype| if dtype == "float32" { size_of::<f32>() } else { size_of::<u16>() }))
}
