//! Qwen2 and Qwen2.5.

use super::common;
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rules::ForwardRules;
use crate::forward::windows::{self, Windows};
use crate::layer::Block;
use crate::layer::mixer::Attention;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules { windows, ..ForwardRules::USUAL },
    default_positions: 32_768,
    tokenizer: TokenizerChoice::Always("Qwen2Tokenizer"),
    ..Family::new("qwen2", "Qwen2ForCausalLM", architecture)
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    // No key announces these biases.
    let attention = Attention { input_bias: true, output_bias: false, ..common::attention(config, None)? };
    common::uniform_decoder(config, attention, Block::Mlp(common::dense_mlp(config)?))
}

/// The window counts only where `use_sliding_window` is set.
pub(super) fn window_width(fields: &Fields) -> Result<Option<usize>, Error> {
    let width = windows::width(fields, Some(4096))?;
    let is_enabled = fields.flag_or("use_sliding_window", false)?;
    Ok(width.filter(|_| is_enabled))
}

fn windows(fields: &Fields, layers: usize) -> Result<Windows, Error> {
    let first_sliding = fields.reading("max_window_layers").count("max_window_layers")?.unwrap_or(28);
    windows::in_some_layers(fields, layers, window_width(fields)?, |layer| layer >= first_sliding)
}
