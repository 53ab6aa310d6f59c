//! `quant_method: compressed-tensors`: groups of layers, each with its own format for weights and for inputs.

use narrowcast_arch::Config;
use narrowcast_checkpoint::{Dtype, dtype_of_scales};
use narrowcast_codec::{
    Codec, Component, FP8_BLOCK, Format, Grid, Group, Int4Layout, NVFP4_GROUP, Rounding, ScaleRule, ScaleType,
};
use serde_json::{Map, Value, json};

use super::terms::{InputScaling, TensorName, block_shape, names, positive, unreadable};

pub(super) const METHOD: &str = "compressed-tensors";
/// The target that stands for every linear layer.
pub const EVERY_LINEAR: &str = "Linear";
/// Starts a target, or an entry of the ignore list, that is a regular expression.
pub const PATTERN_MARK: &str = "re:";
/// What follows a module's name in that of the static scale of its NVFP4 inputs.
pub(crate) const INPUT_DIVISOR: &str = ".input_global_scale";
const EXPONENT_SCALES: &str = "torch.uint8";
const E4M3_SCALES: &str = "torch.float8_e4m3fn";

/// Its `quantization_config`.
#[derive(Clone, Debug, PartialEq)]
pub struct CompressedTensorsConfig {
    /// Those that quantize weights, in order.
    pub groups: Vec<ConfigGroup>,
    /// The modules that stay unquantized.
    pub ignore: Vec<String>,
    /// The type of the KV cache, if it declares one.
    pub kv_cache: Option<KvCache>,
}

/// One of `config_groups`.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigGroup {
    /// Its key.
    pub name: String,
    /// The modules and classes that it applies to.
    pub targets: Vec<String>,
    /// Its `format`, or else the config's. This names the compressor that packed the weights.
    pub compressor: String,
    /// `None` if they are in no format of the table.
    pub weights: Option<Format>,
    /// `None` if inputs stay unquantized.
    pub inputs: Option<DeclaredInputs>,
}

/// A group's `input_activations`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeclaredInputs {
    /// What they are rounded to. Static and per-tensor scales count as a scale for each token.
    pub rounding: Option<Rounding>,
    /// Where their scales come from.
    pub scaling: InputScaling,
}

/// The type that `kv_cache_scheme` declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvCache {
    /// FP8, with static scales.
    Fp8,
    /// Anything else. It is never written.
    Other,
}

impl CompressedTensorsConfig {
    pub(super) fn read(section: Config) -> Result<Self, String> {
        let mut groups = Vec::new();
        for (name, group) in section.section("config_groups").iter().flat_map(|groups| groups.0) {
            if group["weights"].is_null() {
                continue;
            }
            let weights = read_format(&group["weights"]);
            let compressor = group["format"].as_str().or(section.text("format")).unwrap_or_default();
            if group["weights"]["type"] == "int" {
                if weights.is_none() {
                    return Err(unreadable(&format!("integer weights of {} bits", group["weights"]["num_bits"])));
                }
                if compressor.starts_with("marlin") {
                    return Err(unreadable(compressor));
                }
            }
            groups.push(ConfigGroup {
                name: name.clone(),
                targets: names(group.get("targets")).unwrap_or_default(),
                compressor: compressor.to_owned(),
                weights,
                inputs: read_inputs(&group["input_activations"]),
            });
        }
        let kv_cache = section.get("kv_cache_scheme").map(|scheme| {
            let is_fp8 = scheme["type"] != "int" && scheme["num_bits"].as_u64().is_none_or(|bits| bits == 8);
            if is_fp8 { KvCache::Fp8 } else { KvCache::Other }
        });
        Ok(Self { groups, ignore: names(section.get("ignore")).unwrap_or_default(), kv_cache })
    }

