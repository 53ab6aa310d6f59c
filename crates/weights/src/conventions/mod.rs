//! The conventions for naming and declaring quantized tensors. `formats/checkpoints.md` specifies each.
//!
//! A file for each has its tensors' names, and its `quantization_config` with the reader and the writer side by side.
//! Nothing else parses that section.

pub mod compressed_tensors;
pub mod deepseek_v4;
pub mod native_fp8;
pub mod native_mxfp4;
pub mod other_tools;
mod terms;

use narrowcast_arch::Config;
use narrowcast_codec::{Codec, Component, FP8_BLOCK, Format, Rounding};
use serde_json::{Map, Value};
pub(crate) use terms::readable_formats;
pub use terms::{InputScaling, TensorName};

use self::compressed_tensors::CompressedTensorsConfig;
use self::native_fp8::NativeFp8Config;
use self::native_mxfp4::NativeMxfp4Config;
use self::other_tools::OtherToolConfig;
use self::terms::unreadable;

/// The section of `config.json` that declares the quantization.
pub const SECTION: &str = "quantization_config";
/// Its name in old compressed-tensors checkpoints.
const OLD_SECTION: &str = "compression_config";

/// How an output names and declares its quantized tensors. Reports call this its `spelling`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Convention {
    /// Nothing is quantized.
    Unquantized,
    /// `quant_method: fp8`.
    NativeFp8,
    /// The same, with a flag for MXFP4 experts: SGLang's only route to them in several families.
    NativeFp8WithMxfp4Experts,
    /// `quant_method: fp8` as DeepSeek-V4 is published, with scales named `.scale`.
    DeepseekV4 {
        /// Whether the routed experts are MXFP4. Every scale is then an exponent.
        has_mxfp4_experts: bool,
    },
    /// `quant_method: mxfp4`.
    NativeMxfp4,
    /// `quant_method: compressed-tensors`.
    CompressedTensors,
}

impl Convention {
    /// The name in reports and manifests.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unquantized => "unquantized",
            Self::NativeFp8 => "fp8",
            Self::NativeFp8WithMxfp4Experts => "sglang-mxfp4-experts",
            Self::DeepseekV4 { .. } => "deepseek-v4",
            Self::NativeMxfp4 => "mxfp4",
            Self::CompressedTensors => "compressed-tensors",
        }
    }

    /// Whether it is `quant_method: fp8` with MXFP4 experts.
    pub fn is_native_mix(self) -> bool {
        matches!(self, Self::NativeFp8WithMxfp4Experts | Self::DeepseekV4 { has_mxfp4_experts: true })
    }

    /// Whether it is `quant_method: fp8` with nothing but FP8.
    pub fn is_native_fp8(self) -> bool {
        matches!(self, Self::NativeFp8 | Self::DeepseekV4 { has_mxfp4_experts: false })
    }

    /// Whether its config declares an FP8 KV cache if there are scales for one. Both servers then switch to it unasked.
    pub fn declares_kv_cache(self) -> bool {
        self == Self::CompressedTensors
    }

    /// Whether any engine reads KV-cache scales from it.
    pub fn holds_kv_scales(self) -> bool {
        !matches!(self, Self::Unquantized | Self::NativeMxfp4)
    }

    /// How it stores one tensor of a quantized weight. `None` if it has no form for the format.
    pub fn tensor_name(self, format: Format, component: Component) -> Option<TensorName> {
        match self {
            Self::Unquantized => None,
            Self::NativeFp8 | Self::NativeFp8WithMxfp4Experts => native_fp8::tensor_name(format, component),
            Self::DeepseekV4 { has_mxfp4_experts } => deepseek_v4::tensor_name(format, component, has_mxfp4_experts),
            Self::NativeMxfp4 => native_mxfp4::tensor_name(format, component),
            Self::CompressedTensors => compressed_tensors::tensor_name(format, component),
        }
    }
}

/// A checkpoint's own account of its quantization.
#[derive(Clone, Debug, PartialEq)]
pub enum QuantizationConfig {
    /// `fp8`, and the methods that differ from it only in name.
    NativeFp8(NativeFp8Config),
    /// `mxfp4`.
    NativeMxfp4(NativeMxfp4Config),
    /// `compressed-tensors`.
    CompressedTensors(CompressedTensorsConfig),
    /// A method that is only read.
    OtherTool(OtherToolConfig),
}

