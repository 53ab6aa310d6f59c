//! The files of a local folder. People train in these folders, so they hold anything, and what cannot be
//! listed is noted instead of being an error.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use walkdir::WalkDir;

use crate::{ADAPTER_CONFIG, CONFIG, Error, GROUPED, Skipped, Stamp};

/// The most entries at the top of a folder, and under each of its subfolders.
const MAX_ENTRIES: usize = 100_000;

/// What a folder held at one moment.
#[derive(Default)]
pub struct Listing {
    /// Each file by its `/`-separated name. A broken link has the default stamp, and is an error only once it is read.
    pub files: BTreeMap<String, Stamp>,
    /// The entries that are not in `files`, such as hidden folders.
    pub unlisted: Vec<Skipped>,
}

impl Listing {
    /// Links are followed, and hidden folders are not entered.
    pub fn of(root: &Path) -> Result<Self, Error> {
        let name = root.display().to_string();
        if !root.metadata().map_err(Error::reading(root))?.is_dir() {
            let advice = match root.extension().and_then(|ending| ending.to_str()) {
                Some("gguf") => "GGUF cannot be converted: pass the folder of the original safetensors model",
                _ => "Pass the folder that holds config.json and the safetensors shards",
            };
            return Err(Error::invalid(name, format!("is a file, not a folder. {advice}")));
        }
        // Without a config this is no checkpoint, and its top level is enough to say what it is.
        let has_config = [CONFIG, GROUPED, ADAPTER_CONFIG].iter().any(|file| root.join(file).exists());
        let mut listing = Self::default();
        for (count, entry) in fs::read_dir(root).map_err(Error::reading(root))?.enumerate() {
            if count == MAX_ENTRIES {
                return Err(Error::invalid(name, format!("holds over {count} files. Give the model its own folder")));
            }
            let path = entry.map_err(Error::reading(root))?.path();
            if !path.is_dir() {
                listing.add_file(root, &path);
            } else if has_config {
                listing.add_subfolder(root, &path);
            }
        }
        listing.unlisted.sort_by(|left, right| left.file.cmp(&right.file));
        Ok(listing)
    }

    fn add_subfolder(&mut self, root: &Path, folder: &Path) {
        if is_hidden(folder) {
            return self.skip(root, folder, "a hidden folder");
        }
        if leads_back_to(root, folder) {
            return self.skip(root, folder, "a link that leads in a circle");
        }
        let walk = WalkDir::new(folder).follow_links(true).into_iter();
        let walk = walk.filter_entry(|entry| !(entry.file_type().is_dir() && is_hidden(entry.path())));
        let entries: Vec<_> = walk.take(MAX_ENTRIES + 1).collect();
        if entries.len() > MAX_ENTRIES {
            return self.skip(root, folder, "holds too many files to list");
        }
        for entry in entries {
            let path = match &entry {
                Ok(entry) if entry.file_type().is_dir() => continue,
                Ok(entry) => entry.path(),
                Err(error) => error.path().unwrap_or(folder),
            };
            self.add_file(root, path);
        }
    }

    fn add_file(&mut self, root: &Path, path: &Path) {
        let Some(name) = path.strip_prefix(root).ok().and_then(Path::to_str) else {
            return self.skip(root, path, "its name is not UTF-8");
        };
        let stamp = match path.metadata() {
            Ok(file) if file.is_file() => Stamp::of(&file),
            Err(_) if path.is_symlink() => Stamp::default(),
            _ => return self.skip(root, path, "cannot be read as a file"),
        };
        self.files.insert(name.to_owned(), stamp);
    }

    fn skip(&mut self, root: &Path, path: &Path, reason: &'static str) {
        let name = path.strip_prefix(root).unwrap_or(path).display();
        let file = if path.is_dir() { format!("{name}/") } else { name.to_string() };
        self.unlisted.push(Skipped { file, reason });
    }
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

/// Whether `folder` is a link to `root` or to a folder above it.
fn leads_back_to(root: &Path, folder: &Path) -> bool {
    match (root.canonicalize(), folder.canonicalize()) {
        (Ok(real_root), Ok(target)) => real_root.starts_with(target),
        _ => false,
    }
}
