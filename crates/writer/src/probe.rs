//! Looks into a checkpoint that any tool may have written. What cannot be read counts as absent.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use narrowcast_checkpoint::{Dtype, INDEX, Tensor, TensorFile, json};
use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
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
    #[derive(Deserialize)]
    struct Index {
        weight_map: IndexedFiles,
    }
    let text = std::fs::read(folder.path.join(INDEX)).unwrap_or_default();
    json::parse(&text).map(|index: Index| index.weight_map.0).unwrap_or_default()
}

/// The values of an index's map. Its keys are as many as the tensors, and are not kept.
#[derive(Default)]
struct IndexedFiles(BTreeSet<String>);

impl<'de> Deserialize<'de> for IndexedFiles {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for IndexedFiles {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map of tensors to files")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((IgnoredAny, file)) = map.next_entry::<_, Value>()? {
            self.0.extend(file.as_str().map(|file| file.trim_start_matches("./").to_owned()));
        }
        Ok(self)
    }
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
