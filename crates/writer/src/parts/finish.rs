//! Completes a folder from its parts' notes, without the source.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use narrowcast_checkpoint::{MANIFEST, Stop};
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::Serialize;

use super::Part;
use super::note::{Note, finished_parts};
use crate::closing::Closing;
use crate::folder::Folder;
use crate::folder::names::IDENTITY;
use crate::identity::Identity;
use crate::manifest::PROGRAM;
use crate::{Error, FileRecord, Manifest};

const REPORT_VERSION: u32 = 1;
/// How many missing parts a message names.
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

/// Checks every part's files against their hashes, then writes the manifest and the config.
pub fn finish(output: &Path, stop: &Stop) -> Result<FinishReport, Error> {
    if !output.is_dir() {
        return Err(Error::folder(output, "is not a folder. Name the one that convert --part wrote to"));
    }
    let folder = Folder::claim(output, None)?;
    let Some(identity) = folder.read::<Identity>(IDENTITY).filter(|_| !folder.has_config_file()) else {
        let manifest = check_finished(&folder, stop)?;
        return Ok(report(output, manifest, None));
    };
    if identity.program != PROGRAM {
        return Err(Error::folder(output, format!("was begun by {}. Finish it with that version", identity.program)));
    }
    let parts = complete_set(&folder)?;
    let manifest = join(&folder, &identity, &parts, stop)?;
    Ok(report(output, manifest, Some(parts.len() as u64)))
}

fn report(output: &Path, manifest: Manifest, parts: Option<u64>) -> FinishReport {
    FinishReport {
        version: REPORT_VERSION,
        output: output.display().to_string(),
        parts,
        files: manifest.files.len() as u64,
        bytes: manifest.files.iter().map(|file| file.bytes).sum(),
        engines: manifest.engines,
    }
}

/// Checks a folder that has been finished before, and clears any working state that is left in it.
fn check_finished(folder: &Folder, stop: &Stop) -> Result<Manifest, Error> {
    let Some(manifest) = folder.read::<Manifest>(MANIFEST) else {
        let problem = format!("holds no parts. Run convert --part first, and copy {IDENTITY} with the shards");
        return Err(Error::folder(&folder.path, problem));
    };
    if let Some(file) = manifest.files.par_iter().find_first(|file| stop.is_requested() || !folder.holds(file)) {
        stop.check()?;
        return Err(broken_file(folder, file, "Run convert with --overwrite"));
    }
    folder.clear_state()?;
    Ok(manifest)
}

fn join(folder: &Folder, identity: &Identity, parts: &[Part], stop: &Stop) -> Result<Manifest, Error> {
    let mut notes = Vec::new();
    for &part in parts {
        notes.push(read_note(folder, identity, part)?);
    }
    let closing = notes[0].closing.take().ok_or_else(|| damaged_note(folder, parts[0]))?;
    check_files(folder, parts, &notes, &closing, stop)?;
    closing.close(folder, notes.into_iter().flat_map(|note| note.receipts))
}

fn read_note(folder: &Folder, identity: &Identity, part: Part) -> Result<Note, Error> {
    let note: Note = folder.read_checked(&part.note_name()).ok_or_else(|| damaged_note(folder, part))?;
    if let Some(difference) = note.identity.difference(identity, false) {
        let problem =
            format!("part {part} is of another conversion: {difference}. Run every part with one source and recipe");
        return Err(Error::folder(&folder.path, problem));
    }
    Ok(note)
}

/// A file, and the part that wrote it.
struct Written<'a> {
    file: &'a FileRecord,
    part: Part,
}

/// Checks that the folder holds what the parts wrote, and nothing else that a loader would read.
fn check_files(folder: &Folder, parts: &[Part], notes: &[Note], closing: &Closing, stop: &Stop) -> Result<(), Error> {
    let mut written = Vec::new();
    for (&part, note) in parts.iter().zip(notes) {
        written.extend(note.receipts.iter().map(|receipt| Written { file: &receipt.file, part }));
    }
    if !written.iter().map(|shard| &shard.file.name).eq(&closing.shards) {
        return Err(Error::folder(&folder.path, "its parts do not hold every shard once. Run them again"));
    }
    // The config is listed, but has yet to be written.
    let side_files = closing.manifest.files.iter().filter(|file| file.name != closing.key);
    written.extend(side_files.map(|file| Written { file, part: parts[0] }));

    let mut expected: BTreeSet<_> = written.iter().map(|each| each.file.name.as_str()).collect();
    expected.extend([MANIFEST, &closing.key]);
    if let Some(stray) = folder.loader_files()?.iter().find(|name| !expected.contains(name.as_str())) {
        let problem = format!("holds {stray}, which no part wrote and a loader would read. Remove it");
        return Err(Error::folder(&folder.path, problem));
    }
    let broken = written.par_iter().find_first(|each| stop.is_requested() || !folder.holds(each.file));
    stop.check()?;
    match broken {
        Some(Written { file, part }) => Err(broken_file(folder, file, &format!("Run part {part} again"))),
        None => Ok(()),
    }
}

/// All the parts of one count. The error says what is missing from the fullest set.
fn complete_set(folder: &Folder) -> Result<Vec<Part>, Error> {
    let mut done_by_count: BTreeMap<usize, BTreeSet<usize>> = BTreeMap::new();
    for part in finished_parts(folder) {
        done_by_count.entry(part.count()).or_default().insert(part.index());
    }
    let Some((&count, done)) = done_by_count.iter().min_by_key(|(count, done)| *count - done.len()) else {
        let problem = "no part has finished here. Run convert with each --part, or without one";
        return Err(Error::folder(&folder.path, problem));
    };
    let all: Vec<_> = (0..count).map(|index| Part::new(index, count).expect("the count is a part's")).collect();
    let missing: Vec<_> = all.iter().filter(|part| !done.contains(&part.index())).map(Part::to_string).collect();
    if missing.is_empty() {
        return Ok(all);
    }
    let mut listed = missing[..missing.len().min(LISTED_PARTS)].join(", ");
    if missing.len() > LISTED_PARTS {
        listed += &format!(" and {} more", missing.len() - LISTED_PARTS);
    }
    let mixed = if done_by_count.len() > 1 { " Parts with another N do not count toward these." } else { "" };
    Err(Error::folder(&folder.path, format!("is missing part {listed}.{mixed} Run each, then finish again")))
}

fn damaged_note(folder: &Folder, part: Part) -> Error {
    Error::folder(&folder.path, format!("part {part} left a damaged note. Run it again"))
}

fn broken_file(folder: &Folder, file: &FileRecord, remedy: &str) -> Error {
    let fate = if folder.has(&file.name) { "has changed since it was written" } else { "is missing" };
    Error::folder(&folder.path.join(&file.name), format!("{fate}. {remedy}"))
}
