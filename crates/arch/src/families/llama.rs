//! Llama 3 and 3.1, and the models that share their class.

use super::common;
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::Family;
use crate::layer::Block;
use crate::layer::feed_forward::Mlp;

pub(super) const FAMILY: Family = Family::new("llama", "LlamaForCausalLM", architecture);

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = common::attention(config, None)?;
    let mlp = Mlp { bias: config.flag_or("mlp_bias", false)?, ..common::dense_mlp(config)? };
    common::uniform_decoder(config, attention, Block::Mlp(mlp))
}
