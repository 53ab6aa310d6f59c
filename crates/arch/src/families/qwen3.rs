//! Dense Qwen3: Qwen2 with a norm on each query and key head.

use super::{common, qwen2};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::layer::Block;
use crate::layer::mixer::{Attention, NormSpan};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    read_architecture: architecture,
    tokenizer: TokenizerChoice::Named(Some("Qwen2Tokenizer")),
    ..qwen2::FAMILY
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = Attention { qk_norm: Some(NormSpan::EachHead), ..common::attention(config, Some(128))? };
    common::uniform_decoder(config, attention, Block::Mlp(common::dense_mlp(config)?))
}
