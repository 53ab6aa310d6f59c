//! The files of a model that decide how text becomes tokens.

use narrowcast_checkpoint::{Store, is_tokenizer, read_json, read_large_json};
use serde::Deserialize;
use serde_json::Value;

use crate::Error;

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TIKTOKEN: &str = "tiktoken.model";
pub(crate) const SETTINGS: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";

/// Whether a file holds nothing but a chat template.
pub fn is_template_file(file: &str) -> bool {
    is_tokenizer(file) && file.contains("chat_template")
}

/// Whether a file is a tokenizer's vocabulary or its settings.
pub fn is_tokenizer_file(file: &str) -> bool {
    file == SETTINGS || (is_tokenizer(file) && !is_template_file(file))
}

/// Whether a file holds a tokenizer's vocabulary.
pub fn is_vocabulary_file(file: &str) -> bool {
    is_tokenizer_file(file) && ![SETTINGS, SPECIAL_TOKENS, ADDED_TOKENS].contains(&file)
}

/// Whether a model has a chat template, in any of the places for one.
pub fn has_template(store: &dyn Store) -> Result<bool, Error> {
    if store.files().keys().any(|file| is_template_file(file)) {
        return Ok(true);
    }
    Ok(store.files().contains_key(SETTINGS) && !read_json::<Value>(store, SETTINGS)?["chat_template"].is_null())
}

/// The highest id among the tokens that `tokenizer.json` adds to its vocabulary. It does not load the tokenizer.
pub fn last_added_token(store: &dyn Store) -> Result<Option<u32>, Error> {
    #[derive(Deserialize)]
    struct AddedToken {
        id: u32,
    }
    #[derive(Deserialize)]
    struct AddedTokens {
        #[serde(default)]
        added_tokens: Vec<AddedToken>,
    }
    if !store.files().contains_key(TOKENIZER) {
        return Ok(None);
    }
    let AddedTokens { added_tokens } = read_large_json(store, TOKENIZER)?;
    Ok(added_tokens.iter().map(|token| token.id).max())
}
