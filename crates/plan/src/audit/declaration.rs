//! A `quantization_config`, as one engine reads it.

use narrowcast_arch::{Config, Family, Role};
use narrowcast_codec::MX_GROUP;
use narrowcast_weights::{Codes, Model, Weight};
use serde_json::Value;

use super::lookup::{Entries, Match, Names};
use crate::engine::Finding;
use crate::spelling::experts_module;
use crate::{Engine, Status};

/// How values share a scale.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sharing {
    Tensor,
    Row,
    Block([usize; 2]),
}

/// The parameters that an engine builds for a quantized layer.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub codes: Codes,
    pub sharing: Sharing,
    /// What follows a weight's name in those of its codes and its scales.
    pub suffixes: [&'static str; 2],
    pub activations: Activations,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Activations {
    Unquantized,
    Dynamic,
    Static,
}

pub(super) struct Group {
    targets: Entries,
    expected: Expected,
}

pub(super) enum Declaration {
    None,
    Native { key: &'static str, ignored: Entries, linears: Expected, experts: Expected },
    Compressed { ignored: Entries, groups: Vec<Group> },
    GptOss,
}

impl Declaration {
    /// The error is a config that the engine refuses, or that is not judged here.
    pub fn read(model: &Model, engine: Engine) -> Result<Self, Finding> {
        let config = model.config();
        let Some(section) =
            config.section("quantization_config").or(config.text_config().section("quantization_config"))
        else {
            return Ok(Self::None);
        };
        let refused =
            |problem: String| Finding::new(Status::Refused, format!("in config.json's quantization_config, {problem}"));
        match model.quant_method.as_deref().unwrap_or_default() {
            "fp8" => native(section, engine).map_err(refused),
            "compressed-tensors" => compressed(section, engine).map_err(refused),
            "mxfp4" if model.family() == Some(Family::GptOss) => Ok(Self::GptOss),
            "mxfp4" if engine != Engine::Vllm => {
                Err(refused("mxfp4 is a method for gpt-oss alone. Use compressed-tensors".into()))
            }
            method => Err(Finding::new(
                Status::Unverified,
                format!("its rules for the method {method} have not been checked"),
            )),
        }
    }

    /// The key of the ignore list that the engine reads.
    pub fn key(&self) -> Option<&'static str> {
        match self {
            Self::Native { key, .. } => Some(key),
            Self::Compressed { .. } => Some("ignore"),
            Self::None | Self::GptOss => None,
        }
    }

    /// `None` if the engine builds the layer unquantized.
    pub fn expected(&self, weight: &Weight, names: &Names) -> Option<Expected> {
        let role = weight.spec.role;
        match self {
            Self::None => None,
            Self::GptOss => role.is_routed().then_some(mxfp4(["_blocks", "_scales"])),
            Self::Native { ignored, experts, .. } if role.is_routed() => {
                (!names.all().filter_map(experts_module).any(|module| ignored.matches_experts(module)))
                    .then_some(*experts)
            }
            Self::Native { ignored, linears, .. } => {
                (!names.all().any(|name| ignored.matches(name))).then_some(*linears)
            }
            Self::Compressed { ignored, .. } if names.all().any(|name| ignored.matches(name)) => None,
            Self::Compressed { groups, .. } => {
                let by_name = groups.iter().find(|group| names.all().any(|name| group.targets.matches(name)));
                let by_class = || {
                    groups
                        .iter()
                        .find(|group| !matches!(role, Role::Head | Role::Embedding) && group.targets.matches("Linear"))
                };
                by_name.or_else(by_class).map(|group| group.expected)
            }
        }
    }
}

fn mxfp4(suffixes: [&'static str; 2]) -> Expected {
    Expected {
        codes: Codes::E2m1,
        sharing: Sharing::Block([1, MX_GROUP]),
        suffixes,
        activations: Activations::Unquantized,
    }
}

fn block(value: Option<&Value>) -> Option<Sharing> {
    serde_json::from_value(value?.clone()).ok().map(Sharing::Block)
}

fn native(section: Config, engine: Engine) -> Result<Declaration, String> {
    let block = block(section.get("weight_block_size"));
    let activations = match section.text("activation_scheme") {
        Some("dynamic") => Activations::Dynamic,
        Some("static") if block.is_none() => Activations::Static,
        None if engine == Engine::Transformers => Activations::Dynamic,
        _ => return Err("activation_scheme must be \"dynamic\", or \"static\" without blocks. Set it".into()),
    };
    let scales = if block.is_some() || engine == Engine::Transformers { "_scale_inv" } else { "_scale" };
    let linears =
        Expected { codes: Codes::E4m3, sharing: block.unwrap_or(Sharing::Tensor), suffixes: ["", scales], activations };
    let (keys, rule, [flag, value, scales]) = match engine {
        Engine::Vllm => {
            (["ignored_layers", "modules_to_not_convert"], Match::Whole, ["store_dtype", "mxfp4", "_scale"])
        }
        Engine::Sglang => (
            ["ignored_layers", "modules_to_not_convert"],
            Match::Run,
            ["routed_experts_quant_method", "mxfp4", "_scale_inv"],
        ),
        Engine::Transformers => {
            (["modules_to_not_convert", "ignored_layers"], Match::Run, ["expert_dtype", "fp4", "_scale_inv"])
        }
    };
    let counts = |key: &&str| {
        section.get(key).and_then(Value::as_array).is_some_and(|list| engine != Engine::Vllm || !list.is_empty())
    };
    let key = keys.into_iter().find(counts).unwrap_or("modules_to_not_convert");
    // A dotted name is its own pattern, and thousands of those would be slow to compile.
    let is_name = |entry: &str| entry.chars().all(|char| char.is_alphanumeric() || "._".contains(char));
    let pattern =
        |entry: &str| (engine == Engine::Transformers && !is_name(entry)).then(|| format!(r"(?:{entry})(\.|$)"));
    let ignored = Entries::new(section.get(key), rule, pattern)?;
    let experts = if section.text(flag) == Some(value) { mxfp4(["", scales]) } else { linears };
    Ok(Declaration::Native { key, ignored, linears, experts })
}

fn compressed(section: Config, engine: Engine) -> Result<Declaration, String> {
    let pattern = |entry: &str| entry.strip_prefix("re:").map(str::to_owned);
    let mut groups = Vec::new();
    for (name, group) in section.section("config_groups").iter().flat_map(|groups| groups.0) {
        let (weights, inputs) = (&group["weights"], &group["input_activations"]);
        let sharing = match weights["strategy"].as_str() {
            _ if weights.is_null() => continue,
            Some("tensor") => Some(Sharing::Tensor),
            Some("channel") => Some(Sharing::Row),
            Some("block") => block(weights.get("block_structure")),
            _ => weights["group_size"].as_u64().map(|size| Sharing::Block([1, size as usize])),
        };
        let sharing =
            sharing.ok_or_else(|| format!("{name} does not say how its weights share scales. Restore the original"))?;
        let activations = match inputs.is_null() {
            true => Activations::Unquantized,
            false if inputs["dynamic"] == true => Activations::Dynamic,
            false => Activations::Static,
        };
        let (codes, mark, format) = if weights["num_bits"] == 4 {
            (Codes::E2m1, "_packed", "mxfp4-pack-quantized")
        } else {
            (Codes::E4m3, "", "float-quantized")
        };
        let declared = group["format"].as_str().or(section.text("format")).unwrap_or_default();
        if codes == Codes::E4m3
            && activations != Activations::Unquantized
            && ![format, "naive-quantized", "mxfp8-quantized"].contains(&declared)
        {
            return Err(format!("{name} has the format {declared:?}, and its weights call for {format:?}. Set that"));
        }
        let targets = Entries::new(group.get("targets"), Match::Whole, pattern)?;
        groups.push(Group { targets, expected: Expected { codes, sharing, suffixes: [mark, "_scale"], activations } });
    }
    let has_blocks = |group: &&Group| weights_are_blocks(group.expected);
    let mut blocks = groups.iter().filter(has_blocks).peekable();
    if engine == Engine::Sglang && blocks.peek().is_some() && !blocks.any(|group| group.targets.matches("Linear")) {
        return Err(
            "no group of FP8 blocks targets Linear, and it reads the block size from no other. Make one do so".into()
        );
    }
    let rule = if engine == Engine::Sglang { Match::Suffix } else { Match::Whole };
    Ok(Declaration::Compressed { ignored: Entries::new(section.get("ignore"), rule, pattern)?, groups })
}

pub(super) fn weights_are_blocks(expected: Expected) -> bool {
    matches!(expected.sharing, Sharing::Block([rows, _]) if rows > 1)
}
