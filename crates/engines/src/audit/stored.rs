//! The outline of a checkpoint as it is on disk.

use narrowcast_arch::ExpertStorage;
use narrowcast_codec::{Codec, Format};
use narrowcast_weights::conventions::deepseek_v4;
use narrowcast_weights::{Convention, Model, QuantizationConfig, Weight, scaled_module};

use super::declaration::Declaration;
use super::lookup::LayerNames;
use crate::outline::{Fp8Inputs, Outline, Stacks, judged_as};
use crate::vllm::rank_state::rank_file_problem;
use crate::{Engine, Parallel, stop};

impl<'a> Outline<'a> {
    /// The checkpoint as it is.
    pub fn stored(model: &'a Model<'a>) -> Self {
        let formats: Vec<_> = model.weights.iter().map(|weight| weight.format.map(judged_as)).collect();
        let has_mxfp4_experts = formats.contains(&Some(Format::Mxfp4));
        let convention = match model.quantization {
            None | Some(QuantizationConfig::OtherTool(_)) => Convention::Unquantized,
            Some(QuantizationConfig::NativeMxfp4(_)) => Convention::NativeMxfp4,
            Some(QuantizationConfig::CompressedTensors(_)) => Convention::CompressedTensors,
            Some(QuantizationConfig::NativeFp8(_)) if has_deepseek_v4_scales(model) => {
                Convention::DeepseekV4 { has_mxfp4_experts }
            }
            Some(QuantizationConfig::NativeFp8(_)) if has_mxfp4_experts => Convention::NativeFp8WithMxfp4Experts,
            Some(QuantizationConfig::NativeFp8(_)) => Convention::NativeFp8,
        };
        // Only the native config says what its scales are.
        let has_float_block_scales = matches!(&model.quantization, Some(QuantizationConfig::NativeFp8(declared)) if !declared.power_of_two_scales);
        let rank_files = model.checkpoint.rank_split.map(|split| Parallel {
            tp: split.ranks,
            ep: if split.expert_parallel { split.ranks } else { 1 },
            dp: 1,
        });
        Self {
            rank_files,
            has_float_block_scales,
            fp8_inputs: fp8_inputs(model),
            has_nvfp4_inputs: model.dropped.iter().any(|dropped| scaled_module(&dropped.name).is_some()),
            stacks: stacks_of(model),
            stops: stop::read(model.config()),
            ..Self::new(model, formats, convention)
        }
    }

    /// The ranks that it is in vLLM's rank files for, if it is.
    pub fn rank_files(&self) -> Option<Parallel> {
        self.rank_files
    }

    /// Judges a stored checkpoint as rank files for these ranks, or as an ordinary checkpoint.
    pub fn set_rank_files(&mut self, parallel: Option<Parallel>) {
        self.rank_files = parallel;
        self.rank_file_problem = parallel.and_then(|_| rank_file_problem(self.model));
    }
}

fn has_deepseek_v4_scales(model: &Model) -> bool {
    model.has_deepseek_v4_names()
        && model.checkpoint.tensors.iter().any(|tensor| tensor.name.ends_with(deepseek_v4::SCALE_ENDING))
}

/// As vLLM reads the config, for the first layer of each kind.
fn fp8_inputs(model: &Model) -> Fp8Inputs {
    let declaration = Declaration::read(model, Engine::Vllm).ok();
    let declared_for = |codec: Codec, is_routed: bool| {
        let is_such = |weight: &&Weight| {
            weight.format.is_some_and(|format| format.codec() == codec) && weight.spec.role.is_routed() == is_routed
        };
        let weight = model.weights.iter().find(is_such)?;
        let expected = declaration.as_ref()?.expected(weight, &LayerNames::of(model, weight, Engine::Vllm))?;
        Some(expected.has_fp8_inputs)
    };
    Fp8Inputs {
        of_fp8: declared_for(Codec::Fp8, false).unwrap_or(true),
        of_dense_mxfp4: declared_for(Codec::Mxfp4, false).unwrap_or(false),
        of_mxfp4_experts: declared_for(Codec::Mxfp4, true).unwrap_or(false),
    }
}

fn stacks_of(model: &Model) -> Option<Stacks> {
    let is_always_stacked =
        model.family.is_some_and(|family| family.expert_storage == ExpertStorage::StackedAndTransposed);
    let has = |text: &str| model.checkpoint.tensors.iter().any(|tensor| tensor.name.contains(text));
    (model.stacked_experts && !is_always_stacked).then(|| Stacks {
        are_transposed: model.weights.iter().any(|weight| weight.transposed),
        as_w13: has(".experts.w13"),
        bare_scales: !has(".experts.down_proj_scale_inv"),
    })
}
