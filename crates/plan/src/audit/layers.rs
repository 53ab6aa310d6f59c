//! Compares each stored layer with the parameters that an engine builds for it.

use std::collections::{HashMap, HashSet};

use narrowcast_arch::{Family, Role};
use narrowcast_checkpoint::Dtype;
use narrowcast_codec::Format;
use narrowcast_weights::{Codes, Model, Quantized, Weight};

use super::Fault;
use super::declaration::{Activations, Declaration, Expected, Sharing, weights_are_blocks};
use super::lookup::{Names, is_latent_query};
use crate::Engine;
use crate::Status::{Caveat, Misreads, Refused};

/// Layers that an engine fuses into one parameter, and that are not stored alike.
pub(super) fn mixed_fusions(model: &Model, engine: Engine) -> Vec<Fault> {
    let is_fused = |weight: &&Weight| {
        weight.spec.is_quantizable()
            && !is_latent_query(model, weight.spec.role)
            && (engine != Engine::Transformers || weight.spec.role.is_routed())
    };
    let (mut leaders, mut faults) = (HashMap::new(), Vec::new());
    for weight in model.weights.iter().filter(is_fused).filter(|weight| !weight.spec.site.draft) {
        let leader: &Weight =
            leaders.entry((weight.spec.site.layer, weight.spec.role.fusion_leader())).or_insert(weight);
        let storage = |weight: &Weight| weight.quantized.map_or("unquantized".into(), |_| weight.storage());
        if storage(leader) != storage(weight) {
            let problem = format!(
                "is {}, and is fused with a layer that is {}. Quantize all parts alike, or none",
                storage(weight),
                storage(leader)
            );
            faults.push(Fault { status: Refused, subject: weight.spec.module().to_owned(), problem });
        }
    }
    faults
}

/// Layers that are stored in one way and declared in another.
pub(super) fn contradictions(model: &Model, engine: Engine, declaration: &Declaration) -> Vec<Fault> {
    let static_scales: HashSet<_> =
        model.dropped.iter().filter_map(|dropped| dropped.name.strip_suffix(".input_scale")).collect();
    let (mut faults, mut of_first_expert) = (Vec::new(), HashMap::new());
    for weight in model.weights.iter().filter(|weight| !weight.spec.site.draft && weight.spec.role != Role::Other) {
        let spec = &weight.spec;
        let look_up = || declaration.expected(weight, &Names::of(model, weight, engine));
        let expected = match spec.site.expert {
            _ if !takes_config(model, weight, engine) => None,
            // Engines ask about a layer's first expert alone.
            Some(_) => *of_first_expert.entry((spec.site.layer, spec.role)).or_insert_with(look_up),
            None => look_up(),
        };
        let layer = Layer { model, weight, engine, declaration };
        let mut fault = |status, problem| faults.push(Fault { status, subject: spec.module().to_owned(), problem });
        if let Some(problem) = layer.problem(expected) {
            fault(Misreads, problem);
        } else if let Some(expected) = expected {
            let (wanted, held) = (expected.activations == Activations::Static, static_scales.contains(spec.module()));
            if wanted && !held && !model.stacked_experts {
                fault(Misreads, "is declared with static activations, and has no input_scale. Calibrate it".into());
            } else if held && !wanted {
                let status = if engine == Engine::Transformers { Caveat } else { Refused };
                fault(status, "has an input_scale, and its activations are not declared static. Remove it".into());
            } else if (engine, spec.role, expected.codes) == (Engine::Sglang, Role::KvExpand, Codes::E2m1) {
                fault(
                    Caveat,
                    "loads, but the step after loading cannot decode it from MXFP4. Leave it unquantized".into(),
                );
            } else if expected.activations == Activations::Unquantized && needs_activations(engine, spec.role, expected)
            {
                fault(Refused, "is FP8 without input_activations, which has no kernel here. Declare them".into());
            }
        }
    }
    faults
}

fn needs_activations(engine: Engine, role: Role, expected: Expected) -> bool {
    let is_unserved = role.is_routed() || (engine == Engine::Sglang && weights_are_blocks(expected));
    expected.codes == Codes::E4m3 && engine != Engine::Transformers && is_unserved
}

/// Whether the engine builds this layer as its config says. All others it builds unquantized.
fn takes_config(model: &Model, weight: &Weight, engine: Engine) -> bool {
    let (spec, family) = (&weight.spec, model.family());
    let is_linear = spec.shape.len() == 2 && spec.name.ends_with(".weight");
    match spec.role {
        _ if !is_linear => false,
        // vLLM decodes it at load, and only from blocks.
        Role::IndexerKey if engine == Engine::Vllm => weight.format().is_none_or(|format| format == Format::Fp8Block),
        Role::Router => engine == Engine::Vllm && family == Some(Family::Qwen3Moe),
        Role::DeltaGates => true,
        Role::Vision if family.is_some() => spec.name.contains(".encoder.layers."),
        Role::Embedding if engine != Engine::Vllm || !family.is_some_and(Family::is_deepseek) => false,
        Role::Head | Role::Embedding => model.quant_method.as_deref() == Some("compressed-tensors"),
        _ if family.is_none() && spec.role.split().is_none() => weight.quantized.is_some(),
        role => role.split().is_some(),
    }
}

