//! Completes a folder from its parts' notes, without the source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use narrowcast_checkpoint::MANIFEST;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::Serialize;

use super::{Note, Part, finished_parts};
use crate::folder::{Folder, IDENTITY};
use crate::manifest::PROGRAM;
use crate::receipt::Identity;
use crate::{Error, FileRecord, Manifest};

const LISTED_PARTS: usize = 20;

/// What finishing a folder did.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct FinishReport {
    /// The version of this report's format: 1.
    pub version: u32,
    /// The folder.
    pub output: String,
    /// How many parts were joined, or null if the folder was already finished.
    pub parts: Option<u64>,
    /// How many files were held against their hashes.
    pub files: u64,
    /// Their size.
    pub bytes: u64,
    /// What each engine makes of the checkpoint.
    pub engines: Vec<narrowcast_engines::Verdict>,
}

/// Holds every part's files against their hashes, then writes the manifest and the config.
pub fn finish(output: &Path) -> Result<FinishReport, Error> {
    if !output.is_dir() {
        return Err(Error::folder(output, "is not a folder. Name the one that convert --part wrote to"));
    }
    let folder = Folder::claim(output, None)?;
    let (manifest, parts) = match folder.read::<Identity>(IDENTITY).filter(|_| !folder.has_key_file()) {
        Some(identity) => join(&folder, &identity).map(|(manifest, parts)| (manifest, Some(parts as u64)))?,
        None => {
            let nothing = || {
                Error::folder(
                    output,
                    format!("holds no parts. Run convert --part first, and copy {IDENTITY} with the shards"),
                )
            };
            let manifest: Manifest = folder.read(MANIFEST).ok_or_else(nothing)?;
            check_files(&folder, manifest.files.iter().map(|file| (file, "Run convert with --overwrite".to_owned())))?;
            folder.clear_state()?;
            (manifest, None)
        }
    };
    let files = manifest.files.len() as u64;
    let bytes = manifest.files.iter().map(|file| file.bytes).sum();
    Ok(FinishReport {
        version: 1,
        output: output.display().to_string(),
        parts,
        files,
        bytes,
        engines: manifest.engines,
    })
}

fn join(folder: &Folder, identity: &Identity) -> Result<(Manifest, usize), Error> {
    let refuse = |problem: String| Error::folder(&folder.path, problem);
    let damaged = |part: Part| refuse(format!("part {part} left a damaged note. Run it again"));
    if identity.program != PROGRAM {
        return Err(refuse(format!("was begun by {}. Finish it with that version", identity.program)));
    }
    let parts = complete_set(folder).map_err(refuse)?;
    let mut notes = Vec::new();
    for &part in &parts {
        let note: Note = folder.read_checked(&part.note_name()).ok_or_else(|| damaged(part))?;
        if let Some(difference) = note.identity.difference(identity, false) {
            return Err(refuse(format!(
                "part {part} is of another conversion: {difference}. Run every part with one source and recipe"
            )));
        }
        notes.push(note);
    }
    let closing = notes[0].closing.take().ok_or_else(|| damaged(parts[0]))?;
    let shards = parts
        .iter()
        .zip(&notes)
        .flat_map(|(part, note)| note.receipts.iter().map(move |receipt| (&receipt.file, part)));
    if !shards.clone().map(|(file, _)| &file.name).eq(&closing.shards) {
        return Err(refuse("its parts do not hold every shard once. Run them again".into()));
    }
    let files = shards
        .chain(closing.manifest.files.iter().filter(|file| file.name != closing.key).map(|file| (file, &parts[0])));
    let ours: BTreeSet<_> = files.clone().map(|(file, _)| file.name.as_str()).chain([MANIFEST, &closing.key]).collect();
    if let Some(stray) = folder.loader_files()?.iter().find(|name| !ours.contains(name.as_str())) {
        return Err(refuse(format!("holds {stray}, which no part wrote and a loader would read. Remove it")));
    }
    check_files(folder, files.map(|(file, part)| (file, format!("Run part {part} again"))))?;
    Ok((closing.close(folder, notes.into_iter().flat_map(|note| note.receipts))?, parts.len()))
}

/// All the parts of one count, or what is missing from the fullest set.
fn complete_set(folder: &Folder) -> Result<Vec<Part>, String> {
    let mut done: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    for part in finished_parts(folder) {
        done.entry(part.count).or_default().insert(part.index);
    }
    let fullest = done.iter().min_by_key(|(count, indices)| *count - indices.len());
    let (&count, indices) = fullest.ok_or("no part has finished here. Run convert with each --part, or without one")?;
    let all = (0..count).map(|index| Part { index, count });
    let missing =
        Vec::from_iter(all.clone().filter(|part| !indices.contains(&part.index)).map(|part| part.to_string()));
    if missing.is_empty() {
        return Ok(all.collect());
    }
    let more = if missing.len() > LISTED_PARTS {
        format!(" and {} more", missing.len() - LISTED_PARTS)
    } else {
        String::new()
    };
    let mixed = if done.len() > 1 { " Parts with another N do not count toward these." } else { "" };
    Err(format!(
        "is missing part {}{more}.{mixed} Run each, then finish again",
        missing[..missing.len().min(LISTED_PARTS)].join(", ")
    ))
}

/// With each file comes the remedy for its loss.
fn check_files<'a>(folder: &Folder, files: impl Iterator<Item = (&'a FileRecord, String)>) -> Result<(), Error> {
    let Some((file, remedy)) = Vec::from_iter(files).into_par_iter().find_first(|(file, _)| !folder.holds(file)) else {
        return Ok(());
    };
    let fate = if folder.size_of(&file.name).is_some() { "has changed since it was written" } else { "is missing" };
    Err(Error::folder(&folder.path.join(&file.name), format!("{fate}. {remedy}")))
}
