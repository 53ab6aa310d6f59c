//! Whether a loader finds every tensor, on any number of ranks.

use narrowcast_arch::ExpertStorage;
use narrowcast_codec::Format;
use narrowcast_weights::Convention;

use super::common::CONVERT_FOR_SGLANG;
use crate::Status::{Caveat, Loads, Misreads, Refused, Unverified};
use crate::outline::{Head, Outline};
use crate::rules::{Case, HeadRule};
use crate::verdict::Finding;
use crate::{Engine, settings};

/// What has no row, and so no evidence, is never said to load.
pub(super) fn evidence_finding(engine: Engine, outline: &Outline) -> Option<Finding> {
    if !engine.knows(outline.model) {
        return Some(Finding::new(Unverified, "its loader for this architecture has not been checked"));
    }
    let unchecked = outline.formats_used().into_iter().find(|&format| !engine.loader().knows_format(format))?;
    Some(Finding::new(Unverified, format!("its loader has not been checked on {unchecked}")))
}

pub(super) fn convention_finding(engine: Engine, case: Case) -> Option<Finding> {
    let outline = case.outline;
    let is_published_in_mxfp4 = outline.model.family.is_some_and(|family| family.native_mxfp4_ignore_list.is_some());
    match outline.convention {
        Convention::Unquantized => None,
        Convention::NativeMxfp4 if outline.routed().all(|linear| linear.format.is_some()) => None,
        Convention::NativeMxfp4 if engine.is_server() => {
            Some(Finding::new(Refused, "it takes gpt-oss's experts as MXFP4 in every layer or in none"))
        }
        Convention::NativeMxfp4 => Some(Finding::new(Unverified, "only some layers' experts are quantized")),
        _ if is_published_in_mxfp4 => Some(Finding::new(Refused, "it takes gpt-oss only with MXFP4 experts")),
        _ => (case.class.convention_finding)(outline).or_else(|| engine.loader().convention_finding(case)),
    }
}

pub(super) fn rank_file_finding(engine: Engine, outline: &Outline) -> Option<Finding> {
    let reason = "only vLLM reads its rank files; repack --layout per-expert leads back";
    (outline.rank_files.is_some() && engine != Engine::Vllm).then(|| Finding::new(Refused, reason))
}

pub(super) fn stack_finding(Case { outline, class, .. }: Case) -> Option<Finding> {
    if !class.takes_experts_one_by_one && outline.has_experts_one_by_one() && outline.experts > 0 {
        let reason =
            "it takes this family's experts only in unquantized stacks, and leaves others randomly initialised";
        return Some(Finding::new(Misreads, reason));
    }
    let stacks = outline.stacks?;
    let is_published_stacked = matches!(outline.model.family?.expert_storage, ExpertStorage::StackedUnlessQuantized(_));
    if is_published_stacked && outline.has_unquantized_experts() {
        return None;
    }
    let (status, reason) = (class.stack_problem)(outline, stacks)?;
    Some(Finding::new(status, format!("{reason}. Use --layout per-expert")))
}

pub(super) fn kv_scale_finding(engine: Engine, case: Case) -> Option<Finding> {
    let name = case.outline.kv_scales.filter(|name| !case.class.reads_kv_scales.contains(name))?;
    if case.class.refuses_kv_scales.contains(&name) {
        return Some(Finding::new(Refused, format!("it cannot place the KV-cache scales. {CONVERT_FOR_SGLANG}")));
    }
    engine.loader().unread_kv_scales(case)
}

pub(super) fn head_finding(case: Case) -> Option<Finding> {
    match (case.class.head, case.outline.head) {
        (HeadRule::AlwaysUntied, Head::Tied) => {
            Some(Finding::new(Misreads, "it ignores tie_word_embeddings in this family, and finds no lm_head to load"))
        }
        (HeadRule::RefusesHead(reason), Head::TiedCopy | Head::Untied) => Some(Finding::new(Refused, reason)),
        (HeadRule::SkipsHead(reason), Head::Untied) => Some(Finding::new(Misreads, reason)),
        _ => None,
    }
}

/// What an engine makes of a quantized embedding or head.
pub(super) fn vocabulary_findings(engine: Engine, Case { outline, class, .. }: Case) -> Vec<Finding> {
    let mut findings = Vec::new();
    for linear in outline.linears.iter().filter(|linear| linear.role.spans_vocabulary()) {
        let Some(format) = linear.format else { continue };
        let role = linear.role.name();
        if engine.knows(outline.model) && !class.quantizes_vocabulary.contains(&linear.role) {
            findings
                .push(Finding::new(Misreads, format!("its class for this family takes the {role} only unquantized")));
        } else {
            findings.extend(engine.loader().vocabulary_problem(linear.role, format));
        }
        if engine.is_server() && outline.linears.iter().any(|linear| linear.site.draft) {
            let reason =
                format!("speculative decoding shares the {role}, and has not been checked with a quantized one");
            findings.push(Finding::new(Caveat, reason));
        }
    }
    findings
}

/// MXFP4 kernels take only BF16 inputs, and some families overflow in FP16.
pub(super) fn dtype_finding(engine: Engine, Case { outline, class, .. }: Case) -> Option<Finding> {
    let server = engine.server()?;
    let dtype = settings::dtype(outline.model.config());
    let is_f16 = dtype == Some("float16");
    let (status, otherwise) = match dtype {
        Some("bfloat16") => return None,
        _ if outline.uses(Format::Mxfp4) => {
            (if is_f16 { Caveat } else { Loads }, "its MXFP4 kernels may get FP16 inputs")
        }
        _ if is_f16 && class.needs_bf16 => (Caveat, "this family overflows in the config's FP16"),
        _ if !is_f16 && server.narrows_f32_to_f16() => (Loads, "it runs the model in FP16, which may overflow"),
        _ => return None,
    };
    let flag = "--dtype bfloat16";
    Some(Finding::new(status, format!("start it with {flag}, or {otherwise}")).with_flag(flag))
}
