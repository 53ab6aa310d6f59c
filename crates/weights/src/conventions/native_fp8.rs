//! `quant_method: fp8`: one format for all linear layers, apart from a flag that makes the routed experts MXFP4.

use narrowcast_arch::Config;
use narrowcast_checkpoint::Dtype;
use narrowcast_codec::{Codec, Component, FP8_BLOCK, Format, MX_GROUP, Rounding, ScaleRule};
use serde_json::{Value, json};

use super::terms::{InputScaling, TensorName, block_shape, names};

/// Its `quant_method`.
pub const METHOD: &str = "fp8";
pub(super) const MXFP8_METHOD: &str = "mxfp8";
const POWER_OF_TWO: &str = "ue8m0";

/// Its `quantization_config`.
#[derive(Clone, Debug, PartialEq)]
pub struct NativeFp8Config {
    /// [`METHOD`], or another name for it.
    pub method: String,
    /// The block that shares a scale. Without one, the whole tensor does.
    pub block: Option<[usize; 2]>,
    /// `activation_scheme`, as it is written.
    pub activation_scheme: Option<String>,
    /// Whether scales are powers of two, the inputs' included.
    pub power_of_two_scales: bool,
    /// The flags that are set. Each engine reads one of them.
    pub mxfp4_experts: Vec<Mxfp4ExpertsFlag>,
    /// The ignore lists that are present. Each engine prefers one of them.
    pub ignore_lists: Vec<(IgnoreKey, Vec<String>)>,
}

/// A key that makes the routed experts MXFP4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mxfp4ExpertsFlag {
    /// `store_dtype: mxfp4`.
    StoreDtype,
    /// `routed_experts_quant_method: mxfp4`.
    RoutedExpertsQuantMethod,
    /// `expert_dtype: fp4`.
    ExpertDtype,
}

/// A key that lists the unquantized modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IgnoreKey {
    /// `ignored_layers`.
    IgnoredLayers,
    /// `modules_to_not_convert`.
    ModulesToNotConvert,
}

impl Mxfp4ExpertsFlag {
    const ALL: [Self; 3] = [Self::StoreDtype, Self::RoutedExpertsQuantMethod, Self::ExpertDtype];

    fn key_and_value(self) -> (&'static str, &'static str) {
        match self {
            Self::StoreDtype => ("store_dtype", "mxfp4"),
            Self::RoutedExpertsQuantMethod => ("routed_experts_quant_method", "mxfp4"),
            Self::ExpertDtype => ("expert_dtype", "fp4"),
        }
    }
}

impl IgnoreKey {
    const ALL: [Self; 2] = [Self::IgnoredLayers, Self::ModulesToNotConvert];

    /// As it is written.
    pub fn name(self) -> &'static str {
        match self {
            Self::IgnoredLayers => "ignored_layers",
            Self::ModulesToNotConvert => "modules_to_not_convert",
        }
    }
}

impl NativeFp8Config {
    /// For FP8 blocks with dynamic inputs, in a form that every engine reads.
    pub fn new(ignored: Vec<String>, power_of_two_scales: bool, mxfp4_experts: Option<Mxfp4ExpertsFlag>) -> Self {
        Self {
            method: METHOD.to_owned(),
            block: Some([FP8_BLOCK; 2]),
            activation_scheme: Some("dynamic".to_owned()),
            power_of_two_scales,
            mxfp4_experts: Vec::from_iter(mxfp4_experts),
            ignore_lists: vec![(IgnoreKey::ModulesToNotConvert, ignored)],
        }
    }

