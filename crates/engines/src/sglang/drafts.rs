//! Where SGLang loads a model and would misread its draft layers. That spoils only speculative decoding.

use narrowcast_arch::Role;
use narrowcast_codec::Format;
use narrowcast_weights::Convention;

use crate::Status::Caveat;
use crate::outline::{Linear, Outline};
use crate::verdict::Finding;

fn finding(problem: &str) -> Finding {
    Finding::new(Caveat, format!("not for speculative decoding: it would {problem}"))
}

fn drafts<'a>(outline: &'a Outline) -> impl Iterator<Item = &'a Linear<'a>> {
    outline.linears.iter().filter(|linear| linear.site.draft)
}

/// It builds Qwen3-Next's draft layer under the name of layer 0.
pub(super) fn of_qwen3_next(outline: &Outline) -> Option<Finding> {
    let differs = |draft: &&Linear| outline.find(Some(0), draft.role).is_some_and(|first| first.format != draft.format);
    let draft = drafts(outline).find(differs)?;
    Some(finding(&format!("read {} in the format of layer 0", draft.module)))
}

pub(super) fn of_qwen3_5(outline: &Outline) -> Option<Finding> {
    let is_packed_expert = |draft: &Linear| draft.role.is_routed() && draft.format == Some(Format::Mxfp4);
    if outline.convention == Convention::CompressedTensors {
        return drafts(outline).any(is_packed_expert).then(|| finding("skip the draft layer's MXFP4 experts"));
    }
    // It drops `model.` from an entry of the native list, which then also matches within a draft layer's name.
    let is_taken_as_kept = |draft: &&Linear| {
        let namesake = draft.module.replacen("mtp.", "model.", 1);
        draft.format.is_some()
            && outline.linears.iter().any(|linear| linear.module == namesake && linear.format.is_none())
    };
    let draft = drafts(outline).find(is_taken_as_kept)?;
    Some(finding(&format!("take {} to be unquantized, as its namesake in the model is", draft.module)))
}

pub(super) fn of_deepseek_v4(outline: &Outline) -> Option<Finding> {
    let is_kept = |draft: &Linear| draft.role == Role::GroupedOutput && draft.format.is_none();
    let applies = outline.quantizes(Role::GroupedOutput) && drafts(outline).any(is_kept);
    applies.then(|| finding("take the draft layer's wo_a to be FP8, as the others are"))
}
