//! From a user's data file, or the built-in text, to sequences of token ids.
//!
//! A [`Reader`] serves one model, and loads its tokenizer and chat template only when the data needs
//! them. A template runs in a sandbox with bounded fuel; no other code of a checkpoint runs.

mod builtin;
mod chat;
mod data;
mod python_json;
mod reader;
mod record;
mod template;
mod tiktoken;
mod tokenizer;

pub use narrowcast_checkpoint::Error;
pub use reader::{MAX_SEQUENCES, MAX_TOKENS, Reader, Sample, Selection};
pub use tokenizer::same_files;
