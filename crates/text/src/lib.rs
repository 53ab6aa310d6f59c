//! From a user's data file, or the built-in text, to sequences of token ids.
//!
//! A [`Reader`] serves one model. It reads as much of the data as a [`Selection`] asks for, and returns a [`Sample`]
//! of sequences. The data is plain text, or records that hold text, a chat or token ids. The model's tokenizer and chat
//! template are loaded only when the data needs them. A template runs in a sandbox, with a limit on its instructions,
//! and no other code of a checkpoint runs. [`compare_tokenizers`] tells whether two models give the same tokens.
//!
//! ```no_run
//! use std::path::Path;
//!
//! use narrowcast_checkpoint::Store;
//! use narrowcast_text::{Error, Reader, Sample, Selection};
//!
//! fn read_chats(model: &dyn Store) -> Result<Sample, Error> {
//!     let selection = Selection { sequences: Some(128), length: Some(2048) };
//!     Reader::new(Some(model)).file(Path::new("chats.jsonl"), selection)
//! }
//! ```

mod builtin;
mod chat;
mod compare;
mod data;
mod files;
mod python_json;
mod reader;
mod record;
mod repeats;
mod sample;
mod template;
mod tiktoken;
mod tokenizer;
mod turns;

pub use compare::{Differences, compare_tokenizers};
pub use files::{has_template, is_template_file, is_tokenizer_file, is_vocabulary_file, last_added_token};
pub use narrowcast_checkpoint::Error;
pub use reader::Reader;
pub use repeats::{first_occurrences, occurs_in};
pub use sample::{MAX_SEQUENCES, MAX_TOKENS, Sample, Selection, Turn};
