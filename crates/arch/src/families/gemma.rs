//! Gemma 2 and Gemma 3.

use serde_json::Map;

use super::dense;
use crate::{Architecture, Config, Error, Family};

pub(super) fn parse(family: Family, config: Config) -> Result<Architecture, Error> {
    // A multimodal config's `text_config` omits every value that equals the class's default.
    let defaults = [
        ("vocab_size", if family == Family::Gemma2 { 256_000 } else { 262_208 }),
        ("hidden_size", 2304),
        ("intermediate_size", 9216),
        ("num_hidden_layers", 26),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
    ];
    let mut text: Map<_, _> = defaults.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect();
    text.extend(config.text_config().0.clone());
    let mut model = dense(family, Config(&text), Some(256))?;
    model.tied = config.flag_or("tie_word_embeddings", model.tied)?;
    model.attention.qk_norm = family != Family::Gemma2;
    if let Some(tower) = config.section("vision_config") {
        model.vision_tower =
            Some([tower.size_or("num_attention_heads", 12)?, tower.size_or("intermediate_size", 3072)?]);
    }
    Ok(model)
}
