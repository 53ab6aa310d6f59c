//! The engines' names.

use clap::ValueEnum;
use schemars::JsonSchema;
use serde::Serialize;

/// A program that loads checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Engine {
    /// vLLM.
    Vllm,
    /// SGLang.
    Sglang,
    /// Hugging Face transformers.
    Transformers,
}

crate::impl_choice!(Engine);

impl Engine {
    /// Every engine, in the order of reports.
    pub const ALL: [Self; 3] = [Self::Vllm, Self::Sglang, Self::Transformers];
    /// The one that an output must suit, unless the user names another.
    pub const DEFAULT: Self = Self::Vllm;
}
