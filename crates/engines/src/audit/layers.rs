//! Compares each stored layer with the parameters that an engine builds for it.

use std::collections::{HashMap, HashSet};

use narrowcast_arch::{ExpertStorage, Role};
use narrowcast_checkpoint::Dtype;
use narrowcast_codec::Format;
use narrowcast_weights::conventions::{InputScaling, TensorName, deepseek_v4};
use narrowcast_weights::{Model, QuantizationConfig, Weight, scaled_module};

use super::declaration::{Declaration, Expected};
use super::lookup::LayerNames;
use crate::Status::{Caveat, Misreads, Refused};
use crate::{Engine, Status};

/// One way in which a tensor or a layer goes wrong.
pub(super) struct Fault {
    pub status: Status,
    /// A tensor or a module.
    pub subject: String,
    /// What follows its name in a sentence.
    pub problem: String,
}

/// Layers that an engine fuses into one parameter, and that are not stored alike. transformers fuses only experts.
pub(super) fn mixed_fusions(model: &Model, engine: Engine) -> Vec<Fault> {
    let may_be_fused = |Weight { spec, .. }: &&Weight| {
        spec.is_quantizable() && !spec.site.draft && (engine.is_server() || spec.role.is_routed())
    };
    let storage = |weight: &Weight| weight.format.map_or("unquantized".into(), |format| format.to_string());
    let mut first_parts = HashMap::new();
    let mut faults = Vec::new();
    for weight in model.weights.iter().filter(may_be_fused) {
        let first: &Weight = first_parts.entry(model.fusion_key(weight)).or_insert(weight);
        if first.format != weight.format {
            let problem = format!(
                "is {}, and is fused with a layer that is {}. Quantize all parts alike, or none",
                storage(weight),
                storage(first)
            );
            faults.push(Fault { status: Refused, subject: weight.spec.module().to_owned(), problem });
        }
    }
    faults
}

/// Layers that are stored in one way and declared in another.
pub(super) fn contradictions(model: &Model, engine: Engine, declaration: &Declaration) -> Vec<Fault> {
    let with_input_scale: HashSet<_> =
        model.dropped.iter().filter_map(|dropped| scaled_module(&dropped.name)).collect();
    let mut of_first_expert = HashMap::new();
    let mut faults = Vec::new();
    for weight in model.weights.iter().filter(|weight| !weight.spec.site.draft && weight.spec.role != Role::Other) {
        let spec = &weight.spec;
        let layer = StoredLayer { model, weight, engine, declaration };
        let look_up = || declaration.expected(weight, &LayerNames::of(model, weight, engine));
        let expected = match spec.site.expert {
            _ if !layer.follows_config() => None,
            // Engines ask about a layer's first expert alone.
            Some(_) => *of_first_expert.entry((spec.site.layer, spec.role)).or_insert_with(look_up),
            None => look_up(),
        };
        let misreading = layer.storage_problem(expected).map(|problem| (Misreads, problem));
        let problem = misreading.or_else(|| layer.kernel_problem(expected?, with_input_scale.contains(spec.module())));
        faults.extend(problem.map(|(status, problem)| Fault { status, subject: spec.module().to_owned(), problem }));
    }
    faults
}

struct StoredLayer<'a> {
    model: &'a Model<'a>,
    weight: &'a Weight,
    engine: Engine,
    declaration: &'a Declaration,
}

