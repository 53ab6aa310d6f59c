//! A folder against its manifest.

use crate::Source;
use narrowcast_checkpoint::{ADAPTER_CONFIG, Error, MANIFEST, Store, is_read_by_loaders, read_whole};
use narrowcast_hub::SHA256_DIGITS;
use narrowcast_writer::{FileRecord, MANIFEST_VERSION, Manifest, hash_file};
use rayon::prelude::*;
use serde::Deserialize;

use crate::check::{Problem, ProblemKind};

/// What a manifest of any version has.
#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

fn problem(source: &Source, file: &str, fate: &str) -> Problem {
    Problem {
        file: Some(file.to_owned()),
        ..Problem::new(ProblemKind::File, format!("{}: {fate}", source.describe(file)))
    }
}

/// The manifest, or the problem that it is.
pub(crate) fn read_manifest(source: &Source) -> Result<Result<Manifest, Problem>, Error> {
    let bytes = read_whole(source, MANIFEST)?;
    let version = serde_json::from_slice(&bytes).ok().map(|Versioned { version }| version);
    if let Some(version) = version.filter(|&version| version > MANIFEST_VERSION.into()) {
        let problem =
            format!("has version {version}, and this release reads version {MANIFEST_VERSION}. Upgrade narrowcast");
        return Err(Error::invalid(source.describe(MANIFEST), problem));
    }
    Ok(serde_json::from_slice(&bytes)
        .map_err(|error| problem(source, MANIFEST, &format!("is damaged: {error}. Restore it"))))
}

/// Every file that is missing or changed, and every other that a loader would read.
pub(crate) fn compare(source: &Source, manifest: &Manifest) -> Result<Vec<Problem>, Error> {
    let of_file = |file: &FileRecord| {
        let fate = fate(source, file)?;
        Ok(fate.map(|fate| {
            problem(source, &file.name, &format!("{fate}. Restore it or, if that is on purpose, check with --edited"))
        }))
    };
    let changed = manifest.files.par_iter().map(of_file).collect::<Result<Vec<_>, Error>>()?;
    let is_stray = |name: &&String| {
        // transformers applies an adapter that it finds and, without an index, the servers take any file of weights.
        let is_read = is_read_by_loaders(name)
            || *name == ADAPTER_CONFIG
            || (!name.contains('/') && name.ends_with(".safetensors"));
        is_read && *name != MANIFEST && manifest.files.iter().all(|file| file.name != **name)
    };
    let strays = source.files().keys().filter(is_stray);
    let strays =
        strays.map(|name| problem(source, name, "is not in the manifest, and a loader would read it. Remove it"));
    Ok(changed.into_iter().flatten().chain(strays).collect())
}

fn fate(source: &Source, file: &FileRecord) -> Result<Option<String>, Error> {
    let Some(&bytes) = source.files().get(&file.name) else { return Ok(Some("is missing".into())) };
    if bytes != file.bytes {
        return Ok(Some(format!("has {bytes} bytes, and the manifest has {}", file.bytes)));
    }
    // The Hub states the SHA-256 of each large file, so those need no download.
    let hash = match source.known_hash(&file.name).filter(|hash| source.is_online() && hash.len() == SHA256_DIGITS) {
        Some(hash) => hash.to_owned(),
        None => match source.open(&file.name) {
            Err(Error::Invalid { .. }) => return Ok(Some("is damaged in the Hub's cache".into())),
            opened => hash_file(opened?).map_err(source.reading(&file.name))?,
        },
    };
    Ok((hash != file.sha256).then(|| "does not have the SHA-256 that the manifest records".into()))
}
