//! What a manifest says of where a checkpoint comes from.

use narrowcast_checkpoint::SourceHashes;
use narrowcast_plan::Recipe;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{CalibrationRecord, Manifest, Verification};

/// The source of a conversion.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SourceRecord {
    /// `org/name@commit`, or the folder's name without its path.
    pub name: String,
    /// The adapters that were merged into it, named likewise.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adapters: Vec<String>,
    /// A SHA-256 over the config, the headers, the copied files, any adapters, and the Hub's hashes or a sample of every tensor.
    pub fingerprint: String,
    /// The hashes of what was read.
    #[serde(flatten)]
    pub hashes: SourceHashes,
}

/// An earlier conversion that a checkpoint descends from, as its manifest had it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Ancestor {
    /// The program that wrote it, and its version.
    pub program: String,
    /// The commit that this was built from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// What it converted.
    pub source: SourceRecord,
    /// What was asked for.
    pub recipe: Recipe,
    /// The data that the model was run on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<CalibrationRecord>,
    /// How it fared at its gate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verification: Option<Verification>,
    /// A SHA-256 over the names and hashes of the files that it wrote, as in a verification.
    pub checkpoint_sha256: String,
    /// Whether the next conversion found those files as they were written. Null if it did not hash them.
    pub unchanged: Option<bool>,
}

/// What a job has learnt of its inputs.
#[derive(Default)]
pub struct Provenance {
    /// The commit that the program was built from.
    pub commit: Option<String>,
    /// The source's files.
    pub hashes: SourceHashes,
    /// The conversions that made the source.
    pub lineage: Vec<Ancestor>,
    /// The source's verdict, if the output has the very values that were judged.
    pub verification: Option<Verification>,
}

impl Manifest {
    /// The lineage of a checkpoint that is made from this one.
    #[doc(hidden)]
    pub fn lineage_of_descendant(&self, unchanged: Option<bool>) -> Vec<Ancestor> {
        let own = Ancestor {
            program: self.program.clone(),
            commit: self.commit.clone(),
            source: self.source.clone(),
            recipe: self.recipe.clone(),
            calibration: self.calibration.clone(),
            verification: self.verification.clone(),
            checkpoint_sha256: self.checkpoint_sha256(),
            unchanged,
        };
        self.lineage.iter().cloned().chain([own]).collect()
    }
}