    pub(super) fn read(method: String, section: Config) -> Self {
        let is_set = |flag: &Mxfp4ExpertsFlag| {
            let (key, value) = flag.key_and_value();
            section.text(key) == Some(value)
        };
        let list_under = |key: IgnoreKey| Some((key, names(section.get(key.name()))?));
        Self {
            block: block_shape(section.get("weight_block_size")).or((method == MXFP8_METHOD).then_some([1, MX_GROUP])),
            method,
            activation_scheme: section.text("activation_scheme").map(str::to_owned),
            power_of_two_scales: section.text("scale_fmt") == Some(POWER_OF_TWO),
            mxfp4_experts: Mxfp4ExpertsFlag::ALL.into_iter().filter(is_set).collect(),
            ignore_lists: IgnoreKey::ALL.into_iter().filter_map(list_under).collect(),
        }
    }

    pub(super) fn write(&self) -> Value {
        let mut section = json!({
            "quant_method": self.method,
            "activation_scheme": self.activation_scheme,
            "fmt": "e4m3",
            "weight_block_size": self.block,
        });
        if self.power_of_two_scales {
            section["scale_fmt"] = POWER_OF_TWO.into();
        }
        for (key, value) in self.mxfp4_experts.iter().map(|flag| flag.key_and_value()) {
            section[key] = value.into();
        }
        for (key, list) in &self.ignore_lists {
            section[key.name()] = json!(list);
        }
        section
    }

    /// The format of its linear layers.
    pub fn format(&self) -> Format {
        self.block.map_or(Format::Fp8Tensor, Format::fp8_in_blocks)
    }

    pub(super) fn formats(&self) -> Vec<Format> {
        [self.format()].into_iter().chain(self.mxfp4_experts.first().map(|_| Format::Mxfp4)).collect()
    }

    /// `None` if `activation_scheme` is missing, or is nothing that goes with these weights.
    pub fn input_scaling(&self) -> Option<InputScaling> {
        match self.activation_scheme.as_deref()? {
            "dynamic" => Some(InputScaling::Dynamic),
            "static" if self.block.is_none() => Some(InputScaling::Static),
            _ => None,
        }
    }

    /// The ignore list under a key, if it is present.
    pub fn ignore_list(&self, key: IgnoreKey) -> Option<&[String]> {
        self.ignore_lists.iter().find(|(own, _)| *own == key).map(|(_, list)| list.as_slice())
    }
}

/// Inputs are rounded in groups as wide as the weight's. Static and per-tensor scales are taken for each token.
pub(super) fn input_rounding(weights: Format, power_of_two_scales: bool) -> Option<Rounding> {
    let declared_rule = if power_of_two_scales { ScaleRule::PowerOfTwo } else { ScaleRule::Float };
    match weights {
        Format::Fp8Block => Some(Rounding::fp8_in_groups(FP8_BLOCK, declared_rule)),
        Format::Fp8OtherBlock { block: [1, width] } => Some(Rounding::fp8_in_groups(width, ScaleRule::PowerOfTwo)),
        Format::Fp8OtherBlock { block: [_, width] } => Some(Rounding::fp8_in_groups(width, declared_rule)),
        Format::Fp8Channel | Format::Fp8Tensor => Some(Rounding::FP8_BY_TOKEN),
        Format::Mxfp4
        | Format::Nvfp4
        | Format::Int4Group32
        | Format::Int4Group64
        | Format::Int4Group128
        | Format::Int4Other { .. } => None,
    }
}

pub(super) fn tensor_name(format: Format, component: Component) -> Option<TensorName> {
    let [codes, scales] = match format.codec() {
        Codec::Fp8 => [Dtype::F8_E4M3, Dtype::F32],
        // SGLang copies these scales into F32 by value, so plain bytes would be misread.
        Codec::Mxfp4 => [Dtype::I8, Dtype::F8_E8M0],
        Codec::Nvfp4 | Codec::Int4 => return None,
    };
    Some(match component {
        Component::Codes => TensorName { suffix: "", dtype: codes },
        Component::GroupScales => TensorName { suffix: "_scale_inv", dtype: scales },
        Component::TensorScale => TensorName { suffix: "_scale", dtype: scales },
        Component::TensorDivisor
        | Component::InputDivisor
        | Component::Shape
        | Component::ZeroPoints
        | Component::GroupIndices => return None,
    })
}
