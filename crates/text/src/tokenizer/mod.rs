//! A model's tokenizer as `AutoTokenizer` builds it, from `tokenizer.json` or `tiktoken.model` and the files beside it.

mod added;
mod class;
mod tiktoken;
mod windows;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use narrowcast_checkpoint::{CONFIG, Store, read_json, read_whole};
use serde_json::{Map, Value};

use self::class::Class;
use self::tiktoken::Tiktoken;
use crate::Error;
use crate::files::{SETTINGS, SPECIAL_TOKENS, TIKTOKEN, TOKENIZER};

/// The settings that each name a special token. A template can read them as variables.
pub(crate) const SPECIAL_TOKEN_KEYS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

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
    /// See [`read_settings`].
    pub settings: Map<String, Value>,
    /// The settings that change the tokens in transformers, and are not followed here.
    pub warnings: Vec<String>,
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
        let damaged = |cause: String| {
            Error::invalid(store.describe(file), format!("cannot be used: {cause}. Restore the original"))
        };
        let added = added::numbered(store, &settings)?;
        let bytes = read_whole(store, file)?;
        let mut unfollowed = Vec::new();
        let kind = if file == TOKENIZER {
            let config = if store.files().contains_key(CONFIG) { read_json(store, CONFIG)? } else { Value::Null };
            let class = Class::chosen(&config, &settings).unwrap_or_else(|name| {
                unfollowed.push(format!("the class {name}"));
                None
            });
            if settings.get("fix_mistral_regex") == Some(&Value::Bool(true)) {
                unfollowed.push("fix_mistral_regex".into());
            }
            let tokenizer = from_json(&bytes, class, added, &settings).map_err(|error| damaged(error.to_string()))?;
            TokenizerKind::Json(Box::new(tokenizer))
        } else {
            let specials = added.into_iter().map(|(id, token)| (token.content, id));
            TokenizerKind::Tiktoken(Box::new(Tiktoken::new(&bytes, specials).map_err(damaged)?))
        };
        let warn = |setting: String| {
            let settings_file = store.describe(SETTINGS);
            format!("{settings_file} names {setting}, which is not followed: the tokens may differ from a server's")
        };
        Ok(Self { kind, file: store.describe(file), settings, warnings: unfollowed.into_iter().map(warn).collect() })
    }

    /// For a short text.
    pub fn encode(&self, text: &str, special_tokens: SpecialTokens) -> Result<Vec<u32>, Error> {
        let ids = match &self.kind {
            TokenizerKind::Json(json) => json
                .encode_fast(text, special_tokens == SpecialTokens::Add)
                .map(|encoded| encoded.get_ids().to_vec())
                .map_err(|error| error.to_string()),
            TokenizerKind::Tiktoken(tiktoken) => tiktoken.encode(text, usize::MAX),
        };
        ids.map_err(|cause| self.failed(&cause))
    }

    /// The first `wanted` tokens of a text of any size, without special tokens, from no more of it than that takes.
    pub fn encode_start(&self, text: &str, wanted: usize) -> Result<Vec<u32>, Error> {
        let ids = match &self.kind {
            TokenizerKind::Json(json) => windows::first_tokens(text, wanted, |window| {
                let encoded = json.encode(window, false).map_err(|error| error.to_string())?;
                Ok(encoded.get_ids().iter().zip(encoded.get_offsets()).map(|(&id, &(start, _))| (id, start)).collect())
            }),
            TokenizerKind::Tiktoken(tiktoken) => tiktoken.encode(text, wanted),
        };
        ids.map_err(|cause| self.failed(&cause))
    }

    fn failed(&self, cause: &str) -> Error {
        Error::invalid(&self.file, format!("failed on the text: {cause}. Give `input_ids` instead"))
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

/// The older `special_tokens_map.json` wins over `tokenizer_config.json`, unless that lists the added tokens itself.
pub(crate) fn read_settings(store: &dyn Store) -> Result<Map<String, Value>, Error> {
    let read = |file: &str| {
        let mut entries: Map<_, _> =
            if store.files().contains_key(file) { read_json(store, file)? } else { Map::new() };
        entries.retain(|_, value| !value.is_null());
        Ok::<_, Error>(entries)
    };
    let mut settings = read(SETTINGS)?;
    if !settings.contains_key(added::DECODER_KEY) {
        settings.extend(read(SPECIAL_TOKENS)?);
    }
    Ok(settings)
}

fn from_json(
    bytes: &[u8],
    class: Option<Class>,
    numbered: BTreeMap<u32, added::Entry>,
    settings: &Map<String, Value>,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut tokenizer: tokenizers::Tokenizer = narrowcast_checkpoint::json::parse(bytes)?;
    // A training run may have left these in the file.
    tokenizer.with_padding(None).with_truncation(None)?;
    let resets_special_tokens = class.as_ref().is_some_and(|class| class.resets_special_tokens);
    if let Some(class) = class {
        class.apply(&mut tokenizer)?;
    }
    added::add_to(&mut tokenizer, numbered, settings, resets_special_tokens)?;
    tokenizer.set_encode_special_tokens(settings.get("split_special_tokens") == Some(&Value::Bool(true)));
    Ok(tokenizer)
}
