//! A model's tokenizer, from `tokenizer.json` or from `tiktoken.model`.

use std::collections::BTreeMap;

use narrowcast_arch::Family;
use narrowcast_checkpoint::{CONFIG, Store, read_json, read_whole};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::AddedToken;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use crate::Error;
use crate::tiktoken::Tiktoken;

const JSON: &str = "tokenizer.json";
const TIKTOKEN: &str = "tiktoken.model";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const SETTINGS: &str = "tokenizer_config.json";

enum Kind {
    Json(Box<tokenizers::Tokenizer>),
    Tiktoken(Box<Tiktoken>),
}

pub(crate) struct Tokenizer {
    kind: Kind,
    /// Its file, as messages name it.
    file: String,
    /// The content of `tokenizer_config.json`, filled up from `special_tokens_map.json`.
    pub settings: Map<String, Value>,
}

/// An entry of `added_tokens_decoder`.
#[derive(Deserialize)]
struct Added {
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
        [JSON, TIKTOKEN].into_iter().find(|file| store.files().contains_key(*file))
    }

    pub fn open(store: &dyn Store) -> Result<Self, Error> {
        let Some(file) = Self::file_in(store) else {
            let problem = format!(
                "has neither {JSON} nor {TIKTOKEN}, so text cannot be tokenized. Save the tokenizer there with \
                 transformers, or give a .jsonl file whose records hold `input_ids`"
            );
            return Err(Error::invalid(store.name(), problem));
        };
        let mut settings = Map::new();
        for file in [SPECIAL_TOKENS, SETTINGS].into_iter().filter(|file| store.files().contains_key(*file)) {
            settings.extend(read_json::<Map<_, _>>(store, file)?.into_iter().filter(|(_, value)| !value.is_null()));
        }
        let damaged = |file: &str, cause: String| {
            Error::invalid(store.describe(file), format!("cannot be used: {cause}. Restore the original"))
        };
        let added: BTreeMap<u32, Added> = match settings.get("added_tokens_decoder") {
            Some(added) => Deserialize::deserialize(added).map_err(|error| damaged(SETTINGS, error.to_string()))?,
            None => BTreeMap::new(),
        };
        let bytes = read_whole(store, file)?;
        let kind = if file == JSON {
            from_json(&bytes, added, plain_splitting(store, &settings))
                .map(Box::new)
                .map(Kind::Json)
                .map_err(|error| error.to_string())
        } else {
            let specials = added.into_iter().map(|(id, token)| (token.content, id));
            Tiktoken::new(&bytes, specials).map(Box::new).map(Kind::Tiktoken)
        };
        Ok(Self { kind: kind.map_err(|cause| damaged(file, cause))?, file: store.describe(file), settings })
    }

    /// With `marked`, it adds what the tokenizer puts around a text, such as a first token.
    pub fn encode(&self, text: &str, marked: bool) -> Result<Vec<u32>, Error> {
        let ids = match &self.kind {
            Kind::Json(json) => json
                .encode_fast(text, marked)
                .map(|encoded| encoded.get_ids().to_vec())
                .map_err(|error| error.to_string()),
            Kind::Tiktoken(tiktoken) => tiktoken.encode(text),
        };
        ids.map_err(|cause| {
            Error::invalid(&self.file, format!("failed on the text: {cause}. Give `input_ids` instead"))
        })
    }

    pub fn decode(&self, ids: &[u32]) -> Option<String> {
        match &self.kind {
            Kind::Json(json) => json.decode(ids, false).ok(),
            Kind::Tiktoken(tiktoken) => tiktoken.decode(ids),
        }
    }
}

/// Whether two models' tokenizers and chat templates are the same, byte for byte.
pub fn same_files(stores: [&dyn Store; 2]) -> bool {
    [JSON, TIKTOKEN, SETTINGS, SPECIAL_TOKENS].into_iter().chain(crate::template::FILES).all(|file| {
        let [first, second] =
            stores.map(|store| store.files().contains_key(file).then(|| read_whole(store, file).ok()));
        first == second
    })
}

/// In some families, transformers ignores how the file splits text if the tokenizer names GPT-2's class. The engines
/// tokenize through it.
fn plain_splitting(store: &dyn Store, settings: &Map<String, Value>) -> Option<ByteLevel> {
    let is_gpt2 = settings.get("tokenizer_class")?.as_str()?.starts_with("GPT2Tokenizer");
    let config: Value = read_json(store, store.files().get_key_value(CONFIG)?.0).ok()?;
    let adds_a_space = settings.get("add_prefix_space") == Some(&Value::Bool(true));
    let family = Family::named(config["model_type"].as_str()?)?;
    (is_gpt2 && family.follows_gpt2_tokenizer_class).then(|| ByteLevel::new(adds_a_space, true, true))
}

fn from_json(
    bytes: &[u8],
    added: BTreeMap<u32, Added>,
    splitting: Option<ByteLevel>,
) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut tokenizer: tokenizers::Tokenizer = narrowcast_checkpoint::json::parse(bytes)?;
    // A training run may have left these in the file.
    tokenizer.with_padding(None).with_truncation(None)?;
    if splitting.is_some() {
        tokenizer.with_pre_tokenizer(splitting);
    }
    // transformers adds the tokens that only the settings name, in order.
    for Added { content, lstrip, rstrip, special } in added.into_values() {
        if tokenizer.token_to_id(&content).is_none() {
            tokenizer.add_tokens([AddedToken::from(content, special).lstrip(lstrip).rstrip(rstrip)])?;
        }
    }
    Ok(tokenizer)
}
