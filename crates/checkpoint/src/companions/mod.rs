//! The files that travel with the weights.
//!
//! People upload an output as it is, and a source is often a training run's folder. So a file is copied only if a
//! loader reads it, if it is a licence or a notice, or if the user asks for it. `names` has the fixed names,
//! `references` finds those that settings and code give, and `include` has the user's.

mod include;
mod names;
mod references;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde_json::Value;

use self::include::Include;
pub use self::names::{is_legal, is_read_by_loaders, is_tokenizer, is_weights};
use crate::store::read_settings;
use crate::store::refuse_lfs_pointer;
use crate::{
    CARD, CONFIG, Checkpoint, Error, FAILED, GROUPED, INDEX, SHARDED, SOURCE_CARD, Skipped, Store, json, local_paths,
    read_whole,
};

/// Only a file of about a git-lfs pointer's size is checked for being one.
const LFS_POINTER_SIZES: Range<u64> = 100..200;
/// transformers runs this in place of its own `generate`.
const CUSTOM_GENERATE: [&str; 2] = ["custom_generate/generate.py", "custom_generate/requirements.txt"];

/// A file of the source that is copied.
#[derive(Clone, Debug)]
pub struct Companion {
    /// Its name in the source.
    pub file: String,
    /// Its name in the output, which has a model card of its own.
    pub name_in_output: String,
    /// Its text without local paths, if it had any. Otherwise it is copied byte for byte.
    pub rewritten: Option<String>,
}

/// What becomes of each file of a source but its config, index and shards.
#[derive(Clone, Debug, Default)]
pub struct Companions {
    /// The files to copy, by name.
    pub copied: Vec<Companion>,
    /// All others.
    pub skipped: Vec<Skipped>,
    /// The files that would be copied if they were not links out of the source.
    pub outside: Vec<String>,
}

/// Why no choice could be made.
#[derive(Debug, thiserror::Error)]
pub enum ChoiceError {
    /// A pattern is wrong.
    #[error("{0}")]
    Include(String),
    /// A file that is to be copied cannot be read.
    #[error(transparent)]
    File(#[from] Error),
}

impl Companions {
    /// Reads the settings and the code that are copied, and no file that is not.
    pub fn choose(checkpoint: &Checkpoint, include: &[String]) -> Result<Self, ChoiceError> {
        let store = checkpoint.store;
        let patterns: Vec<Include> =
            include.iter().map(|text| Include::new(text)).collect::<Result<_, _>>().map_err(ChoiceError::Include)?;
        let candidates = candidates_in(checkpoint);

        let mut config = checkpoint.config.clone();
        local_paths::remove_from_config(&mut config);
        let mut wanted = references::in_settings(&config.into());
        wanted.extend(candidates.iter().filter(|file| is_wanted_by_name(file)).cloned());
        for pattern in &patterns {
            wanted.extend(included_by(pattern, &candidates, store)?);
        }

        let mut choice = Choice { store, patterns: &patterns, chosen: BTreeMap::new(), outside: BTreeSet::new() };
        while let Some(file) = wanted.pop() {
            if candidates.contains(&file) && reason_to_bar(&file).is_none() {
                let referenced = choice.add(file)?;
                wanted.extend(referenced);
            }
        }
        Ok(choice.into_companions(&candidates))
    }

    /// The companion that the source has under this name.
    pub fn find(&self, file: &str) -> Option<&Companion> {
        self.copied.iter().find(|companion| companion.file == file)
    }

    /// Copies one of the source's records after all, for an output of which it is still true.
    pub fn keep(&mut self, file: &str) {
        if let Some(place) = self.skipped.iter().position(|skipped| skipped.file == file) {
            let file = self.skipped.remove(place).file;
            self.copied.push(Companion { name_in_output: file.clone(), file, rewritten: None });
        }
    }
}

/// Every file of the source but its config, index and shards.
fn candidates_in(checkpoint: &Checkpoint) -> BTreeSet<String> {
    let mut excluded = BTreeSet::from([CONFIG, INDEX, GROUPED, SHARDED]);
    excluded.extend(checkpoint.shards.iter().map(|shard| shard.file.as_str()));
    excluded.extend(checkpoint.store.adapters().iter().map(|adapter| adapter.config.as_str()));
    checkpoint.store.files().keys().filter(|file| !excluded.contains(file.as_str())).cloned().collect()
}

/// The files that an `--include` pattern selects, of which there must be at least one.
fn included_by(
    pattern: &Include,
    candidates: &BTreeSet<String>,
    store: &dyn Store,
) -> Result<Vec<String>, ChoiceError> {
    let files: Vec<String> =
        candidates.iter().filter(|file| pattern.matches(file) && reason_to_bar(file).is_none()).cloned().collect();
    if files.is_empty() {
        return Err(ChoiceError::Include(format!(
            "--include {:?} matches no file of {} that can be copied. `narrowcast inspect` lists its files",
            pattern.text,
            store.name()
        )));
    }
    Ok(files)
}

fn is_wanted_by_name(file: &str) -> bool {
    names::is_settings(file)
        || is_tokenizer(file)
        || is_legal(file)
        || is_card(file)
        || file == FAILED
        || CUSTOM_GENERATE.contains(&file)
}

/// A model card carries terms and attributions. An output of ours keeps its source's under a second name.
fn is_card(file: &str) -> bool {
    let numbered = file.strip_prefix("README.source-").and_then(|rest| rest.strip_suffix(".md"));
    file.eq_ignore_ascii_case(CARD) || file == SOURCE_CARD || numbered.is_some_and(|n| n.parse::<u32>().is_ok())
}

/// Why not even `--include` copies a file: beside the new weights, it would mislead a loader.
fn reason_to_bar(file: &str) -> Option<&'static str> {
    if is_weights(file) || (!file.contains('/') && file.ends_with(".safetensors")) {
        Some("weights that the index does not name")
    } else if names::describes_weights(file) {
        Some("describes the source's weights")
    } else {
        None
    }
}

