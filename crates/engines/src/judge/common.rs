//! What several engines' modules say alike.

use narrowcast_codec::{Format, Group};

use crate::Status::{Caveat, Misreads, Refused};
use crate::rules::{Case, Renaming};
use crate::verdict::Finding;

pub(crate) const CONVERT_FOR_SGLANG: &str = "Convert with --engine sglang for the name that it reads";

/// vLLM and transformers both take the names of every version of transformers.
pub(crate) const GEMMA3_MULTIMODAL_NAMES: &[Renaming] = &[
    &[],
    &[("language_model.model.", "model.language_model."), ("vision_tower.", "model.vision_tower.")],
    &[("vision_tower.vision_model.", "model.vision_tower.")],
    &[("vision_tower.vision_model.", "vision_tower.")],
];

pub(crate) fn only_sglang_reads() -> Finding {
    Finding::new(Refused, "the MXFP4 experts are stored in a way that only SGLang reads")
}

/// What follows where a server skips the KV-cache scales.
pub(crate) fn skipped_kv_scales(case: Case, advice: &str) -> Finding {
    if case.outline.convention.declares_kv_cache() {
        let reason = "it switches to the FP8 KV cache that the config declares, and skips its scales";
        Finding::new(Misreads, format!("{reason}. {advice}"))
    } else {
        Finding::new(Caveat, format!("it skips the KV-cache scales, and an FP8 cache would use 1. {advice}"))
    }
}

/// Whether a format's scales are each shared by a fixed number of rows above one.
pub(crate) fn has_blocks(format: Format) -> bool {
    matches!(format.spec().group, Group::Block([rows, _]) if rows > 1)
}
