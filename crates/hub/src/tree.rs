//! A commit's files, in the form in which `huggingface_hub` keeps them in the cache.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use narrowcast_checkpoint::AtomicFile;
use serde::{Deserialize, Serialize};

use crate::RemoteFile;
use crate::hash::is_file_hash;
use crate::id::is_relative;

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct Tree {
    format_version: u32,
    files: BTreeMap<String, TreeEntry>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TreeEntry {
    pub size: u64,
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl TreeEntry {
    /// The hash of its content.
    pub fn hash(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }

    /// Its name and its hash become paths in the cache.
    pub fn is_safe(&self, name: &str) -> bool {
        is_relative(name) && is_file_hash(self.hash())
    }
}

impl Tree {
    pub fn new(files: BTreeMap<String, TreeEntry>) -> Self {
        Self { format_version: FORMAT_VERSION, files }
    }

    /// `None` if it was never saved, or cannot be used.
    pub fn load(path: &Path) -> Option<Self> {
        let tree: Self = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
        let is_sound =
            tree.format_version == FORMAT_VERSION && tree.files.iter().all(|(name, file)| file.is_safe(name));
        is_sound.then_some(tree)
    }

    /// It only serves for when the Hub is down, so a cache that cannot be written is no error.
    pub fn save(&self, path: &Path) {
        if !path.exists() {
            AtomicFile::write(path, serde_json::json!(self).to_string().as_bytes()).ok();
        }
    }

    pub fn files(&self) -> BTreeMap<String, RemoteFile> {
        let listed = |entry: &TreeEntry| RemoteFile { size: entry.size, hash: entry.hash().to_owned() };
        self.files.iter().map(|(name, entry)| (name.clone(), listed(entry))).collect()
    }
}
