//! A manifest as an in-toto statement of SLSA provenance, for signing. `formats/manifest.md` specifies it.

use std::fs::File;

use narrowcast_checkpoint::{FileHash, MANIFEST, STATEMENT};
use serde_json::{Value, json};

use crate::folder::Folder;
use crate::{Error, FileRecord, Manifest, hash_file};

const STATEMENT_TYPE: &str = "https://in-toto.io/Statement/v1";
const PREDICATE_TYPE: &str = "https://slsa.dev/provenance/v1";
const BUILD_TYPE: &str = "urn:narrowcast:convert:v1";
const BUILDER: &str = "urn:narrowcast";

/// Whether a statement was made for the manifest that has this hash.
pub fn is_statement_of(statement: &Value, manifest_sha256: &str) -> bool {
    let manifest = resource(MANIFEST, manifest_sha256);
    statement["subject"].as_array().is_some_and(|subjects| subjects.contains(&manifest))
}

pub(crate) fn write(folder: &Folder, manifest: &Manifest, manifest_sha256: &str) -> Result<FileRecord, Error> {
    let mut subjects = vec![resource(MANIFEST, manifest_sha256)];
    subjects.extend(manifest.files.iter().map(|file| resource(&file.name, &file.sha256)));
    let mut version = json!({"narrowcast": manifest.program.trim_start_matches("narrowcast ")});
    if let Some(commit) = &manifest.commit {
        version["commit"] = json!(commit);
    }
    let source = &manifest.source;
    let statement = json!({
        "_type": STATEMENT_TYPE,
        "subject": subjects,
        "predicateType": PREDICATE_TYPE,
        "predicate": {
            "buildDefinition": {
                "buildType": BUILD_TYPE,
                "externalParameters": {"source": source.name, "adapters": source.adapters, "recipe": manifest.recipe},
                "resolvedDependencies": dependencies(manifest),
            },
            "runDetails": {
                "builder": {"id": BUILDER, "version": version},
                "byproducts": [{
                    "name": MANIFEST,
                    "digest": {"sha256": manifest_sha256},
                    "annotations": {"verification": manifest.verification},
                }],
            },
        },
    });
    folder.write_json(STATEMENT, &statement)
}

/// Writes a folder's statement again, if it has one that is of another manifest. Says whether it did.
pub(crate) fn refresh(folder: &Folder, manifest: &Manifest) -> Result<bool, Error> {
    if !folder.has(STATEMENT) {
        return Ok(false);
    }
    let path = folder.path.join(MANIFEST);
    let hash = File::open(&path).and_then(hash_file).map_err(narrowcast_checkpoint::Error::reading(&path))?;
    if folder.read(STATEMENT).is_some_and(|statement| is_statement_of(&statement, &hash)) {
        return Ok(false);
    }
    write(folder, manifest, &hash)?;
    Ok(true)
}

fn resource(name: &str, sha256: &str) -> Value {
    json!({"name": name, "digest": {"sha256": sha256}})
}

fn dependencies(manifest: &Manifest) -> Vec<Value> {
    let source = &manifest.source;
    let mut inputs = vec![("source", &source.name, &source.hashes.files)];
    let adapters = source.adapters.iter().zip(&source.hashes.adapter_files);
    inputs.extend(adapters.map(|(name, files)| ("adapter", name, files)));
    inputs.extend(manifest.calibration.iter().map(|record| ("calibration", &record.data, &record.files)));

    let mut dependencies = Vec::new();
    for (role, origin, files) in inputs {
        for FileHash { name, sha256, .. } in files {
            let mut dependency = resource(name, sha256);
            dependency["annotations"] = json!({"role": role, "origin": origin});
            dependencies.push(dependency);
        }
    }
    dependencies
}
