//! What rank files add to vLLM's verdict.

use std::collections::HashMap;

use narrowcast_arch::Role;
use narrowcast_codec::Component;
use narrowcast_weights::{Model, Weight, scaled_module};

use crate::Generation;
use crate::Status::{Loads, Misreads, Refused};
use crate::rules::Case;
use crate::verdict::Finding;

const LOAD_FORMAT: &str = "--load-format sharded_state";

pub(in crate::vllm) fn finding(case: Case) -> Option<Finding> {
    let written_for = case.outline.rank_files?;
    let refused = |reason: String| Some(Finding::new(Refused, reason));
    if case.class.rank_names.is_none() || case.outline.experts == 0 {
        let reason = if case.outline.experts == 0 {
            "the names of its tensors on a rank are known only for the families with experts"
        } else {
            "its loader changes the values of some of this family's tensors, which rank files do not repeat"
        };
        return refused(reason.into());
    }
    if case.parallel != written_for {
        let reason = format!("the rank files are for --tp {} --ep {}", written_for.tp, written_for.ep);
        // Where a parameter is larger than its tensor, the loader fills its start and goes on.
        return Some(Finding::new(if case.parallel.tp < written_for.tp { Misreads } else { Refused }, reason));
    }
    if let Some(problem) = &case.outline.rank_file_problem {
        return refused(format!("{problem}, which rank files do not hold. Convert it first"));
    }
    let gpu = case.generation.typical_gpu();
    if case.generation == Generation::Ampere && case.cuts_expert_blocks() {
        return refused(format!("on {gpu} it pads slices that cut FP8 blocks in a way of its own. Use --ep"));
    }
    if case.generation.is_amd() && case.pads_rank_files() {
        return refused(format!("on {gpu} it does not pad MXFP4 experts as the rank files do"));
    }
    Some(
        Finding::new(Loads, format!("start it with {LOAD_FORMAT}, and each rank reads only its own files"))
            .with_flag(LOAD_FORMAT),
    )
}

/// What in a checkpoint vLLM's ordinary loader would reshape or convert in a way that rank files do not repeat.
pub(crate) fn rank_file_problem(model: &Model) -> Option<String> {
    if let Some(dropped) = model.dropped.iter().find(|dropped| scaled_module(&dropped.name).is_some()) {
        return Some(format!("{} is a static scale of inputs", dropped.name));
    }
    let mut first_parts = HashMap::new();
    for weight in model.weights.iter().filter(|weight| !weight.spec.site.draft) {
        if !has_usual_form(model, weight) {
            return Some(format!("{} is stored in an unusual form", weight.spec.name));
        }
        let key = (model.fusion_key(weight), weight.spec.parameter);
        let first: &Weight = first_parts.entry(key).or_insert(weight);
        let types = |weight: &Weight| (weight.format, weight.dtype, weight.scale_dtype());
        if model.fusion_group(weight.spec.role).is_some() && types(first) != types(weight) {
            return Some(format!("{} is fused with a tensor of another type", weight.spec.name));
        }
    }
    None
}

fn has_usual_form(model: &Model, weight: &Weight) -> bool {
    let role = weight.spec.role;
    let Some(format) = weight.format else { return role != Role::KvScale || weight.values() == 1 };
    let [rows, columns] = weight.matrix();
    let stored = |component| model.stored_tensor(weight, component);
    let has_components = weight.side_tensors.iter().map(|tensor| tensor.component).eq(format.components().skip(1));
    let has_byte_scales = format.spec().group_scale.is_some_and(|scale_type| scale_type.size() == 1);
    let row_elements = 8 * format.code_bytes(1, columns) / weight.dtype.bitsize();
    format.is_written()
        && weight.spec.is_quantizable()
        && has_components
        && weight.scale_dtype().is_some_and(|dtype| dtype.bitsize() == 8) == has_byte_scales
        && (role.is_routed()
            || stored(Component::Codes).shape == [rows, row_elements]
                && stored(Component::GroupScales).shape == format.scale_shape(rows, columns))
}
