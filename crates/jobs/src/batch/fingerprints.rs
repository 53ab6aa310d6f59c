//! Digests of a job's inputs, by which a rerun knows what it can reuse.

use std::fs::File;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterFolder, Checkpoint, Store, is_read_by_loaders};
use narrowcast_writer::{PROGRAM, hash_file};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::job_file::BatchJob;
use crate::{Error, Resources, Source, program};

/// How much of a SHA-256 a digest keeps.
const DIGEST_BYTES: usize = 16;

/// What a verification at some gate depends on, beside the two models.
pub(super) struct Fingerprints {
    /// Of the program, the tokens and any adapters. A saved reference is reused for as long as this holds.
    pub text: String,
    /// Of those, any base, and how inputs are rounded. Measurements are reused for as long as this holds.
    pub run: String,
    /// Of all that and the limits. A verdict is reused for as long as this holds.
    pub gate: String,
}

impl Fingerprints {
    pub fn of(job: &BatchJob, resources: &Resources) -> Result<Self, Error> {
        let gate = &job.gate;
        let hash =
            |file: &PathBuf| File::open(file).and_then(hash_file).map_err(narrowcast_checkpoint::Error::reading(file));
        let mut text_hashes = Vec::new();
        for name in &gate.text {
            let data = crate::data::open(name, resources)?;
            let local_hashes = data.local_files().iter().map(hash).collect::<Result<Vec<_>, _>>()?;
            text_hashes.push(json!([local_hashes, data.known_hashes()]));
        }
        // Recipes with other adapters share their source's folder of references.
        let adapter_versions = job
            .recipe
            .adapters
            .iter()
            .map(|adapter| Source::open(adapter, resources).map(|files| files_version(&files, &[])));
        let adapter_versions = adapter_versions.collect::<Result<Vec<_>, _>>()?;
        let text =
            json!([PROGRAM, text_hashes, gate.sequences, gate.length, gate.seed, gate.columns, adapter_versions]);
        let previous = gate.previous.as_ref().map(hash).transpose()?;
        let base = job.base.as_deref().map(|base| source_version(base, resources)).transpose()?;
        let run = json!([text, program::commit(), base, gate.activations, job.recipe.engine, job.recipe.gpu]);
        Ok(Self { text: digest(&text), run: digest(&run), gate: digest(&json!([text, gate, previous, base])) })
    }
}

/// Changes with the source's weights and with any file that a loader reads, but not with a log beside them.
pub(super) fn source_version(path: &Path, resources: &Resources) -> Result<String, Error> {
    let source = Source::with_adapters(path, &[], resources)?;
    let checkpoint = Checkpoint::open(&source)?;
    let shards = checkpoint.shards.iter().map(|shard| &shard.file);
    Ok(files_version(&source, &Vec::from_iter(shards.chain(source.adapters().iter().flat_map(AdapterFolder::files)))))
}

fn files_version(source: &Source, weights: &[&String]) -> String {
    let is_read =
        |file: &&String| is_read_by_loaders(file) || [ADAPTER_CONFIG, ADAPTER_WEIGHTS].contains(&file.as_str());
    let files = source.files().keys().filter(is_read).chain(weights.iter().copied());
    digest(&files.map(|file| json!([file, source.version_of(file)])).collect())
}

fn digest(key: &Value) -> String {
    hex::encode(&Sha256::digest(key.to_string())[..DIGEST_BYTES])
}
