//! What rank files add to vLLM's verdict.

use std::collections::HashMap;

use narrowcast_arch::Role;
use narrowcast_codec::{Component, Format};
use narrowcast_weights::{Model, Weight};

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
    // What vLLM makes of the further tensors of NVFP4 and INT4 has not been checked.
    if let Some(format) = case.outline.formats_used().into_iter().find(|format| format.components().count() > 2) {
        return refused(format!("rank files do not hold {format}. Serve the ordinary checkpoint"));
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
    if let Some(dropped) = model.dropped.iter().find(|dropped| dropped.name.ends_with("input_scale")) {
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
    let has_shape = |component, shape: [usize; 2]| model.stored_tensor(weight, component).shape == shape;
    let has_exponents_as_bytes =
        weight.scale_dtype().is_some_and(|dtype| dtype.bitsize() == 8) == (format == Format::Mxfp4);
    format.is_written()
        && weight.spec.is_quantizable()
        && has_exponents_as_bytes
        && (role.is_routed()
            || has_shape(Component::Codes, [rows, format.code_bytes(1, columns)])
                && has_shape(Component::GroupScales, format.scale_shape(rows, columns)))
}
