//! A model's tokenizer, from `tokenizer.json` or from `tiktoken.model`.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use narrowcast_arch::Family;
use narrowcast_checkpoint::{CONFIG, Store, read_json, read_whole};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::Error;
use crate::files::{SETTINGS, SPECIAL_TOKENS, TIKTOKEN, TOKENIZER};
use crate::tiktoken::Tiktoken;

/// Whether to add what the tokenizer puts around a text, such as a BOS token.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SpecialTokens {
    Add,
    Omit,
}

enum TokenizerKind {
    Json(Box<tokenizers::Tokenizer>),
    Tiktoken(Box<Tiktoken>),
}

pub(crate) struct Tokenizer {
    kind: TokenizerKind,
    /// Its file, as messages name it.
    file: String,
    /// The content of `tokenizer_config.json`, filled up from `special_tokens_map.json`.
    pub settings: Map<String, Value>,
}

/// An entry of `added_tokens_decoder`.
#[derive(Deserialize)]
struct AddedTokenEntry {
    content: String,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
    #[serde(default)]
    special: bool,
}

impl Tokenizer {
    /// The file that it would be read from.
    pub fn file_in(store: &dyn Store) -> Option<&'static str> {
        [TOKENIZER, TIKTOKEN].into_iter().find(|file| store.files().contains_key(*file))
    }

    pub fn open(store: &dyn Store) -> Result<Self, Error> {
        let Some(file) = Self::file_in(store) else {
            let problem = format!(
                "has neither {TOKENIZER} nor {TIKTOKEN}, so text cannot be tokenized. Save the tokenizer there with \
                 transformers, or give a .jsonl file whose records hold `input_ids`"
            );
            return Err(Error::invalid(store.name(), problem));
        };
        let settings = read_settings(store)?;
        let damaged = |file: &str, cause: String| {
            Error::invalid(store.describe(file), format!("cannot be used: {cause}. Restore the original"))
        };
        let added: BTreeMap<u32, AddedTokenEntry> = match settings.get("added_tokens_decoder") {
            Some(added) => Deserialize::deserialize(added).map_err(|error| damaged(SETTINGS, error.to_string()))?,
            None => BTreeMap::new(),
        };
        let bytes = read_whole(store, file)?;
        let kind = if file == TOKENIZER {
            let pre_tokenizer = pre_tokenizer_of_class(store, &settings);
            let tokenizer =
                from_json(&bytes, added, pre_tokenizer).map_err(|error| damaged(file, error.to_string()))?;
            TokenizerKind::Json(Box::new(tokenizer))
        } else {
            let specials = added.into_iter().map(|(id, token)| (token.content, id));
            let tokenizer = Tiktoken::new(&bytes, specials).map_err(|cause| damaged(file, cause))?;
            TokenizerKind::Tiktoken(Box::new(tokenizer))
        };
        Ok(Self { kind, file: store.describe(file), settings })
    }

    pub fn encode(&self, text: &str, special_tokens: SpecialTokens) -> Result<Vec<u32>, Error> {
        let ids = match &self.kind {
            TokenizerKind::Json(json) => json
                .encode_fast(text, special_tokens == SpecialTokens::Add)
                .map(|encoded| encoded.get_ids().to_vec())
                .map_err(|error| error.to_string()),
            TokenizerKind::Tiktoken(tiktoken) => tiktoken.encode(text),
        };
        ids.map_err(|cause| {
            Error::invalid(&self.file, format!("failed on the text: {cause}. Give `input_ids` instead"))
        })
    }

    pub fn decode(&self, ids: &[u32]) -> Option<String> {
        match &self.kind {
            TokenizerKind::Json(json) => json.decode(ids, false).ok(),
            TokenizerKind::Tiktoken(tiktoken) => tiktoken.decode(ids),
        }
    }

    /// The text without its special tokens, as a server returns it.
    pub fn decode_for_user(&self, ids: &[u32]) -> Option<String> {
        match &self.kind {
            TokenizerKind::Json(json) => json.decode(ids, true).ok(),
            TokenizerKind::Tiktoken(tiktoken) => tiktoken.decode(ids),
        }
    }

    /// Every token, by its id.
    pub fn tokens(&self) -> BTreeMap<u32, String> {
        match &self.kind {
            TokenizerKind::Json(json) => json.get_vocab(true).into_iter().map(|(token, id)| (id, token)).collect(),
            TokenizerKind::Tiktoken(tiktoken) => tiktoken.tokens(),
        }
    }

    /// The tokens that are matched whole, before the text is split.
    pub fn added_tokens(&self) -> Vec<String> {
        let TokenizerKind::Json(json) = &self.kind else { return Vec::new() };
        let by_id = BTreeMap::from_iter(json.get_added_tokens_decoder());
        by_id.into_values().map(|token| token.content).collect()
    }

    /// Tells one list of merges, or of a unigram model's scores, from another. A tiktoken file's ids are its ranks.
    pub fn rules_digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        if let TokenizerKind::Json(json) = &self.kind {
            let model = serde_json::to_value(json.get_model()).unwrap_or_default();
            for key in ["merges", "vocab"].into_iter().filter(|key| model[key].is_array()) {
                model[key].hash(&mut hasher);
            }
        }
        hasher.finish()
    }
}

