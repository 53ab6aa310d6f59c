//! From a user's data, or the built-in text, to sequences of token ids.
//!
//! [`Data`] is a list of files. `formats` reads each as plain text or as records, and `record` finds the text, the chat
//! or the token ids in a record. A [`Reader`] serves one model: it takes as much of the data as a [`Selection`] asks for,
//! through that model's `template` and `tokenizer`, and returns a [`Sample`] of sequences. Those two are loaded only when
//! the data needs them. A template runs in a sandbox, with a limit on its work, and no other code of a checkpoint runs.
//! [`compare_tokenizers`] tells whether two models give the same tokens.
//!
//! ```no_run
//! use std::path::Path;
//!
//! use narrowcast_checkpoint::Store;
//! use narrowcast_text::{Data, Error, Reader, Sample, Selection};
//!
//! fn read_chats(model: &dyn Store) -> Result<Sample, Error> {
//!     let selection = Selection { sequences: Some(128), length: Some(2048), ..Selection::default() };
//!     Reader::new(Some(model)).read(&Data::local(Path::new("chats.parquet"))?, &selection)
//! }
//! ```

mod builtin;
mod compare;
mod data;
mod files;
mod formats;
mod reader;
mod record;
mod repeats;
mod sample;
mod template;
mod tokenizer;

pub use compare::{Differences, compare_tokenizers};
pub use data::Data;
pub use files::{has_template, is_template_file, is_tokenizer_file, is_vocabulary_file, last_added_token};
pub use formats::has_data_extension;
pub use narrowcast_checkpoint::Error;
pub use reader::Reader;
pub use record::Columns;
pub use repeats::{first_occurrences, occurs_in};
pub use sample::{MAX_SEQUENCES, MAX_TOKENS, Sample, Selection, Turn, count_tokens};
