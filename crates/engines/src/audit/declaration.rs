//! The layers that one engine builds from a `quantization_config`.

use narrowcast_arch::Role;
use narrowcast_codec::{Codec, Component, Format};
use narrowcast_weights::conventions::compressed_tensors::{
    CompressedTensorsConfig, ConfigGroup, EVERY_LINEAR, PATTERN_MARK, compressors,
};
use narrowcast_weights::conventions::native_fp8::{self, IgnoreKey, NativeFp8Config};
use narrowcast_weights::conventions::{InputScaling, TensorName, deepseek_v4};
use narrowcast_weights::{Convention, Model, QuantizationConfig, Weight};

use super::lookup::{Entries, LayerNames};
use crate::judge::common::has_blocks;
use crate::names::experts_module;
use crate::rules::{ConfigReading, Matching};
use crate::verdict::Finding;
use crate::{Engine, Status};

/// The parameters that an engine builds for a quantized layer.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub format: Format,
    pub codes: TensorName,
    /// What follows a weight's name in that of its scales.
    pub scale_suffix: &'static str,
    /// `None` if inputs stay unquantized.
    pub inputs: Option<InputScaling>,
    pub has_fp8_inputs: bool,
}

impl Expected {
    fn new(convention: Convention, format: Format, inputs: Option<InputScaling>) -> Self {
        let name = |component| {
            convention.tensor_name(format, component).expect("a convention has the formats that it declares")
        };
        let scales = format.components().nth(1).expect("every format has scales after its codes");
        Self {
            format,
            codes: name(Component::Codes),
            scale_suffix: name(scales).suffix,
            inputs,
            has_fp8_inputs: inputs.is_some(),
        }
    }
}

pub(super) enum Declaration {
    None,
    NativeFp8 { key: IgnoreKey, ignored: Entries, linears: Expected, experts: Expected },
    NativeMxfp4,
    CompressedTensors { ignored: Entries, groups: Vec<(Entries, Expected)> },
}

impl Declaration {
    /// The error is a config that the engine refuses, or that is not judged here.
    pub fn read(model: &Model, engine: Engine) -> Result<Self, Finding> {
        let reading = engine.loader().config_reading();
        let refused =
            |problem: String| Finding::new(Status::Refused, format!("in config.json's quantization_config, {problem}"));
        let is_published_in_mxfp4 = model.family.is_some_and(|family| family.native_mxfp4_ignore_list.is_some());
        let lost_prefix = (reading.lost_prefix)(model);
        match &model.quantization {
            None => Ok(Self::None),
            Some(QuantizationConfig::NativeFp8(config)) if config.method == native_fp8::METHOD => {
                let mut declaration = Self::native_fp8(config, reading, lost_prefix).map_err(refused)?;
                if let Self::NativeFp8 { experts, .. } = &mut declaration
                    && takes_v4_experts_as_mxfp4(model, reading)
                {
                    *experts = Expected::new(Convention::DeepseekV4 { has_mxfp4_experts: true }, Format::Mxfp4, None);
                    experts.has_fp8_inputs = true;
                }
                Ok(declaration)
            }
            Some(declared) if declared.formats().iter().any(|format| matches!(format, Format::Int4Other { .. })) => {
                Err(Finding::new(Status::Unverified, "its rules for this layout of INT4 have not been checked"))
            }
            Some(QuantizationConfig::CompressedTensors(config)) => {
                Self::compressed_tensors(config, reading, lost_prefix).map_err(refused)
            }
            Some(QuantizationConfig::NativeMxfp4(_)) if is_published_in_mxfp4 => Ok(Self::NativeMxfp4),
            Some(QuantizationConfig::NativeMxfp4(_)) if !reading.has_general_native_mxfp4 => {
                Err(refused("mxfp4 is a method for gpt-oss alone. Use compressed-tensors".into()))
            }
            Some(other) => {
                let reason = format!("its rules for the method {} have not been checked", other.method());
                Err(Finding::new(Status::Unverified, reason))
            }
        }
    }

