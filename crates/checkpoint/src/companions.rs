//! The files that travel with the weights: tokenizer, chat template, licence, model code and the like.

use crate::{CAPACITY, CONFIG, GROUPED, MANIFEST, PLACEMENT, STATISTICS, UNVERIFIED};

/// A file of the source that is left out of the output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    /// Its name in the source.
    pub file: String,
    /// Why it is left out.
    pub reason: &'static str,
}

const OTHER_WEIGHTS: [&str; 12] = [
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".pkl",
    ".distcp",
    ".gguf",
    ".onnx",
    ".onnx_data",
    ".h5",
    ".msgpack",
    ".index.json",
];
const QUANTIZATION_RECORDS: [&str; 10] = [
    GROUPED,
    PLACEMENT,
    CAPACITY,
    MANIFEST,
    STATISTICS,
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "recipe.yaml",
];
const LOADER_FILES: [&str; 10] = [
    "tokenizer",
    "chat_template",
    "special_tokens_map",
    "added_tokens",
    "vocab.",
    "merges.",
    "tiktoken",
    "generation_config",
    "preprocessor_config",
    "processor_config",
];

/// Why a file that is neither the config nor a shard should not be copied.
pub(crate) fn reason_to_skip(file: &str) -> Option<&'static str> {
    let folder = file.split_once('/').map(|(folder, _)| folder);
    let numbered = |prefix| folder.and_then(|name| name.strip_prefix(prefix)).is_some_and(|n| n.parse::<u64>().is_ok());
    if file.split('/').any(|part| part.starts_with('.') || part == "__pycache__") {
        Some("hidden")
    } else if numbered("checkpoint-") || numbered("global_step") {
        Some("a training checkpoint")
    } else if matches!(folder, Some("original" | "metal" | "onnx")) {
        Some("another copy of the weights")
    } else if OTHER_WEIGHTS.iter().any(|ending| file.ends_with(ending)) {
        Some("weights or state in another format")
    } else if folder.is_none() && file.ends_with(".safetensors") {
        Some("weights that the index does not name")
    } else if file == UNVERIFIED {
        Some("says that a batch has yet to verify the source")
    } else if QUANTIZATION_RECORDS.contains(&file) {
        Some("describes the source's quantization")
    } else {
        None
    }
}

/// Whether a loader would act on a file of this name at the top of a checkpoint.
pub fn is_read_by_loaders(file: &str) -> bool {
    file == CONFIG
        || QUANTIZATION_RECORDS.contains(&file)
        || [".safetensors", ".index.json"].iter().any(|ending| file.ends_with(ending))
        || LOADER_FILES.iter().chain(&["adapter_config"]).any(|start| file.starts_with(start))
}
