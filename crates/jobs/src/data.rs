//! Finds the data that a user names: on this machine, or as the Parquet files of a dataset on the Hub.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{Error as FileError, FileHash, Stop, Store};
use narrowcast_hub::{RepoId, RepoKind};
use narrowcast_text::{Data, Reader, Sample, Selection, has_data_extension};
use sha2::{Digest, Sha256};

use crate::source::hashes::{hash_until, sha256_in};
use crate::url::is_url;
use crate::{Error, Resources, Source};

/// How many sequences a calibration or a search takes.
pub(crate) const DEFAULT_SEQUENCES: usize = 128;
/// The branch on which the Hub keeps a Parquet copy of a dataset that was published in another format.
const CONVERTED_BRANCH: &str = "refs/convert/parquet";
const DEFAULT_SPLIT: &str = "train";
/// The most splits that a message lists.
const LISTED_SPLITS: usize = 20;

/// A path in an existing folder is local, even if it looks like `org/name[@revision][:subset/split]`.
pub(crate) fn open(name: &Path, resources: &Resources) -> Result<Data, Error> {
    if name.symlink_metadata().is_err() {
        if is_url(name) {
            let problem = format!("{} is a URL. Give a path, or a Hub dataset as org/name", name.display());
            return Err(Error::options(problem));
        }
        let is_mistyped_path = has_data_extension(name) || name.parent().is_some_and(Path::is_dir);
        let text = name.to_str().filter(|_| !is_mistyped_path).unwrap_or_default();
        let (id, split) = text.split_once(':').unwrap_or((text, ""));
        if let Some(parsed) = RepoId::parse(id) {
            return on_hub(name, RepoId { kind: RepoKind::Dataset, ..parsed }, id.contains('@'), split, resources);
        }
    }
    Ok(Data::local(name)?)
}

/// Some data mixed by weight, or else the built-in calibration text.
pub(crate) fn calibration_sample(
    reader: &Reader,
    sources: &[(Data, f64)],
    selection: &Selection,
    vocab: usize,
) -> Result<Sample, Error> {
    let sample = if sources.is_empty() { reader.calibration(selection)? } else { reader.mix(sources, selection)? };
    selection.check_columns(std::slice::from_ref(&sample))?;
    sample.check_ids(vocab)?;
    Ok(sample)
}

/// The SHA-256 of each sequence's length and token ids.
pub(crate) fn token_fingerprint(sequences: &[Vec<u32>]) -> String {
    let mut hasher = Sha256::new();
    for ids in sequences {
        hasher.update((ids.len() as u32).to_le_bytes());
        for id in ids {
            hasher.update(id.to_le_bytes());
        }
    }
    hex::encode(hasher.finalize())
}

/// The files that have been read, each named within its folder or repository. A pipe cannot be read again.
pub(crate) fn hashes(data: &Data, stop: &Stop) -> Result<Vec<FileHash>, Error> {
    let mut hashes = Vec::new();
    for file in data.files_read() {
        if let Some(store) = data.store() {
            let name = file.to_string_lossy();
            hashes.push(FileHash::new(&*name, sha256_in(store, &name, stop)?));
        } else if file.is_file() {
            // A pattern's folder is the last one in it that has no wildcard.
            let holds_file = |folder: &&Path| file.starts_with(folder) && file != *folder;
            let folder = Path::new(&data.name).ancestors().find(holds_file).unwrap_or(Path::new(""));
            let name = file.strip_prefix(folder).unwrap_or(&file).to_string_lossy();
            let opened = File::open(&file).map_err(FileError::reading(&file))?;
            hashes.push(FileHash::new(name, hash_until(stop, opened, FileError::reading(&file))?));
        }
    }
    Ok(hashes)
}

fn on_hub(name: &Path, id: RepoId, names_revision: bool, split: &str, resources: &Resources) -> Result<Data, Error> {
    let open = |id: RepoId| Source::on_hub(Path::new(&id.name.clone()), id, resources);
    let has_parquet = |source: &Source| !splits_of(source).is_empty();
    let mut source = open(id.clone());
    if !names_revision && !source.as_ref().is_ok_and(has_parquet) {
        source = open(RepoId { revision: CONVERTED_BRANCH.into(), ..id }).or(source);
    }
    let source = source?;
    let files =
        choose_split(splits_of(&source), split).map_err(|problem| Error::input(name.to_string_lossy(), problem))?;
    let warnings = source.warnings();
    let mut data = Data::in_store(name.display().to_string(), Box::new(source), files);
    data.warnings = warnings;
    Ok(data)
}

/// The Parquet files, by their paths without the numbers of the shards.
fn splits_of(source: &Source) -> BTreeMap<String, Vec<PathBuf>> {
    let mut splits: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for file in source.files().keys() {
        let Some(path) = file.strip_suffix(".parquet") else { continue };
        let (folder, stem) = path.rsplit_once('/').unwrap_or(("", path));
        let words = stem.split(['-', '_']).take_while(|word| !word.starts_with(|first: char| first.is_ascii_digit()));
        let name_bytes: usize = words.map(|word| word.len() + 1).sum();
        let split = format!("{folder}/{}", &stem[..name_bytes.saturating_sub(1)]);
        splits.entry(split.trim_matches('/').to_owned()).or_default().push(file.into());
    }
    splits
}

/// The one split whose path has every part of `asked`, or the one for training among several.
fn choose_split(mut splits: BTreeMap<String, Vec<PathBuf>>, asked: &str) -> Result<Vec<PathBuf>, String> {
    if splits.is_empty() {
        return Err(
            "has no Parquet files. Download it with `hf download --repo-type dataset`, and name its files".into()
        );
    }
    // The Hub's copy of a large dataset has only its start, under such a name.
    let has = |split: &str, part: &str| split.split('/').any(|own| own.trim_start_matches("partial-") == part);
    let has_all = |split: &&String| asked.split('/').all(|part| part.is_empty() || has(split, part));
    let matching: Vec<_> = splits.keys().filter(has_all).cloned().collect();
    let for_training: Vec<_> = matching.iter().filter(|split| has(split, DEFAULT_SPLIT)).cloned().collect();
    if let ([only], _) | (_, [only]) = (&matching[..], &for_training[..]) {
        return Ok(splits.remove(only).unwrap_or_default());
    }
    let choices = splits.keys().filter(|split| matching.is_empty() || matching.contains(split)).take(LISTED_SPLITS);
    let choices = Vec::from_iter(choices.map(String::as_str)).join(", ");
    Err(format!("does not name one split. Give it as org/name:SPLIT, with one of {choices}"))
}