    /// The key of the ignore list that the engine reads.
    pub fn ignore_key(&self) -> Option<&'static str> {
        match self {
            Self::NativeFp8 { key, .. } => Some(key.name()),
            Self::CompressedTensors { .. } => Some("ignore"),
            Self::None | Self::NativeMxfp4 => None,
        }
    }

    /// `None` if the engine builds the layer unquantized.
    pub fn expected(&self, weight: &Weight, names: &LayerNames) -> Option<Expected> {
        let role = weight.spec.role;
        let lists_it = |entries: &Entries| names.all().any(|name| entries.matches(name));
        match self {
            Self::None => None,
            Self::NativeMxfp4 => role.is_routed().then(|| Expected::new(Convention::NativeMxfp4, Format::Mxfp4, None)),
            Self::NativeFp8 { ignored, experts, .. } if role.is_routed() => {
                let is_ignored = names.all().filter_map(experts_module).any(|module| ignored.matches_experts(module));
                (!is_ignored).then_some(*experts)
            }
            Self::NativeFp8 { ignored, linears, .. } => (!lists_it(ignored)).then_some(*linears),
            Self::CompressedTensors { ignored, .. } if lists_it(ignored) => None,
            Self::CompressedTensors { groups, .. } => {
                let is_linear = !matches!(role, Role::Head | Role::Embedding);
                let by_name = groups.iter().find(|(targets, _)| lists_it(targets));
                let by_class = || groups.iter().find(|(targets, _)| is_linear && targets.matches(EVERY_LINEAR));
                by_name.or_else(by_class).map(|(_, expected)| *expected)
            }
        }
    }

    fn native_fp8(
        config: &NativeFp8Config,
        reading: &ConfigReading,
        lost_prefix: Option<&str>,
    ) -> Result<Self, String> {
        let scaling =
            if config.activation_scheme.is_some() { config.input_scaling() } else { reading.default_input_scaling };
        if scaling.is_none() {
            return Err("activation_scheme must be \"dynamic\", or \"static\" without blocks. Set it".into());
        }
        let mut linears = Expected::new(Convention::NativeFp8, config.format(), scaling);
        if config.block.is_none() {
            linears.scale_suffix = reading.tensor_scale_suffix;
        }
        let mut experts = linears;
        if config.mxfp4_experts.contains(&reading.mxfp4_experts_flag) {
            experts = Expected::new(Convention::NativeFp8WithMxfp4Experts, Format::Mxfp4, None);
            experts.scale_suffix = reading.mxfp4_experts_scale_suffix;
        }

        let counts = |key: &IgnoreKey| {
            config.ignore_list(*key).is_some_and(|list| !(list.is_empty() && reading.skips_empty_ignore_list))
        };
        let key = reading.ignore_keys.into_iter().find(counts).unwrap_or(IgnoreKey::ModulesToNotConvert);
        // A dotted name is its own pattern, and thousands of those would be slow to compile.
        let is_name = |entry: &str| entry.chars().all(|char| char.is_alphanumeric() || "._".contains(char));
        let pattern = |entry: &str| {
            (reading.native_entries_are_patterns && !is_name(entry)).then(|| format!(r"(?:{entry})(\.|$)"))
        };
        let listed = without_prefix(config.ignore_list(key).unwrap_or_default(), lost_prefix);
        let ignored = Entries::new(&listed, reading.native_matching, pattern)?;
        Ok(Self::NativeFp8 { key, ignored, linears, experts })
    }

    fn compressed_tensors(
        config: &CompressedTensorsConfig,
        reading: &ConfigReading,
        lost_prefix: Option<&str>,
    ) -> Result<Self, String> {
        let pattern = |entry: &str| entry.strip_prefix(PATTERN_MARK).map(str::to_owned);
        let mut groups = Vec::new();
        for group in &config.groups {
            let expected = expected_of(group)?;
            groups.push((Entries::new(&group.targets, Matching::Whole, pattern)?, expected));
        }
        let blocks: Vec<_> = groups.iter().filter(|(_, expected)| has_blocks(expected.format)).collect();
        let finds_block_size = blocks.is_empty() || blocks.iter().any(|(targets, _)| targets.matches(EVERY_LINEAR));
        if reading.reads_block_size_from_linear_group && !finds_block_size {
            return Err(
                "no group of FP8 blocks targets Linear, and it reads the block size from no other. Make one do so"
                    .into(),
            );
        }
        Ok(Self::CompressedTensors {
            ignored: Entries::new(&without_prefix(&config.ignore, lost_prefix), reading.compressed_matching, pattern)?,
            groups,
        })
    }
}

fn takes_v4_experts_as_mxfp4(model: &Model, reading: &ConfigReading) -> bool {
    let are_stored_so = || model.weights.iter().any(|weight| weight.format == Some(Format::Mxfp4));
    model.has_deepseek_v4_names()
        && (reading.takes_v4_experts_as_mxfp4)(deepseek_v4::declares_mxfp4_experts(model.config()), are_stored_so())
}

/// The entries that do not start with `prefix`.
fn without_prefix(list: &[String], prefix: Option<&str>) -> Vec<String> {
    list.iter().filter(|entry| prefix.is_none_or(|prefix| !entry.starts_with(prefix))).cloned().collect()
}

fn expected_of(group: &ConfigGroup) -> Result<Expected, String> {
    let ConfigGroup { name, compressor, .. } = group;
    let Some(format) = group.weights else {
        return Err(format!(
            "{name} does not say how its weights share scales in any known format. Restore the original"
        ));
    };
    // Engines consult the name only to choose a kernel for INT4, or for FP8 inputs.
    let needs_its_name = format.codec() == Codec::Int4 || (format.codec() == Codec::Fp8 && group.inputs.is_some());
    if needs_its_name && !compressors(format).contains(&compressor.as_str()) {
        let wanted = compressors(format)[0];
        return Err(format!("{name} has the format {compressor:?}, and its weights call for {wanted:?}. Set that"));
    }
    let rounding = group.inputs.and_then(|inputs| inputs.rounding);
    Ok(Expected {
        has_fp8_inputs: rounding.is_some_and(|rounding| rounding.format.codec() == Codec::Fp8),
        ..Expected::new(Convention::CompressedTensors, format, group.inputs.map(|inputs| inputs.scaling))
    })
}
