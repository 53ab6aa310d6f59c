//! SGLang loads some shared experts as one more routed expert, and so in the routed experts' format.

use narrowcast_arch::{Layer, Role};
use narrowcast_codec::Format;
use narrowcast_weights::Convention;

use crate::Status::{Caveat, Loads};
use crate::outline::Outline;
use crate::rules::Case;
use crate::verdict::Finding;

const NO_FUSION: &str = "--disable-shared-experts-fusion";

/// Whether it fuses the shared expert with the flags that a verdict gives.
pub(super) fn is_routed(case: Case) -> bool {
    is_fused_by_default(case) && mismatches(case.outline).is_empty()
}

pub(super) fn finding(case: Case) -> Option<Finding> {
    let mismatches = if is_fused_by_default(case) { mismatches(case.outline) } else { Vec::new() };
    let one_is_unquantized = mismatches.iter().any(|pair| pair.contains(&None));
    let (status, otherwise) = match case.outline.convention {
        _ if mismatches.is_empty() => return None,
        // Here it sees from the ignore list that it must not fuse.
        Convention::CompressedTensors if one_is_unquantized => return None,
        Convention::NativeFp8WithMxfp4Experts if !one_is_unquantized => {
            (Loads, "it rounds the FP8 shared expert again, to MXFP4")
        }
        _ => (Caveat, "it takes the shared expert to be in the routed experts' format, and fails or answers wrongly"),
    };
    let reason = format!("start it with {NO_FUSION}, or {otherwise}");
    Some(Finding::new(status, reason).with_flag(NO_FUSION))
}

fn is_fused_by_default(Case { outline, class, parallel, .. }: Case) -> bool {
    let is_eligible = |layer: &Layer| {
        let both = layer.experts().zip(layer.mlp());
        both.is_some_and(|(routed, shared)| {
            (class.fuses_shared_expert)(routed.count) && shared.width == routed.mlp.width
        })
    };
    parallel.ep == 1 && outline.model.architecture.as_ref().is_some_and(|known| known.all_layers().any(is_eligible))
}

/// The formats of a shared expert and of its layer's routed experts, wherever the two differ.
fn mismatches(outline: &Outline) -> Vec<[Option<Format>; 2]> {
    let shared = outline.linears.iter().filter(|linear| linear.role.is_shared());
    let pairs =
        shared.filter_map(|linear| Some([linear.format, outline.find(linear.site.layer, Role::ExpertDown)?.format]));
    pairs.filter(|[shared, routed]| shared != routed).collect()
}
