//! Records in a finished folder how it fared at its gate.

use std::fs;
use std::path::Path;

use narrowcast_checkpoint::{CARD, FAILED, MANIFEST, UNVERIFIED};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::folder::{Folder, read_document};
use crate::{Error, Manifest};

/// How a checkpoint fared against its source. A figure that is not finite is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Verification {
    /// Whether it met every limit.
    pub passed: bool,
    /// Each limit that it missed.
    pub failures: Vec<String>,
    /// The text's name.
    pub text: String,
    /// Its length.
    pub tokens: u64,
    /// Whether activations were rounded as an engine will.
    pub activations: bool,
    /// The mean KL divergence from the source, in nats.
    pub mean_kl: Option<f64>,
    /// Its standard error.
    pub kl_standard_error: Option<f64>,
    /// The share of tokens at which both models rank the same token first.
    pub top1: f64,
    /// The checkpoint's perplexity.
    pub perplexity: Option<f64>,
    /// The source's.
    pub source_perplexity: Option<f64>,
    /// The limit on `mean_kl`.
    pub max_kl: f64,
    /// The limit on `top1`.
    pub min_top1: f64,
    /// Tells one text, gate and program from another. It is opaque.
    pub fingerprint: String,
}

/// The manifest of a finished folder.
pub fn read_manifest(folder: &Path) -> Option<Manifest> {
    read_document(&folder.join(MANIFEST))
}

/// Puts the outcome in the manifest, in the card as `revise` has it and, for a failure, in a file of its own.
pub fn record_verification(
    output: &Path,
    verification: Verification,
    revise: impl FnOnce(&str) -> String,
) -> Result<(), Error> {
    let folder = Folder::claim(output, None)?;
    let mut manifest =
        read_manifest(output).ok_or_else(|| Error::folder(output, "has lost its manifest. Convert it again"))?;
    let card = fs::read_to_string(output.join(CARD)).map_err(Error::writing(&output.join(CARD)))?;
    // At every moment the manifest is true of the files that it lists, so a killed run only verifies again.
    manifest.verification = None;
    manifest.files.retain(|file| ![CARD, FAILED].contains(&file.name.as_str()));
    folder.write_json(MANIFEST, &manifest)?;
    if verification.passed {
        folder.remove_file(FAILED)?;
    } else {
        let notice = format!(
            "This checkpoint FAILED verification. Do not release it.\n\n{}\n",
            verification.failures.join("\n")
        );
        manifest.files.push(folder.write(FAILED, &notice)?);
    }
    manifest.files.push(folder.write(CARD, &revise(&card))?);
    manifest.verification = Some(verification);
    folder.write_json(MANIFEST, &manifest)?;
    folder.clear_state()?;
    folder.remove_file(UNVERIFIED)
}