/// The settings give a special token either as a string or as an object with its `content`.
pub(crate) fn token_setting<'a>(settings: &'a Map<String, Value>, key: &str) -> Option<&'a Value> {
    settings.get(key).map(|token| token.get("content").unwrap_or(token))
}

/// Where both files have a key, that of `tokenizer_config.json` wins, unless it is null.
pub(crate) fn read_settings(store: &dyn Store) -> Result<Map<String, Value>, Error> {
    let mut settings = Map::new();
    for file in [SPECIAL_TOKENS, SETTINGS] {
        if store.files().contains_key(file) {
            let entries: Map<String, Value> = read_json(store, file)?;
            settings.extend(entries.into_iter().filter(|(_, value)| !value.is_null()));
        }
    }
    Ok(settings)
}

/// In some families, transformers replaces the file's pre-tokenizer if the settings name the class `GPT2Tokenizer`.
/// The engines tokenize through transformers, so the same is done here.
fn pre_tokenizer_of_class(store: &dyn Store, settings: &Map<String, Value>) -> Option<ByteLevel> {
    let names_the_class = settings.get("tokenizer_class")?.as_str()?.starts_with("GPT2Tokenizer");
    if !store.files().contains_key(CONFIG) {
        return None;
    }
    let config: Value = read_json(store, CONFIG).ok()?;
    let family = Family::named(config["model_type"].as_str()?)?;
    let add_prefix_space = settings.get("add_prefix_space") == Some(&Value::Bool(true));
    (names_the_class && family.follows_gpt2_tokenizer_class).then(|| ByteLevel::new(add_prefix_space, true, true))
}

fn from_json(
    bytes: &[u8],
    added: BTreeMap<u32, AddedTokenEntry>,
    pre_tokenizer: Option<ByteLevel>,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut tokenizer: tokenizers::Tokenizer = narrowcast_checkpoint::json::parse(bytes)?;
    // A training run may have left these in the file.
    tokenizer.with_padding(None).with_truncation(None)?;
    if pre_tokenizer.is_some() {
        tokenizer.with_pre_tokenizer(pre_tokenizer);
    }
    // transformers adds the tokens that only the settings name, in order.
    for AddedTokenEntry { content, lstrip, rstrip, special } in added.into_values() {
        if tokenizer.token_to_id(&content).is_none() {
            tokenizer.add_tokens([AddedToken::from(content, special).lstrip(lstrip).rstrip(rstrip)])?;
        }
    }
    Ok(tokenizer)
}
