//! What an output folder already holds, and which of that a new checkpoint may take the place of.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use narrowcast_checkpoint::{
    CARD, CONFIG, Dtype, FAILED, INDEX, MANIFEST, Stamp, Tensor, TensorFile, UNVERIFIED, is_weights, json,
};
use rayon::prelude::*;
use serde_json::Value;

use crate::folder::{Folder, IDENTITY, PLANNED_FILES, receipt_name};
use crate::receipt::{Identity, Receipt};
use crate::{Error, Manifest};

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
        let started: Option<Identity> = folder.read(IDENTITY).filter(|_| !folder.has_key_file());
        let manifest: Option<Manifest> = folder.read(MANIFEST).filter(|_| started.is_none());
        let mut loader_files = BTreeSet::from_iter(folder.loader_files()?);
        let mut names = vec![UNVERIFIED.to_owned()];
        if let Some(manifest) = &manifest {
            names.extend(manifest.files.iter().map(|file| file.name.clone()));
            names.extend([MANIFEST, FAILED].map(str::to_owned));
        } else if started.is_some() {
            names.extend(folder.read::<Vec<String>>(PLANNED_FILES).unwrap_or_default());
            names.extend(
                folder.state_entries().iter().filter_map(|name| Some(name.strip_suffix(".receipt")?.to_owned())),
            );
        } else if folder.has(CONFIG) {
            let mut shards = indexed_shards(folder);
            if shards.is_empty() {
                shards
                    .extend(loader_files.iter().filter(|name| is_weights(name) && name.starts_with("model")).cloned());
            }
            // A config without weights that we can name may be the config of weights that we cannot.
            if shards.iter().any(|shard| folder.has(shard)) {
                names.extend(loader_files.iter().filter(|name| !is_weights(name)).cloned());
                names.extend(shards);
                names.push(CARD.to_owned());
            }
        }
        let is_file = |name: &String| {
            folder.inside(name).is_ok_and(|path| path.symlink_metadata().is_ok_and(|file| !file.is_dir()))
        };
        let stamped = |name: String| (name.clone(), folder.stamp(&name).map(Stamp::apart_from_links));
        let own: BTreeMap<_, _> = names.into_iter().filter(is_file).map(stamped).collect();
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
        let judged =
            self.manifest.as_ref().filter(|manifest| manifest.verification.is_some() && self.strays.is_empty());
        judged
            .is_some_and(|manifest| manifest.files.par_iter().all(|file| !folder.has(&file.name) || folder.holds(file)))
    }

    /// Refuses to replace unquantized weights that we did not write, since they may be the only copy.
    pub fn check_replaceable(&self, folder: &Folder) -> Result<(), Error> {
        let indexed = indexed_shards(folder);
        let is_weight_file = |name: &&String| {
            (is_weights(name) || indexed.contains(*name)) && folder.stamp(name).is_some_and(|file| file.bytes > 0)
        };
        let own: Vec<_> = self.own.keys().filter(is_weight_file).collect();
        let config = read_json(&folder.path.join(CONFIG));
        let declares_quantization =
            |section: &Value| ["quantization_config", "compression_config"].iter().any(|key| section[key].is_object());
        let may_be_quantized =
            config.is_none_or(|config| declares_quantization(&config) || declares_quantization(&config["text_config"]));
        if may_be_quantized && own.iter().any(|name| holds_codes(&folder.path.join(name))) {
            return Ok(());
        }
        let recorded = |name: &str| match &self.manifest {
            Some(manifest) => manifest.files.iter().find(|file| file.name == name).cloned(),
            None => Some(folder.read_checked::<Receipt>(&receipt_name(name))?.file),
        };
        let is_ours = |name: &&String| recorded(name).is_some_and(|file| folder.holds(&file));
        let mut others: Vec<_> = self.strays.iter().filter(is_weight_file).cloned().collect();
        if self.strays.contains(CONFIG) {
            let is_model =
                |name: &String| !name.starts_with("adapter_") && TensorFile::open(&folder.path.join(name)).is_ok();
            others
                .extend(folder.entries()?.into_iter().filter(|name| name.ends_with(".safetensors") && is_model(name)));
        }
        let foreign = others.iter().find(|name| !holds_codes(&folder.path.join(name)));
        match foreign.or_else(|| own.into_par_iter().find_first(|name| !is_ours(name))) {
            Some(name) => Err(Error::folder(
                &folder.path,
                format!(
                    "holds an unquantized checkpoint that narrowcast did not write ({name}), and that is never \
                     replaced. If SOURCE and OUT are not swapped, choose another folder"
                ),
            )),
            None => Ok(()),
        }
    }

    /// What has to happen for a checkpoint of these files to take its place.
    pub fn replacement(&self, folder: &Folder, new_files: &BTreeSet<String>) -> Replacement {
        // A file or a link that has the name of a new file's folder is in its way too.
        let obstacle = |name: &str| {
            let is_no_folder = |name: &&str| folder.path.join(name).symlink_metadata().is_ok_and(|file| !file.is_dir());
            let mut folders = name.match_indices('/').map(|(end, _)| &name[..end]);
            folders.find(is_no_folder).or(Some(name).filter(|name| folder.has(name))).map(str::to_owned)
        };
        let obstacles = new_files.iter().chain(&self.strays).filter_map(|name| obstacle(name));
        let displaced = obstacles.filter(|name| !self.own.contains_key(name));
        Replacement {
            removed: self.own.keys().cloned().collect(),
            renamed: displaced.map(|name| (name.clone(), spare_name(folder, &name))).collect(),
        }
    }
}

/// A name for a file that no loader reads, and that nothing in the folder has.
pub(super) fn spare_name(folder: &Folder, name: &str) -> String {
    let numbered = (2..).map(|number| format!("{name}.replaced-{number}"));
    let mut names = [format!("{name}.replaced")].into_iter().chain(numbered);
    names.find(|name| !folder.has(name)).expect("there is no end to the names")
}

pub(crate) fn read_json(path: &Path) -> Option<Value> {
    json::parse(&std::fs::read(path).ok()?).ok()
}

fn indexed_shards(folder: &Folder) -> BTreeSet<String> {
    let index = read_json(&folder.path.join(INDEX)).unwrap_or_default();
    let files = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    files.filter_map(|file| Some(file.as_str()?.trim_start_matches("./").to_owned())).collect()
}

/// Whether a file has quantized weights, in any tool's format.
pub(crate) fn holds_codes(path: &Path) -> bool {
    let is_codes = |tensor: &Tensor| {
        let is_packed = matches!(tensor.dtype, Dtype::I32 | Dtype::U32) || tensor.dtype.bitsize() <= 8;
        // Masks and positions are integers too.
        is_packed && ["weight", "_proj", "w13", "w2"].iter().any(|word| tensor.name.contains(word))
    };
    TensorFile::open(path).is_ok_and(|file| file.tensors.values().any(is_codes))
}
