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

pub use names::{is_legal, is_read_by_loaders, is_weights};
use serde_json::Value;

use self::include::Include;
use crate::store::refuse_lfs_pointer;
use crate::{CARD, CONFIG, Checkpoint, Error, FAILED, GROUPED, INDEX, Store, json, local_paths, read_whole};

const LFS_POINTER_SIZES: Range<u64> = 100..200;
/// transformers runs this in place of its own `generate`.
const CUSTOM_GENERATE: [&str; 2] = ["custom_generate/generate.py", "custom_generate/requirements.txt"];
const LINK_OUTSIDE: &str = "a link that leads out of the source";

/// A file of the source that is left out of the output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    /// Its name in the source.
    pub file: String,
    /// Why it is left out.
    pub reason: &'static str,
}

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
        let patterns: Result<Vec<_>, _> = include.iter().map(|text| Include::new(text)).collect();
        let patterns = patterns.map_err(ChoiceError::Include)?;
        let shards: BTreeSet<&str> = checkpoint.shards.iter().map(|shard| shard.file.as_str()).collect();
        let is_other =
            |file: &&String| ![CONFIG, INDEX, GROUPED].contains(&file.as_str()) && !shards.contains(file.as_str());
        let others: Vec<&String> = store.files().keys().filter(is_other).collect();

        let mut choice = Choice { store, patterns: &patterns, chosen: BTreeMap::new(), outside: BTreeSet::new() };
        let mut config = checkpoint.config.clone();
        local_paths::remove_from_config(&mut config);
        let mut wanted = references::in_settings(&config.into());
        wanted.extend(others.iter().filter(|file| is_wanted_by_name(file)).map(|&file| file.clone()));
        for pattern in &patterns {
            let matches = others.iter().filter(|file| pattern.matches(file) && reason_to_bar(file).is_none());
            let before = wanted.len();
            wanted.extend(matches.map(|&file| file.clone()));
            if wanted.len() == before {
                return Err(ChoiceError::Include(format!(
                    "--include {:?} matches no file of {} that can be copied. `narrowcast inspect` lists its files",
                    pattern.text,
                    store.name()
                )));
            }
        }
        while let Some(file) = wanted.pop() {
            if others.binary_search(&&file).is_ok() && reason_to_bar(&file).is_none() {
                wanted.extend(choice.take(file)?);
            }
        }
        Ok(choice.into_companions(&others))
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

fn is_wanted_by_name(file: &str) -> bool {
    names::is_settings(file)
        || names::is_tokenizer(file)
        || is_legal(file)
        || is_card(file)
        || file == FAILED
        || CUSTOM_GENERATE.contains(&file)
}

/// A model card carries terms and attributions. An output of ours keeps its source's under a second name.
fn is_card(file: &str) -> bool {
    let numbered = file.strip_prefix("README.source-").and_then(|rest| rest.strip_suffix(".md"));
    file.eq_ignore_ascii_case(CARD) || file == "README.source.md" || numbered.is_some_and(|n| n.parse::<u32>().is_ok())
}

/// Why not even `--include` copies a file: beside the new weights, it would mislead a loader.
fn reason_to_bar(file: &str) -> Option<&'static str> {
    if is_weights(file) || (!file.contains('/') && file.ends_with(".safetensors")) {
        Some("weights that the index does not name")
    } else {
        names::describes_weights(file).then_some("describes the source's weights")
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
    fn take(&mut self, file: String) -> Result<Vec<String>, Error> {
        let store = self.store;
        if self.chosen.contains_key(&file) {
            return Ok(Vec::new());
        }
        if store.leads_outside(&file) && !self.patterns.iter().any(|pattern| pattern.names(&file)) {
            self.outside.insert(file);
            return Ok(Vec::new());
        }
        let mut rewritten = None;
        let mut referred = Vec::new();
        if file.ends_with(".py") {
            referred = references::in_code(&file, &String::from_utf8_lossy(&read_whole(store, &file)?));
        } else if is_card(&file) {
            let bytes = read_whole(store, &file)?;
            let text = String::from_utf8_lossy(&bytes);
            rewritten = Some(local_paths::remove_from_text(&text).into_owned()).filter(|cleaned| *cleaned != text);
        } else if names::is_settings(&file) || file.ends_with("/config.json") {
            match json::parse_for_editing(&read_whole(store, &file)?) {
                Some(Value::Object(mut settings)) => {
                    let had_paths = !local_paths::remove_from_config(&mut settings).is_empty();
                    let settings = Value::Object(settings);
                    rewritten = had_paths.then(|| json::render(&settings));
                    referred = references::in_settings(&settings);
                }
                Some(modules) => referred = references::in_modules(&modules, |file| store.files().contains_key(file)),
                None => {}
            }
        } else if LFS_POINTER_SIZES.contains(&store.files()[&file]) {
            refuse_lfs_pointer(store, &file, &store.peek(&file, 0..LFS_POINTER_SIZES.end)?)?;
        }
        self.chosen.insert(file, rewritten);
        Ok(referred)
    }

    fn into_companions(self, others: &[&String]) -> Companions {
        let reason = |file: &String| match reason_to_bar(file) {
            Some(reason) => reason,
            None if self.outside.contains(file) => LINK_OUTSIDE,
            None => "no loader reads it",
        };
        let left = others.iter().filter(|file| !self.chosen.contains_key(**file));
        let mut skipped: Vec<_> = left.map(|&file| Skipped { file: file.clone(), reason: reason(file) }).collect();
        skipped.extend_from_slice(self.store.unlisted());

        let numbered = (2..).map(|number| format!("README.source-{number}.md"));
        let card_names = ["README.source.md".to_owned()].into_iter().chain(numbered);
        let mut card_names = card_names.filter(|name| !self.chosen.contains_key(name));
        let copied = self.chosen.iter().map(|(file, rewritten)| {
            let card_name = file.eq_ignore_ascii_case(CARD).then(|| card_names.next()).flatten();
            let name_in_output = card_name.unwrap_or_else(|| file.clone());
            Companion { file: file.clone(), name_in_output, rewritten: rewritten.clone() }
        });
        Companions { copied: copied.collect(), skipped, outside: self.outside.into_iter().collect() }
    }
}
