//! The ways to write the same codes: tensor names, dtypes and `quantization_config`.
//! `formats/checkpoints.md` specifies each.

mod aliases;
mod compressed_tensors;
mod config;

pub(crate) use aliases::fused_names;
pub(crate) use config::{experts_module, key_that_sglang_needs};
use narrowcast_arch::Family;
use narrowcast_checkpoint::Dtype;
use narrowcast_codec::Format;

use crate::profile::Profile;

/// How an output names and declares its quantized tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spelling {
    /// Nothing is quantized.
    Plain,
    /// `quant_method: fp8`, as DeepSeek publishes.
    Fp8,
    /// `quant_method: compressed-tensors`.
    CompressedTensors,
    /// `quant_method: mxfp4`, as gpt-oss is published.
    GptOss,
    /// `quant_method: fp8` with a flag for MXFP4 experts: SGLang's only route to them in several families.
    SglangMxfp4Experts,
}

/// What a spelling appends to a weight's name, and the dtype that it stores there.
pub(crate) type Suffix = (&'static str, Dtype);

impl Spelling {
    /// The name in reports and manifests.
    pub fn name(self) -> &'static str {
        match self {
            Self::Plain => "unquantized",
            Self::Fp8 => "fp8",
            Self::CompressedTensors => "compressed-tensors",
            Self::GptOss => "mxfp4",
            Self::SglangMxfp4Experts => "sglang-mxfp4-experts",
        }
    }

    /// Whether its config declares an FP8 KV cache if there are scales for one. Both servers then switch to it unasked.
    pub(crate) fn declares_kv_cache(self) -> bool {
        self == Self::CompressedTensors
    }

    /// Whether any engine reads KV-cache scales from it.
    pub(crate) fn holds_kv_scales(self) -> bool {
        !matches!(self, Self::Plain | Self::GptOss)
    }

    /// The spellings that can express a conversion, the most established first.
    pub(crate) fn candidates(profile: &Profile) -> Vec<Self> {
        let only = |format| profile.linears.iter().all(|linear| linear.format.is_none_or(|own| own == format));
        let native_mix = profile.linears.iter().all(|linear| {
            linear
                .format
                .is_none_or(|own| own == if linear.role.is_routed() { Format::Mxfp4 } else { Format::Fp8Block })
        });
        match profile.family() {
            _ if profile.linears.iter().all(|linear| linear.format.is_none()) => vec![Self::Plain],
            Some(Family::GptOss) if only(Format::Mxfp4) => vec![Self::GptOss],
            // SGLang derives many classes from its Llama, which drops native scales.
            None if only(Format::Fp8Block) => vec![Self::CompressedTensors, Self::Fp8],
            _ if only(Format::Fp8Block) => vec![Self::Fp8, Self::CompressedTensors],
            Some(_) if native_mix => vec![Self::CompressedTensors, Self::SglangMxfp4Experts],
            _ => vec![Self::CompressedTensors],
        }
    }

    /// The suffixes of the codes and of the scales.
    pub(crate) fn suffixes(self, format: Format) -> [Suffix; 2] {
        match (self, format) {
            (Self::GptOss, _) => [("_blocks", Dtype::U8), ("_scales", Dtype::U8)],
            (Self::CompressedTensors, Format::Mxfp4) => [("_packed", Dtype::U8), ("_scale", Dtype::U8)],
            (Self::CompressedTensors, _) => [("", Dtype::F8_E4M3), ("_scale", Dtype::F32)],
            // SGLang copies these scales into F32 by value, so plain bytes would be misread.
            (_, Format::Mxfp4) => [("", Dtype::I8), ("_scale_inv", Dtype::F8_E8M0)],
            _ => [("", Dtype::F8_E4M3), ("_scale_inv", Dtype::F32)],
        }
    }
}
