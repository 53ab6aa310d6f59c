//! The files of a model that decide how text becomes tokens.

use narrowcast_checkpoint::{Store, read_whole};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TIKTOKEN: &str = "tiktoken.model";
pub(crate) const SETTINGS: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const TEMPLATE: &str = "chat_template.jinja";
pub(crate) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(crate) const PROCESSOR_TEMPLATE: &str = "chat_template.json";

const ALL: [&str; 7] = [TOKENIZER, TIKTOKEN, SETTINGS, SPECIAL_TOKENS, TEMPLATE, TOOL_TEMPLATE, PROCESSOR_TEMPLATE];

/// Whether two models' tokenizers and chat templates are the same, byte for byte.
pub fn same_files([first, second]: [&dyn Store; 2]) -> bool {
    let content =
        |store: &dyn Store, file: &str| store.files().contains_key(file).then(|| read_whole(store, file).ok());
    ALL.into_iter().all(|file| content(first, file) == content(second, file))
}
