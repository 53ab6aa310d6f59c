//! What an output folder already holds, and which of that a new checkpoint may take the place of.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use narrowcast_checkpoint::{CARD, CONFIG, FAILED, MANIFEST, STATEMENT, Stamp, TensorFile, UNVERIFIED, is_weights};
use rayon::prelude::*;

use crate::card::edits::files_with_edited_card;
use crate::folder::Folder;
use crate::folder::names::{IDENTITY, PLANNED_FILES, RECEIPT_SUFFIX, receipt_name};
use crate::identity::Identity;
use crate::probe::{declares_quantization, holds_codes, indexed_shards, read_json};
use crate::receipt::Receipt;
use crate::{Error, FileRecord, Manifest};

/// What replacing a folder's checkpoint does to its files. All others stay as they are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Replacement {
    /// The old checkpoint's own files.
    pub removed: Vec<String>,
    /// Files that are no part of it and cannot stay, each with its new name. A loader would read them, or the new
    /// checkpoint needs their names.
    pub renamed: BTreeMap<String, String>,
}

/// The content of a folder, as far as it shows without reading weights.
pub(crate) struct Occupant {
    /// The conversion that was begun here and has not finished.
    pub started: Option<Identity>,
    /// The one that has finished here.
    pub manifest: Option<Manifest>,
    /// The files of either, or of another tool's checkpoint.
    own: BTreeMap<String, Option<Stamp>>,
    /// The other files that a loader would read.
    pub strays: BTreeSet<String>,
}

impl Occupant {
    pub fn of(folder: &Folder) -> Result<Self, Error> {
        // A record proves nothing about files that it does not name: anyone may have saved a model here since.
        let started: Option<Identity> = folder.read(IDENTITY).filter(|_| !folder.has_config_file());
        let manifest: Option<Manifest> = folder.read(MANIFEST).filter(|_| started.is_none());
        let mut loader_files = BTreeSet::from_iter(folder.loader_files()?);
        let mut own_names = vec![UNVERIFIED.to_owned()];
        if let Some(manifest) = &manifest {
            own_names.extend(manifest.files.iter().map(|file| file.name.clone()));
            own_names.extend([MANIFEST, FAILED, STATEMENT].map(str::to_owned));
        } else if started.is_some() {
            own_names.extend(files_of_unfinished_run(folder));
        } else if folder.has(CONFIG) {
            own_names.extend(files_of_foreign_checkpoint(folder, &loader_files));
        }
        let mut own = BTreeMap::new();
        for name in own_names {
            if folder.inside(&name).is_ok_and(|path| is_file_or_link(&path)) {
                let stamp = folder.stamp(&name).map(Stamp::apart_from_links);
                own.insert(name, stamp);
            }
        }
        loader_files.retain(|name| !own.contains_key(name));
        Ok(Self { started, manifest, own, strays: loader_files })
    }

    /// Whether nobody has written to the checkpoint between two looks at its folder.
    pub fn is_same_as(&self, earlier: &Self) -> bool {
        self.own == earlier.own && self.strays == earlier.strays
    }

    pub fn own_files(&self) -> impl Iterator<Item = &str> {
        self.own.keys().map(String::as_str)
    }

    /// Whether a batch has judged this checkpoint, and none of its files has been changed or added since.
    pub fn is_as_a_batch_left_it(&self, folder: &Folder) -> bool {
        self.manifest.as_ref().is_some_and(|manifest| self.is_a_batch_checkpoint_of(folder, manifest, &manifest.files))
    }

    /// The same, apart from edits to the card that its replacement will get too.
    pub fn is_a_batch_release(&self, folder: &Folder) -> bool {
        let Some(manifest) = &self.manifest else { return false };
        self.is_a_batch_checkpoint_of(folder, manifest, &files_with_edited_card(folder, manifest))
    }

    fn is_a_batch_checkpoint_of(&self, folder: &Folder, manifest: &Manifest, files: &[FileRecord]) -> bool {
        manifest.verification.as_ref().is_some_and(|verdict| !verdict.fingerprint.is_empty())
            && self.strays.is_empty()
            && files.par_iter().all(|file| !folder.has(&file.name) || folder.holds(file))
    }

