//! A folder against its manifest.

use narrowcast_checkpoint::{ADAPTER_CONFIG, CARD, Error, MANIFEST, STATEMENT, Store, is_read_by_loaders, read_whole};
use narrowcast_writer::{FileRecord, MANIFEST_VERSION, Manifest, is_statement_of};
use rayon::prelude::*;
use serde::Deserialize;

use super::{Problem, ProblemKind};
use crate::Source;

/// What a manifest of any version has.
#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

/// The manifest, or the problem that it is damaged.
pub(crate) fn read_manifest(source: &Source) -> Result<Result<Manifest, Problem>, Error> {
    let bytes = read_whole(source, MANIFEST)?;
    if let Ok(Versioned { version }) = serde_json::from_slice(&bytes)
        && version > MANIFEST_VERSION.into()
    {
        let problem =
            format!("has version {version}, and this release reads version {MANIFEST_VERSION}. Upgrade narrowcast");
        return Err(Error::invalid(source.describe(MANIFEST), problem));
    }
    let damaged = |error| file_problem(source, MANIFEST, &format!("is damaged: {error}. Restore it"));
    Ok(serde_json::from_slice(&bytes).map_err(damaged))
}

/// Every file that is missing or changed, and every other that a loader would read.
pub(crate) fn compare(source: &Source, manifest: &Manifest) -> Result<Vec<Problem>, Error> {
    let mismatches: Vec<_> = manifest.files.par_iter().map(|file| mismatch(source, file)).collect::<Result<_, _>>()?;
    let mut problems = Vec::new();
    for (file, found) in manifest.files.iter().zip(mismatches) {
        if let Some(found) = found {
            let rerun = if file.name == CARD { "run its command again, which records edits, or " } else { "" };
            let message = format!("{found}. Restore it or, if that is on purpose, {rerun}check with --edited");
            problems.push(file_problem(source, &file.name, &message));
        }
    }
    for name in source.files().keys().filter(|name| is_stray(name, manifest)) {
        problems.push(file_problem(source, name, "is not in the manifest, and a loader would read it. Remove it"));
    }
    Ok(problems)
}

/// A statement that is of another manifest would vouch for other files.
pub(super) fn check_statement(source: &Source) -> Result<Option<Problem>, Error> {
    if !source.files().contains_key(STATEMENT) {
        return Ok(None);
    }
    let statement = serde_json::from_slice(&read_whole(source, STATEMENT)?).unwrap_or_default();
    let message = format!("is not of this {MANIFEST}. Restore both, or run the batch again");
    Ok((!is_statement_of(&statement, &source.sha256(MANIFEST)?)).then(|| file_problem(source, STATEMENT, &message)))
}

fn file_problem(source: &Source, file: &str, message: &str) -> Problem {
    let message = format!("{}: {message}", source.describe(file));
    Problem { kind: ProblemKind::File, file: Some(file.to_owned()), message }
}

/// Whether a loader would read a file that the manifest does not list.
fn is_stray(name: &str, manifest: &Manifest) -> bool {
    // transformers applies an adapter that it finds and, without an index, the servers take any file of weights.
    let is_top_level_weights = !name.contains('/') && name.ends_with(".safetensors");
    let is_read = is_read_by_loaders(name) || name == ADAPTER_CONFIG || is_top_level_weights;
    is_read && name != MANIFEST && manifest.files.iter().all(|file| file.name != name)
}

/// How a file differs from the manifest's record of it, if it does.
fn mismatch(source: &Source, file: &FileRecord) -> Result<Option<String>, Error> {
    let Some(&bytes) = source.files().get(&file.name) else { return Ok(Some("is missing".into())) };
    if bytes != file.bytes {
        return Ok(Some(format!("has {bytes} bytes, and the manifest has {}", file.bytes)));
    }
    let hash = match source.sha256(&file.name) {
        Err(Error::Invalid { .. }) => return Ok(Some("is damaged in the Hub's cache".into())),
        hashed => hashed?,
    };
    Ok((hash != file.sha256).then(|| "does not have the SHA-256 that the manifest records".into()))
}
