//! The data that a recipe names.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

/// One source of a mix of calibration data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MixedData {
    /// A file, a folder, a pattern or a Hub dataset.
    pub data: PathBuf,
    /// Its share of the sequences, relative to the others' weights. Defaults to 1.
    #[serde(default = "default_weight")]
    pub weight: f64,
}

impl MixedData {
    /// With the weight 1.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self { data: data.into(), weight: default_weight() }
    }
}

fn default_weight() -> f64 {
    1.0
}

pub(super) fn one_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathBuf>, D::Error> {
    let advice = "expected one name. For several, write mix = [{ data = \"a\" }, { data = \"b\", weight = 2 }]";
    Option::deserialize(deserializer).map_err(|_| D::Error::custom(advice))
}

/// A Hub dataset's id, or a local name without its folder.
pub(super) fn portable_name(data: &Path) -> PathBuf {
    let text = data.to_string_lossy();
    let id = text.split([':', '@']).next().unwrap_or_default();
    let is_on_hub = data.is_relative() && id.matches('/').count() == 1 && !id.contains(['*', '?']) && !data.exists();
    if is_on_hub { data.to_owned() } else { data.file_name().unwrap_or(data.as_os_str()).into() }
}
