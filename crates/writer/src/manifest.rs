//! `narrowcast.json`, the record of a finished conversion. `formats/manifest.md` specifies it.

use narrowcast_checkpoint::{CARD, FAILED};
use narrowcast_engines::Verdict;
use narrowcast_plan::{Balance, Fallback, Recipe};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Ancestor, CalibrationRecord, CardRecord, SourceRecord, Verification};

/// The version of the manifests that this release writes.
pub const VERSION: u32 = 1;
/// This release's name.
pub const PROGRAM: &str = concat!("narrowcast ", env!("CARGO_PKG_VERSION"));

/// The record that a finished conversion leaves beside its weights.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of this format: 1.
    pub version: u32,
    /// The program that wrote it, and its version.
    pub program: String,
    /// The commit that this was built from, with `-dirty` after it if its code had been changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// What was converted.
    pub source: SourceRecord,
    /// The conversions that made that, from the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lineage: Vec<Ancestor>,
    /// What was asked for.
    pub recipe: Recipe,
    /// How the quantized tensors are named and declared.
    pub spelling: String,
    /// What each engine makes of the checkpoint.
    pub engines: Vec<Verdict>,
    /// Counted departures from the recipe.
    pub fallbacks: Vec<Fallback>,
    /// What was taken on trust about an unknown architecture.
    pub assumptions: Vec<String>,
    /// The data that the model was run on, if any, and the gain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationRecord>,
    /// How evenly the experts load the ranks, if they were placed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub balance: Option<Balance>,
    /// How it fared at its gate, if that is on record.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verification: Option<Verification>,
    /// The model card, before any edits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub card: Option<CardRecord>,
    /// Every file of the checkpoint but this one, and the statement that is made of this one.
    pub files: Vec<FileRecord>,
    /// Every tensor but the scales.
    pub tensors: Vec<TensorRecord>,
}

impl Manifest {
    /// The hash of `sha256sum`'s lines for the files that a verdict is about, sorted by name.
    pub fn checkpoint_sha256(&self) -> String {
        let mut files: Vec<_> = self.files.iter().filter(|file| file.name != CARD && file.name != FAILED).collect();
        files.sort_by_key(|file| &file.name);
        let lines: String = files.into_iter().map(|file| format!("{}  {}\n", file.sha256, file.name)).collect();
        hex::encode(Sha256::digest(lines))
    }

    /// Lists a file that has been written again.
    pub(crate) fn set_file(&mut self, file: FileRecord) {
        match self.files.iter_mut().find(|listed| listed.name == file.name) {
            Some(listed) => *listed = file,
            None => self.files.push(file),
        }
    }

    /// Whether its verdict was given for other files than those that it lists.
    pub fn has_foreign_verdict(&self) -> bool {
        let Some(verification) = &self.verification else { return false };
        verification.checkpoint_sha256.as_ref().is_some_and(|judged| *judged != self.checkpoint_sha256())
    }
}

/// A file of the output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FileRecord {
    /// Its path within the folder.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// Its SHA-256, as `sha256sum` prints it.
    pub sha256: String,
    /// For a shard, a digest of every source byte that went into it. It is opaque.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_digest: Option<String>,
}

impl FileRecord {
    pub(crate) fn of_text(name: &str, text: impl AsRef<[u8]>) -> Self {
        let text = text.as_ref();
        let sha256 = hex::encode(Sha256::digest(text));
        Self { name: name.to_owned(), bytes: text.len() as u64, sha256, source_digest: None }
    }
}

/// A tensor of the output, and what it lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TensorRecord {
    /// Its name on disk.
    pub name: String,
    /// The shard that holds it.
    pub file: String,
    /// What it is for.
    pub role: String,
    /// How the source stored it.
    pub source_format: String,
    /// How it is stored now.
    pub format: String,
    /// The Frobenius norm of its difference from the source, over the source's, with any smoothing undone.
    pub relative_error: f64,
    /// How many of its values differ from the source's.
    pub changed_values: u64,
}