impl StoredLayer<'_> {
    /// Whether the engine builds this layer as its config says. All others it builds unquantized.
    fn follows_config(&self) -> bool {
        let Self { model, weight, engine, .. } = *self;
        let role = weight.spec.role;
        let class_quantizes_it = engine.class(model.family).also_quantizes.contains(&role);
        let is_compressed_tensors = matches!(model.quantization, Some(QuantizationConfig::CompressedTensors(_)));
        match role {
            _ if !weight.spec.is_matrix() => false,
            Role::IndexerKey if engine.loader().config_reading().decodes_indexer_key => {
                // A format that is only read has not been tried here, and is taken to follow the config.
                weight.format.is_none_or(|format| format == Format::Fp8Block || !format.is_written())
            }
            Role::Router | Role::LatentInput | Role::LatentOutput => class_quantizes_it,
            Role::PerLayerProjection | Role::PerLayerGate | Role::PerLayerOutput => class_quantizes_it,
            Role::ScoreInput | Role::Score => class_quantizes_it,
            Role::DeltaGates | Role::DeltaDecayGate => true,
            Role::Vision if model.family.is_some() => {
                let tower = model.architecture.as_ref().and_then(|known| known.vision_tower);
                engine.class(model.family).quantizes_tower
                    && tower.is_some_and(|tower| tower.split(&weight.spec.name).is_some())
            }
            Role::Embedding => engine.class(model.family).quantizes_vocabulary.contains(&role) && is_compressed_tensors,
            Role::Head => is_compressed_tensors,
            _ => role.split().is_some() || (model.family.is_none() && weight.is_quantized()),
        }
    }

    fn storage_problem(&self, expected: Option<Expected>) -> Option<String> {
        let storage = self.weight.storage();
        let advice = match (self.weight.format, expected, self.declaration.ignore_key()) {
            (None, None, _) => return None,
            (Some(stored), Some(expected), _) => return self.mismatch(stored, expected),
            (None, Some(_), Some(key)) => {
                let names = LayerNames::of(self.model, self.weight, self.engine);
                let how = if names.own[0] == self.weight.spec.module() {
                    "its full name"
                } else {
                    "this engine's name for it"
                };
                format!("the config has it built quantized. List it in {key}, by {how}")
            }
            (None, Some(_), None) => "the config has it built quantized. Quantize it".to_owned(),
            (Some(_), None, _) if matches!(self.declaration, Declaration::None) => {
                "config.json has no quantization_config. Restore that".to_owned()
            }
            (Some(_), None, Some(key)) if self.follows_config() => {
                format!("the config has it built unquantized. Let no entry of {key} match it")
            }
            (Some(_), None, _) => "this engine always builds it unquantized. Leave it so".to_owned(),
        };
        Some(format!("is {storage}, and {advice}"))
    }

    /// What goes wrong with a layer whose tensors do reach their parameters.
    fn kernel_problem(&self, expected: Expected, has_input_scale: bool) -> Option<(Status, String)> {
        let reading = self.engine.loader().config_reading();
        let role = self.weight.spec.role;
        let needs_input_scale = expected.inputs == Some(InputScaling::Static);
        let (status, problem) = if needs_input_scale && !has_input_scale && !self.model.stacked_experts {
            (Misreads, "is declared with static activations, and has no input_scale. Calibrate it")
        } else if has_input_scale && !needs_input_scale {
            let status = if self.engine.is_server() { Refused } else { Caveat };
            (status, "has an input_scale, and its activations are not declared static. Remove it")
        } else if (reading.fails_after_loading)(role, expected.format) {
            (Caveat, "loads, but the step after loading cannot decode it from four bits. Leave it unquantized")
        } else if expected.inputs.is_none() && (reading.needs_quantized_inputs)(role, expected.format) {
            (Refused, "is FP8 without input_activations, which has no kernel here. Declare them")
        } else {
            return None;
        };
        Some((status, problem.to_owned()))
    }

    fn mismatch(&self, stored: Format, expected: Expected) -> Option<String> {
        let [rows, columns] = self.weight.matrix();
        let has_same_scales = stored.scale_shape(rows, columns) == expected.format.scale_shape(rows, columns);
        if stored.codec() != expected.format.codec() || !has_same_scales {
            return Some(format!("is {stored}, and the config declares another format for it. Make them agree"));
        }
        self.misnamed(expected).or_else(|| self.miscast(expected))
    }

    fn misnamed(&self, expected: Expected) -> Option<String> {
        let Self { model, weight, engine, .. } = *self;
        let code_suffix = expected.codes.suffix;
        let scale_suffix = expected.scale_suffix;
        let stem = model.source_name(weight).strip_suffix(code_suffix);
        let stem = stem.filter(|stem| !stem.ends_with("_packed") && !stem.ends_with("_blocks"));
        let has_scales =
            |suffix: &str| stem.is_some_and(|stem| model.checkpoint.find(&TensorName::join(stem, suffix)).is_some());

        let is_restacked = model.stacked_experts
            && weight.spec.role.is_routed()
            && model.family.is_some_and(|family| family.expert_storage != ExpertStorage::StackedAndTransposed);
        let has_deepseek_v4_names = model.has_deepseek_v4_names();
        let is_found = has_scales(scale_suffix)
            || (has_deepseek_v4_names && scale_suffix == "_scale_inv" && has_scales(deepseek_v4::SCALE_ENDING))
            || (engine.class(model.family).takes_any_scale_inv && has_scales("_scale_inv"))
            || (is_restacked && engine.loader().config_reading().has_own_stack_names);
        (!is_found).then(|| {
            let scales = TensorName::join(".weight", scale_suffix);
            format!(
                "is not stored as weight{code_suffix} and {}, as this quant_method has it. Rename its tensors",
                &scales[1..]
            )
        })
    }

    /// A loader copies a tensor into its parameter by value, unless it keeps the bits between one-byte types.
    fn miscast(&self, expected: Expected) -> Option<String> {
        let keeps_bits = self.engine.loader().config_reading().keeps_bits;
        let scale_dtype = self.weight.scale_dtype()?;
        let has_exponents = match expected.format {
            Format::Mxfp4 | Format::Fp8OtherBlock { block: [1, _] } => true,
            Format::Fp8Block
            | Format::Fp8Channel
            | Format::Fp8Tensor
            | Format::Fp8OtherBlock { .. }
            | Format::Nvfp4
            | Format::Int4Group32
            | Format::Int4Group64
            | Format::Int4Group128
            | Format::Int4Other { .. } => false,
        };
        let wants_bytes = has_exponents && !["_scale_inv", deepseek_v4::SCALE_ENDING].contains(&expected.scale_suffix);
        let is_v4_expert = self.weight.spec.role.is_routed() && self.model.has_deepseek_v4_names();
        let scales_arrive = match scale_dtype {
            // They are taken for plain bytes on their way.
            Dtype::F8_E8M0 if keeps_bits && is_v4_expert && !has_exponents => false,
            _ if keeps_bits && expected.format == Format::Mxfp4 && expected.codes.suffix.is_empty() => true,
            Dtype::U8 => wants_bytes,
            Dtype::F8_E8M0 => !wants_bytes || keeps_bits,
            _ => !wants_bytes,
        };
        if !scales_arrive {
            let wanted = if wants_bytes { "U8" } else { "floats" };
            return Some(format!(
                "has {scale_dtype} scales, which would be converted by value. Store them as {wanted}"
            ));
        }
        (self.weight.dtype != expected.codes.dtype && !keeps_bits)
            .then(|| format!("has its codes as {}. Store them as {}", self.weight.dtype, expected.codes.dtype))
    }
}
