//! The files that one name for data stands for: a file, a folder, a pattern, or some files of a repository.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use globset::GlobBuilder;
use narrowcast_checkpoint::Store;
use walkdir::{DirEntry, WalkDir};

use crate::Error;
use crate::formats::has_data_extension;

const PATTERN_SYMBOLS: [char; 4] = ['*', '?', '[', '{'];
/// The most entries that are looked at under a folder.
const MAX_ENTRIES: usize = 1_000_000;
/// What lies beside data without being any, by its name up to the first dot.
const SIDE_FILES: [&str; 6] = ["readme", "license", "dataset_info", "dataset_infos", "dataset_dict", "state"];

/// Files that are read one after another, as if they were one.
pub struct Data {
    /// As messages name it.
    pub name: String,
    /// What the user should know about the choice of files.
    pub warnings: Vec<String>,
    pub(crate) files: Vec<PathBuf>,
    /// Where the files are, unless they are paths on this machine.
    pub(crate) store: Option<Box<dyn Store>>,
    opened: Mutex<BTreeSet<PathBuf>>,
}

impl Data {
    /// A file, the data files under a folder, or the files that match a pattern. An existing path is never a pattern.
    pub fn local(path: &Path) -> Result<Self, Error> {
        let mut data = Self {
            name: path.display().to_string(),
            warnings: Vec::new(),
            files: Vec::new(),
            store: None,
            opened: Mutex::default(),
        };
        if path.is_dir() {
            data.add_folder(path)?;
        } else if path.symlink_metadata().is_err() && data.name.contains(PATTERN_SYMBOLS) {
            data.add_matches(path)?;
        } else {
            data.files.push(path.to_owned());
        }
        Ok(data)
    }

    /// Some files of a repository.
    pub fn in_store(name: String, store: Box<dyn Store>, files: Vec<PathBuf>) -> Self {
        Self { name, warnings: Vec::new(), files, store: Some(store), opened: Mutex::default() }
    }

    /// Its files, unless they are a repository's.
    pub fn local_files(&self) -> &[PathBuf] {
        if self.store.is_some() { &[] } else { &self.files }
    }

    /// The hashes of a repository's files.
    pub fn known_hashes(&self) -> Vec<Option<&str>> {
        let Some(store) = &self.store else { return Vec::new() };
        self.files.iter().map(|file| store.known_hash(&file.to_string_lossy())).collect()
    }

    /// The files that have been read from, in order.
    pub fn files_read(&self) -> Vec<PathBuf> {
        self.opened.lock().expect("nothing panics under this lock").iter().cloned().collect()
    }

    /// Where its files are, unless they are paths on this machine.
    pub fn store(&self) -> Option<&dyn Store> {
        self.store.as_deref()
    }

    pub(crate) fn open(&self, file: &Path) -> Result<File, Error> {
        self.opened.lock().expect("nothing panics under this lock").insert(file.to_owned());
        match &self.store {
            Some(store) => store.open(&file.to_string_lossy()),
            None => File::open(file).map_err(Error::reading(file)),
        }
    }

    /// One of its files, as messages name it.
    pub(crate) fn describe(&self, file: &Path) -> String {
        let name = file.display().to_string();
        self.store.as_ref().map_or(name.clone(), |store| store.describe(&name))
    }

    fn add_folder(&mut self, folder: &Path) -> Result<(), Error> {
        let mut files = files_under(folder, usize::MAX)?;
        files.retain(|file| !is_side_file(file));
        let (data, others): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| has_data_extension(file));
        if data.is_empty() {
            let advice = if others.iter().any(|file| file.extension().is_some_and(|ending| ending == "arrow")) {
                "Save the dataset with to_parquet"
            } else {
                "Name other files with a pattern, such as 'FOLDER/**/*.md'"
            };
            return Err(Error::invalid(&self.name, format!("holds no Parquet, JSON, CSV or .txt file. {advice}")));
        }
        if let Some(first) = others.first() {
            let count = others.len();
            self.warnings.push(format!("files that are not data are left out: {count}, such as {}", first.display()));
        }
        self.files = data;
        Ok(())
    }

    fn add_matches(&mut self, pattern: &Path) -> Result<(), Error> {
        let is_fixed = |folder: &&Path| folder.is_dir() || *folder == "";
        let root = pattern.ancestors().find(is_fixed).unwrap_or(Path::new(""));
        let rest = pattern.strip_prefix(root).expect("an ancestor is a prefix");
        let text = rest.to_string_lossy();
        let glob = GlobBuilder::new(&text).literal_separator(true).build();
        let glob = glob.map_err(|error| Error::invalid(&self.name, format!("is no file, and no pattern: {error}")))?;
        let matcher = glob.compile_matcher();
        let depth = if text.contains("**") { usize::MAX } else { rest.components().count() };
        let folder = if root == "" { Path::new(".") } else { root };
        for file in files_under(folder, depth)? {
            let relative = file.strip_prefix(folder).expect("it was found there");
            if matcher.is_match(relative) {
                self.files.push(root.join(relative));
            }
        }
        if self.files.is_empty() {
            return Err(Error::invalid(&self.name, "matches no file. Check the path"));
        }
        Ok(())
    }
}

/// In the order of their names, without hidden ones.
fn files_under(folder: &Path, depth: usize) -> Result<Vec<PathBuf>, Error> {
    let is_shown = |entry: &DirEntry| entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".");
    let entries = WalkDir::new(folder).max_depth(depth).follow_links(true).sort_by_file_name();
    let mut files = Vec::new();
    for (number, entry) in entries.into_iter().filter_entry(is_shown).enumerate() {
        if number == MAX_ENTRIES {
            let problem = format!("is over the limit of {MAX_ENTRIES} entries. Name a smaller folder");
            return Err(Error::invalid(folder.display().to_string(), problem));
        }
        let entry = entry.map_err(|error| Error::reading(folder)(error.into()))?;
        if entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

fn is_side_file(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.split('.').next().is_some_and(|stem| SIDE_FILES.contains(&stem))
}