    pub(super) fn write(&self) -> Value {
        let write_group = |group: &ConfigGroup| {
            let settings = json!({
                "targets": group.targets,
                "format": group.compressor,
                "weights": group.weights.map(|format| write_format(format, InputScaling::Static)),
                "input_activations": group.inputs.and_then(write_inputs),
            });
            (group.name.clone(), settings)
        };
        let first_compressor = self.groups.first().map(|group| group.compressor.as_str());
        let only_compressor =
            first_compressor.filter(|&first| self.groups.iter().all(|group| group.compressor == first));
        // SGLang's INT4 experts read this key, and not their group's.
        let of_integers = self.groups.iter().find(|group| group.weights.map(Format::codec) == Some(Codec::Int4));
        let common_compressor = only_compressor.or(of_integers.map(|group| group.compressor.as_str()));
        let has_fp8_cache = self.kv_cache == Some(KvCache::Fp8);
        json!({
            "quant_method": METHOD,
            "format": common_compressor.unwrap_or("mixed-precision"),
            "quantization_status": "compressed",
            "config_groups": self.groups.iter().map(write_group).collect::<Map<_, _>>(),
            "ignore": self.ignore,
            "kv_cache_scheme": has_fp8_cache.then(|| write_format(Format::Fp8Tensor, InputScaling::Static)),
        })
    }

    pub(super) fn input_rounding(&self, weights: Format) -> Option<Rounding> {
        let group = self.groups.iter().find(|group| group.weights == Some(weights))?;
        // No kernel takes inputs that are narrower than its weights.
        group.inputs?.rounding.filter(|inputs| bits_of(inputs.format) >= bits_of(weights))
    }
}

impl ConfigGroup {
    /// The group that an output has at this index, with the inputs that engines have the best kernels for.
    pub fn new(index: usize, format: Format, is_for_experts: bool, targets: Vec<String>) -> Self {
        let rounding = match format {
            Format::Fp8Block => Some(Rounding::fp8_in_groups(FP8_BLOCK, ScaleRule::Float)),
            Format::Fp8OtherBlock { block: [_, width] } => Some(Rounding::fp8_in_groups(width, ScaleRule::Float)),
            Format::Fp8Channel | Format::Fp8Tensor => Some(Rounding::FP8_BY_TOKEN),
            // Without this, vLLM rounds the experts' inputs to 4 bits on Blackwell, and has no kernel on ROCm.
            Format::Mxfp4 => is_for_experts.then_some(Rounding::FP8_BY_TOKEN),
            Format::Nvfp4
            | Format::Int4Group32
            | Format::Int4Group64
            | Format::Int4Group128
            | Format::Int4Other { .. } => None,
        };
        Self {
            name: format!("group_{index}"),
            targets,
            compressor: compressors(format)[0].to_owned(),
            weights: Some(format),
            inputs: rounding.map(|_| DeclaredInputs { rounding, scaling: InputScaling::Dynamic }),
        }
    }

    /// The same group, with inputs in NVFP4 if its weights are.
    pub fn with_nvfp4_inputs(self) -> Self {
        let inputs = DeclaredInputs { rounding: Some(Rounding::NVFP4), scaling: InputScaling::Static };
        if self.weights == Some(Format::Nvfp4) { Self { inputs: Some(inputs), ..self } } else { self }
    }
}

/// The values of `format` under which such weights are read. The first is the one to write.
pub fn compressors(format: Format) -> &'static [&'static str] {
    match format.codec() {
        Codec::Fp8 => &["float-quantized", "naive-quantized", "mxfp8-quantized"],
        Codec::Mxfp4 => &["mxfp4-pack-quantized"],
        Codec::Nvfp4 => &["nvfp4-pack-quantized"],
        Codec::Int4 => &["pack-quantized"],
    }
}

pub(super) fn tensor_name(format: Format, component: Component) -> Option<TensorName> {
    let scales = |scale_type| TensorName { suffix: "_scale", dtype: dtype_of_scales(scale_type) };
    match (component, format.codec()) {
        (Component::Codes, Codec::Fp8) => Some(TensorName { suffix: "", dtype: Dtype::F8_E4M3 }),
        (Component::Codes, Codec::Mxfp4 | Codec::Nvfp4) => Some(TensorName { suffix: "_packed", dtype: Dtype::U8 }),
        (Component::Codes, Codec::Int4) => Some(TensorName { suffix: "_packed", dtype: Dtype::I32 }),
        (Component::GroupScales, _) => format.spec().group_scale.map(scales),
        (Component::TensorScale, _) => format.spec().tensor_scale.map(scales),
        (Component::TensorDivisor, _) => Some(TensorName { suffix: "_global_scale", dtype: Dtype::F32 }),
        (Component::InputDivisor, _) => Some(TensorName { suffix: INPUT_DIVISOR, dtype: Dtype::F32 }),
        (Component::Shape, _) => Some(TensorName { suffix: "_shape", dtype: Dtype::I64 }),
        (Component::ZeroPoints | Component::GroupIndices, _) => None,
    }
}

