//! Looks into a checkpoint that any tool may have written. What cannot be read counts as absent.

use std::collections::BTreeSet;
use std::path::Path;

use narrowcast_checkpoint::{Dtype, INDEX, Tensor, TensorFile, json};
use serde_json::Value;

use crate::folder::Folder;

pub(crate) fn read_json(path: &Path) -> Option<Value> {
    json::parse(&std::fs::read(path).ok()?).ok()
}

/// Whether a config, or the text model's within it, says that the weights are quantized.
pub(crate) fn declares_quantization(config: &Value) -> bool {
    let declares =
        |section: &Value| section["quantization_config"].is_object() || section["compression_config"].is_object();
    declares(config) || declares(&config["text_config"])
}

/// The files that a folder's index names.
pub(crate) fn indexed_shards(folder: &Folder) -> BTreeSet<String> {
    let index = read_json(&folder.path.join(INDEX)).unwrap_or_default();
    let files = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    files.filter_map(|file| Some(file.as_str()?.trim_start_matches("./").to_owned())).collect()
}

/// Whether a file has quantized weights, in any tool's format.
pub(crate) fn holds_codes(path: &Path) -> bool {
    let is_codes = |tensor: &Tensor| {
        let is_packed = matches!(tensor.dtype, Dtype::I32 | Dtype::U32) || tensor.dtype.bitsize() <= 8;
        // Masks and positions are integers too.
        is_packed && ["weight", "_proj", "w13", "w2"].iter().any(|word| tensor.name.contains(word))
    };
    TensorFile::open(path).is_ok_and(|file| file.tensors.values().any(is_codes))
}
