//! The tokens that a tokenizer's side files add to it, as transformers reads them.

use std::collections::BTreeMap;

use narrowcast_checkpoint::{Store, read_json};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::{AddedToken, Tokenizer};

use super::SPECIAL_TOKEN_KEYS;
use crate::Error;
use crate::files::{ADDED_TOKENS, SETTINGS};

pub(super) const DECODER_KEY: &str = "added_tokens_decoder";
const LIST_KEYS: [&str; 2] = ["additional_special_tokens", "extra_special_tokens"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Entry {
    pub content: String,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
    special: bool,
    normalized: Option<bool>,
}

impl Entry {
    fn token(self) -> AddedToken {
        let token = AddedToken::from(self.content, self.special).single_word(self.single_word);
        token.lstrip(self.lstrip).rstrip(self.rstrip).normalized(self.normalized.unwrap_or(!self.special))
    }
}

/// Those that have an id. The older `added_tokens.json` counts only where the settings list none.
pub(super) fn numbered(store: &dyn Store, settings: &Map<String, Value>) -> Result<BTreeMap<u32, Entry>, Error> {
    if let Some(listed) = settings.get(DECODER_KEY) {
        return Deserialize::deserialize(listed).map_err(|error| {
            Error::invalid(store.describe(SETTINGS), format!("cannot be used: {error}. Restore the original"))
        });
    }
    if !store.files().contains_key(ADDED_TOKENS) {
        return Ok(BTreeMap::new());
    }
    let ids: BTreeMap<String, u32> = read_json(store, ADDED_TOKENS)?;
    Ok(ids.into_iter().map(|(content, id)| (id, Entry { content, ..Entry::default() })).collect())
}

/// Adds the numbered tokens in order, and then every special token that is still missing.
pub(super) fn add_to(
    tokenizer: &mut Tokenizer,
    numbered: BTreeMap<u32, Entry>,
    settings: &Map<String, Value>,
    resets_special_tokens: bool,
) -> tokenizers::Result<()> {
    let in_file = tokenizer.get_added_vocabulary().get_vocab().clone();
    // Only the settings' own list may change how a token of the file is matched.
    let counts = |entry: &Entry| settings.contains_key(DECODER_KEY) || !in_file.contains_key(&entry.content);
    tokenizer.add_tokens(Vec::from_iter(numbered.into_values().filter(counts).map(Entry::token)))?;

    let mut specials: Vec<&Value> = SPECIAL_TOKEN_KEYS.iter().filter_map(|key| settings.get(*key)).collect();
    for list in LIST_KEYS.iter().filter_map(|key| settings.get(*key)) {
        specials.extend(list.as_array().into_iter().flatten());
        specials.extend(list.as_object().into_iter().flat_map(Map::values));
    }
    let entry = |token: &Value| match token {
        Value::String(content) => Some(Entry { content: content.clone(), ..Entry::default() }),
        other => Entry::deserialize(other).ok(),
    };
    if resets_special_tokens {
        let plain = specials.into_iter().filter_map(entry).map(|entry| AddedToken::from(entry.content, true));
        return tokenizer.add_tokens(Vec::from_iter(plain)).map(drop);
    }
    let added = tokenizer.get_added_vocabulary().get_vocab();
    let missing = specials.into_iter().filter_map(entry).filter(|entry| !added.contains_key(&entry.content));
    let missing: Vec<_> = missing.map(|entry| Entry { special: true, ..entry }.token()).collect();
    tokenizer.add_tokens(missing).map(drop)
}