/// A choice in progress.
struct Choice<'a> {
    store: &'a dyn Store,
    patterns: &'a [Include<'a>],
    /// Each file to copy, with its rewritten text.
    chosen: BTreeMap<String, Option<String>>,
    outside: BTreeSet<String>,
}

impl Choice<'_> {
    /// Adds a file, and gives those that it refers to.
    fn add(&mut self, file: String) -> Result<Vec<String>, Error> {
        if self.chosen.contains_key(&file) {
            return Ok(Vec::new());
        }
        if self.store.leads_outside(&file) && !self.patterns.iter().any(|pattern| pattern.names(&file)) {
            self.outside.insert(file);
            return Ok(Vec::new());
        }
        let Scan { rewritten, referenced } = scan(self.store, &file)?;
        self.chosen.insert(file, rewritten);
        Ok(referenced)
    }

    fn into_companions(self, candidates: &BTreeSet<String>) -> Companions {
        let mut skipped = Vec::new();
        for file in candidates.iter().filter(|file| !self.chosen.contains_key(*file)) {
            let reason = match reason_to_bar(file) {
                Some(reason) => reason,
                None if self.outside.contains(file) => "a link that leads out of the source",
                None => "no loader reads it",
            };
            skipped.push(Skipped { file: file.clone(), reason });
        }
        skipped.extend_from_slice(self.store.unlisted());

        // A source that is itself an output already has a card under the first of these names.
        let numbered = (2..).map(|number| format!("README.source-{number}.md"));
        let card_names = [SOURCE_CARD.to_owned()].into_iter().chain(numbered);
        let mut free_card_names = card_names.filter(|name| !self.chosen.contains_key(name));
        let mut copied = Vec::new();
        for (file, rewritten) in &self.chosen {
            let name_in_output = if file.eq_ignore_ascii_case(CARD) {
                free_card_names.next().expect("the numbered names never run out")
            } else {
                file.clone()
            };
            copied.push(Companion { file: file.clone(), name_in_output, rewritten: rewritten.clone() });
        }
        Companions { copied, skipped, outside: self.outside.into_iter().collect() }
    }
}

/// What reading a companion showed.
#[derive(Default)]
struct Scan {
    /// Its text without local paths, if it had any.
    rewritten: Option<String>,
    /// The files that it refers to.
    referenced: Vec<String>,
}

fn scan(store: &dyn Store, file: &str) -> Result<Scan, Error> {
    if file.ends_with(".py") {
        let bytes = read_whole(store, file)?;
        let referenced = references::in_code(file, &String::from_utf8_lossy(&bytes));
        return Ok(Scan { rewritten: None, referenced });
    }
    if is_card(file) {
        let bytes = read_whole(store, file)?;
        let text = String::from_utf8_lossy(&bytes);
        let cleaned = local_paths::remove_from_text(&text);
        let rewritten = (cleaned != text).then(|| cleaned.into_owned());
        return Ok(Scan { rewritten, referenced: Vec::new() });
    }
    if names::is_settings(file) || file.ends_with("/config.json") {
        return Ok(scan_settings(store, &read_settings(store, file)?));
    }
    if LFS_POINTER_SIZES.contains(&store.files()[file]) {
        refuse_lfs_pointer(store, file, &store.peek(file, 0..LFS_POINTER_SIZES.end)?)?;
    }
    Ok(Scan::default())
}

fn scan_settings(store: &dyn Store, bytes: &[u8]) -> Scan {
    match json::parse_for_editing(bytes) {
        Some(Value::Object(mut fields)) => {
            let had_paths = !local_paths::remove_from_config(&mut fields).is_empty();
            let settings = Value::Object(fields);
            Scan {
                rewritten: had_paths.then(|| json::render(&settings)),
                referenced: references::in_settings(&settings),
            }
        }
        Some(modules) => {
            let referenced = references::in_modules(&modules, |file| store.files().contains_key(file));
            Scan { rewritten: None, referenced }
        }
        None => Scan::default(),
    }
}