impl QuantizationConfig {
    /// `None` if the config has no such section. The error says why its tensors cannot be read.
    pub fn read(config: Config) -> Result<Option<Self>, String> {
        let section = config.section(SECTION).or(config.text_config().section(SECTION));
        let Some(section) = section.filter(|section| !section.0.is_empty()) else { return Ok(None) };
        let method = section.text("quant_method").unwrap_or("an unnamed method").to_lowercase();
        let declared = match method.as_str() {
            native_fp8::METHOD | native_fp8::MXFP8_METHOD | "fbgemm_fp8" => {
                Self::NativeFp8(NativeFp8Config::read(method, section))
            }
            native_mxfp4::METHOD => Self::NativeMxfp4(NativeMxfp4Config::read(section)),
            compressed_tensors::METHOD => Self::CompressedTensors(CompressedTensorsConfig::read(section)?),
            _ => Self::OtherTool(OtherToolConfig::read(method, section)?),
        };
        if section.section("transform_config").is_some_and(|transforms| !transforms.0.is_empty()) {
            return Err(unreadable("rotations that are applied at run time"));
        }
        Ok(Some(declared))
    }

    /// Takes every account of quantization out of a config.
    pub fn remove_from(config: &mut Map<String, Value>) {
        for key in [SECTION, OLD_SECTION, deepseek_v4::EXPERTS_KEY] {
            config.shift_remove(key);
            if let Some(text_config) = config.get_mut("text_config").and_then(Value::as_object_mut) {
                text_config.shift_remove(key);
            }
        }
    }

    /// Puts it in a config.
    pub fn write_to(&self, config: &mut Map<String, Value>) {
        let section = match self {
            Self::NativeFp8(declared) => declared.write(),
            Self::NativeMxfp4(declared) => declared.write(),
            Self::CompressedTensors(declared) => declared.write(),
            Self::OtherTool(_) => unreachable!("no output has such a method"),
        };
        config.insert(SECTION.into(), section);
    }

    /// Its `quant_method`.
    pub fn method(&self) -> &str {
        match self {
            Self::NativeFp8(declared) => &declared.method,
            Self::NativeMxfp4(_) => native_mxfp4::METHOD,
            Self::CompressedTensors(_) => compressed_tensors::METHOD,
            Self::OtherTool(declared) => &declared.method,
        }
    }

    /// The formats that it declares.
    pub fn formats(&self) -> Vec<Format> {
        match self {
            Self::NativeFp8(declared) => declared.formats(),
            Self::NativeMxfp4(_) => vec![Format::Mxfp4],
            Self::OtherTool(declared) => declared.formats.clone(),
            Self::CompressedTensors(declared) => declared.groups.iter().filter_map(|group| group.weights).collect(),
        }
    }

    /// Whether it declares its FP8 scales to be powers of two.
    pub fn has_power_of_two_scales(&self) -> bool {
        matches!(self, Self::NativeFp8(declared) if declared.power_of_two_scales)
    }

    /// Whether it declares a KV cache of some type other than FP8.
    pub(crate) fn has_other_kv_cache(&self) -> bool {
        matches!(self, Self::CompressedTensors(declared) if declared.kv_cache == Some(compressed_tensors::KvCache::Other))
    }

    /// How an engine rounds the input of a matrix in this format, if it does.
    pub fn input_rounding(declared: Option<&Self>, format: Format) -> Option<Rounding> {
        match declared {
            Some(Self::CompressedTensors(declared)) => declared.input_rounding(format),
            Some(Self::NativeFp8(_) | Self::NativeMxfp4(_) | Self::OtherTool(_)) | None => {
                native_fp8::input_rounding(format, declared.is_some_and(Self::has_power_of_two_scales))
            }
        }
    }
}

/// The shapes that the blocks of a checkpoint's FP8 tensors may have.
pub(crate) fn declared_blocks(declared: Option<&QuantizationConfig>) -> Vec<[usize; 2]> {
    let formats = declared.map(QuantizationConfig::formats).unwrap_or_default();
    let blocks: Vec<_> = formats
        .into_iter()
        .filter(|format| format.codec() == Codec::Fp8)
        .filter_map(|format| format.spec().group.fixed_shape())
        .collect();
    if blocks.is_empty() { vec![[FP8_BLOCK; 2]] } else { blocks }
}