    /// Refuses to replace unquantized weights that we did not write, since they may be the only copy.
    pub fn check_replaceable(&self, folder: &Folder) -> Result<(), Error> {
        let indexed = indexed_shards(folder);
        let is_weight_file = |name: &&String| {
            (is_weights(name) || indexed.contains(*name)) && folder.stamp(name).is_some_and(|file| file.bytes > 0)
        };
        let own_weights: Vec<_> = self.own.keys().filter(is_weight_file).collect();
        let may_be_quantized = read_json(&folder.path.join(CONFIG)).is_none_or(|config| declares_quantization(&config));
        if may_be_quantized && own_weights.iter().any(|name| holds_codes(&folder.path.join(name))) {
            return Ok(());
        }

        let mut stray_weights: Vec<_> = self.strays.iter().filter(is_weight_file).cloned().collect();
        if self.strays.contains(CONFIG) {
            stray_weights.extend(model_tensor_files(folder)?);
        }
        let unquantized_stray = stray_weights.iter().find(|name| !holds_codes(&folder.path.join(name)));
        let irreplaceable =
            unquantized_stray.or_else(|| own_weights.into_par_iter().find_first(|name| !self.is_ours(folder, name)));
        let Some(name) = irreplaceable else { return Ok(()) };
        let problem = format!(
            "holds an unquantized checkpoint that narrowcast did not write ({name}), and that is never replaced. If \
             SOURCE and OUT are not swapped, choose another folder"
        );
        Err(Error::folder(&folder.path, problem))
    }

    /// Whether a file has the hash that the manifest, or else its receipt, records.
    fn is_ours(&self, folder: &Folder, name: &str) -> bool {
        let recorded = match &self.manifest {
            Some(manifest) => manifest.files.iter().find(|file| file.name == name).cloned(),
            None => folder.read_checked::<Receipt>(&receipt_name(name)).map(|receipt| receipt.file),
        };
        recorded.is_some_and(|file| folder.holds(&file))
    }

    /// What has to happen for a checkpoint of these files to take its place.
    pub fn replacement(&self, folder: &Folder, new_files: &BTreeSet<String>) -> Replacement {
        let mut renamed = BTreeMap::new();
        for name in new_files.iter().chain(&self.strays) {
            let Some(obstacle) = obstacle(folder, name) else { continue };
            if !self.own.contains_key(obstacle) {
                renamed.insert(obstacle.to_owned(), spare_name(folder, obstacle));
            }
        }
        Replacement { removed: self.own.keys().cloned().collect(), renamed }
    }
}

fn files_of_unfinished_run(folder: &Folder) -> Vec<String> {
    let mut names: Vec<String> = folder.read(PLANNED_FILES).unwrap_or_default();
    for entry in folder.state_entries() {
        if let Some(shard) = entry.strip_suffix(RECEIPT_SUFFIX) {
            names.push(shard.to_owned());
        }
    }
    names
}

/// The files of a checkpoint that another tool has saved.
fn files_of_foreign_checkpoint(folder: &Folder, loader_files: &BTreeSet<String>) -> Vec<String> {
    let mut shards = indexed_shards(folder);
    if shards.is_empty() {
        shards = loader_files.iter().filter(|name| is_weights(name) && name.starts_with("model")).cloned().collect();
    }
    // A config without weights that we can name may be the config of weights that we cannot.
    if !shards.iter().any(|shard| folder.has(shard)) {
        return Vec::new();
    }
    let mut names: Vec<_> = loader_files.iter().filter(|name| !is_weights(name)).cloned().collect();
    names.extend(shards);
    names.push(CARD.to_owned());
    names
}

/// The readable safetensors files at the top of a folder, whatever their names, apart from adapters.
fn model_tensor_files(folder: &Folder) -> Result<Vec<String>, Error> {
    let mut names = folder.entries()?;
    names.retain(|name| {
        name.ends_with(".safetensors")
            && !name.starts_with("adapter_")
            && TensorFile::open(&folder.path.join(name)).is_ok()
    });
    Ok(names)
}

/// What is in the way of a new file: something of the same name, or a file or link with the name of one of its folders.
fn obstacle<'a>(folder: &Folder, name: &'a str) -> Option<&'a str> {
    let mut subfolders = name.match_indices('/').map(|(end, _)| &name[..end]);
    let blocked_subfolder = subfolders.find(|subfolder| is_file_or_link(&folder.path.join(subfolder)));
    let same_name = folder.has(name).then_some(name);
    blocked_subfolder.or(same_name)
}

fn is_file_or_link(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| !file.is_dir())
}

/// A name for a file that no loader reads, and that nothing in the folder has.
pub(super) fn spare_name(folder: &Folder, name: &str) -> String {
    let numbered = (2..).map(|number| format!("{name}.replaced-{number}"));
    let mut names = [format!("{name}.replaced")].into_iter().chain(numbered);
    names.find(|spare| !folder.has(spare)).expect("there is no end to the names")
}