fn bits_of(format: Format) -> usize {
    format.spec().packing.bits()
}

fn type_of(format: Format) -> &'static str {
    match format.spec().grid {
        Grid::Float(_) => "float",
        Grid::Integer { .. } => "int",
    }
}

/// The format that a `QuantizationArgs` describes.
fn read_format(arguments: &Value) -> Option<Format> {
    let group = match arguments["strategy"].as_str() {
        Some("tensor") => Group::Tensor,
        Some("channel") => Group::Row,
        Some("block") => Group::Block(block_shape(arguments.get("block_structure"))?),
        _ => Group::Run(positive(&arguments["group_size"])?),
    };
    let bits = positive(&arguments["num_bits"]).unwrap_or(8);
    let kind = arguments["type"].as_str().unwrap_or("float");
    if kind == "int" {
        let layout = Int4Layout {
            has_zero_points: arguments["symmetric"] == false,
            is_reordered: ["group", "dynamic"].iter().any(|order| arguments["actorder"] == *order)
                || arguments["actorder"] == true,
            ..Int4Layout::symmetric(group)
        };
        return (bits == 4 && matches!(group, Group::Run(_) | Group::Row)).then(|| Format::int4(layout));
    }
    let fp8_in_blocks = group.fixed_shape().map(Format::fp8_in_blocks);
    let has_group = |format: &Format| format.spec().group == group || Some(*format) == fp8_in_blocks;
    let mut candidates = Format::ALL.iter().copied().chain(fp8_in_blocks).filter(has_group);
    candidates.find(|&format| bits_of(format) == bits && type_of(format) == kind)
}

fn write_format(format: Format, scaling: InputScaling) -> Value {
    let mut arguments = json!({
        "num_bits": bits_of(format),
        "type": type_of(format),
        "symmetric": true,
        "dynamic": scaling == InputScaling::Dynamic,
    });
    match format.spec().group {
        Group::Run(length) | Group::Block([1, length]) => {
            arguments["strategy"] = "group".into();
            arguments["group_size"] = length.into();
        }
        Group::Block(block) => {
            arguments["strategy"] = "block".into();
            arguments["block_structure"] = json!(block);
        }
        // A row of inputs is a token.
        Group::Row if scaling == InputScaling::Dynamic => arguments["strategy"] = "token".into(),
        Group::Row => arguments["strategy"] = "channel".into(),
        Group::Tensor => arguments["strategy"] = "tensor".into(),
    }
    if format.spec().group_scale == Some(ScaleType::E8m0) {
        arguments["scale_dtype"] = EXPONENT_SCALES.into();
    }
    if format == Format::Nvfp4 {
        arguments["strategy"] = "tensor_group".into();
        arguments["scale_dtype"] = E4M3_SCALES.into();
    }
    arguments
}

fn read_inputs(arguments: &Value) -> Option<DeclaredInputs> {
    if arguments.is_null() {
        return None;
    }
    let rule = if arguments["scale_dtype"] == EXPONENT_SCALES { ScaleRule::PowerOfTwo } else { ScaleRule::Float };
    let rounding = positive(&arguments["num_bits"]).map(|bits| match (bits, positive(&arguments["group_size"])) {
        (4, Some(NVFP4_GROUP)) => Rounding::NVFP4,
        (4, _) => Rounding { format: Format::Mxfp4, rule: ScaleRule::PowerOfTwo },
        (_, Some(length)) => Rounding::fp8_in_groups(length, rule),
        (_, None) => Rounding::FP8_BY_TOKEN,
    });
    let scaling = if arguments["dynamic"] == true { InputScaling::Dynamic } else { InputScaling::Static };
    Some(DeclaredInputs { rounding, scaling })
}

fn write_inputs(inputs: DeclaredInputs) -> Option<Value> {
    let format = inputs.rounding?.format;
    let mut arguments = write_format(format, inputs.scaling);
    // The groups' scales are found at run time, and only the tensor's is stored.
    if format == Format::Nvfp4 {
        arguments["dynamic"] = "local".into();
    }
    Some(arguments)
}
