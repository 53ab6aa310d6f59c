//! Digests of a job's inputs, by which a rerun knows what it can reuse.

use std::fs::File;
use std::path::Path;

use narrowcast_checkpoint::{Checkpoint, Store, is_read_by_loaders};
use narrowcast_writer::{PROGRAM, hash_file};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::job_file::JobGate;
use crate::{Error, Source};

/// How much of a SHA-256 a digest keeps.
const DIGEST_BYTES: usize = 16;

/// What a verification at some gate depends on, beside the two models.
pub(super) struct Fingerprints {
    /// Of the program and the tokens. A saved reference is reused for as long as this holds.
    pub text: String,
    /// Of those and the limits. A verdict is reused for as long as this holds.
    pub gate: String,
}

impl Fingerprints {
    pub fn of(gate: &JobGate) -> Result<Self, Error> {
        let text_hash = match &gate.text {
            Some(file) => {
                Some(File::open(file).and_then(hash_file).map_err(narrowcast_checkpoint::Error::reading(file))?)
            }
            None => None,
        };
        let text = json!([PROGRAM, text_hash, gate.sequences, gate.length]);
        Ok(Self { text: digest(&text), gate: digest(&json!([text, gate])) })
    }
}

/// Changes with the source's weights and with any file that a loader reads, but not with a log beside them.
pub(super) fn source_version(path: &Path) -> Result<String, Error> {
    let source = Source::open(path)?;
    let checkpoint = Checkpoint::open(&source)?;
    let shards = checkpoint.shards.iter().map(|shard| &shard.file);
    let files = source.files().keys().filter(|file| is_read_by_loaders(file)).chain(shards);
    let versions: Value = files.map(|file| json!([file, source.version_of(file)])).collect();
    Ok(digest(&versions))
}

fn digest(key: &Value) -> String {
    hex::encode(&Sha256::digest(key.to_string())[..DIGEST_BYTES])
}