struct Layer<'a> {
    model: &'a Model<'a>,
    weight: &'a Weight,
    engine: Engine,
    declaration: &'a Declaration,
}

impl Layer<'_> {
    fn problem(&self, expected: Option<Expected>) -> Option<String> {
        let (storage, key) = (self.weight.storage(), self.declaration.key());
        match (self.weight.quantized, expected) {
            (None, None) => None,
            (Some(stored), Some(expected)) => self.mismatch(stored, expected),
            (None, Some(_)) => Some(match key {
                Some(key) => {
                    let name = Names::of(self.model, self.weight, self.engine).own.swap_remove(0);
                    let how =
                        if name == self.weight.spec.module() { "its full name" } else { "this engine's name for it" };
                    format!("is {storage}, and the config has it built quantized. List it in {key}, by {how}")
                }
                None => format!("is {storage}, and the config has it built quantized. Quantize it"),
            }),
            (Some(_), None) => Some(match key {
                _ if matches!(self.declaration, Declaration::None) => {
                    format!("is {storage}, and config.json has no quantization_config. Restore that")
                }
                Some(key) if takes_config(self.model, self.weight, self.engine) => {
                    format!("is {storage}, and the config has it built unquantized. Let no entry of {key} match it")
                }
                _ => format!("is {storage}, and this engine always builds it unquantized. Leave it so"),
            }),
        }
    }

    fn mismatch(&self, stored: Quantized, expected: Expected) -> Option<String> {
        let [rows, columns] = self.weight.matrix();
        let block = match expected.sharing {
            Sharing::Tensor => [rows, columns],
            Sharing::Row => [1, columns],
            Sharing::Block(block) => block,
        };
        let grid = |[height, width]: [usize; 2]| [rows.div_ceil(height.max(1)), columns.div_ceil(width.max(1))];
        if stored.codes != expected.codes || grid(stored.block) != grid(block) {
            return Some(format!(
                "is {}, and the config declares another format for it. Make them agree",
                self.weight.storage()
            ));
        }
        self.misnamed(expected.suffixes).or_else(|| self.miscast(stored, expected))
    }

    fn misnamed(&self, [codes, scales]: [&str; 2]) -> Option<String> {
        let (model, is_sglang) = (self.model, self.engine == Engine::Sglang);
        let stem = model
            .source_name(self.weight)
            .strip_suffix(codes)
            .filter(|stem| !stem.ends_with("_packed") && !stem.ends_with("_blocks"));
        let has = |scales: &str| {
            let find =
                |name: String| model.checkpoint.tensors.binary_search_by(|tensor| tensor.name.cmp(&name)).is_ok();
            stem.is_some_and(|stem| find(format!("{stem}{scales}")))
        };
        let is_found = match model.family() {
            // The rules on stacks have SGLang's names for them.
            Some(family)
                if is_sglang
                    && family != Family::GptOss
                    && model.stacked_experts
                    && self.weight.spec.role.is_routed() =>
            {
                true
            }
            Some(Family::Llama) if is_sglang => has(scales) || has("_scale_inv"),
            _ => has(scales),
        };
        (!is_found).then(|| {
            format!(
                "is not stored as weight{codes} and weight{scales}, as this quant_method has it. Rename its tensors"
            )
        })
    }

    /// A loader copies a tensor into its parameter by value. vLLM alone keeps the bits between one-byte types.
    fn miscast(&self, stored: Quantized, expected: Expected) -> Option<String> {
        let ([codes, scales], keeps_bits) = (expected.suffixes, self.engine == Engine::Vllm);
        let holds_bytes = matches!(expected.sharing, Sharing::Block([1, _])) && scales != "_scale_inv";
        let scales_arrive = match stored.scale_dtype {
            _ if keeps_bits && stored.codes == Codes::E2m1 && codes.is_empty() => true,
            Dtype::U8 => holds_bytes,
            Dtype::F8_E8M0 => !holds_bytes || keeps_bits,
            _ => !holds_bytes,
        };
        if !scales_arrive {
            let wanted = if holds_bytes { "U8" } else { "floats" };
            return Some(format!(
                "has {} scales, which would be converted by value. Store them as {wanted}",
                stored.scale_dtype
            ));
        }
        let wanted = if codes.is_empty() { Dtype::I8 } else { Dtype::U8 };
        (stored.codes == Codes::E2m1 && self.weight.dtype != wanted && !keeps_bits)
            .then(|| format!("has its codes as {}. Store them as {wanted}", self.weight.dtype))
    }
}
