//! The two files that stand in for a model. `formats/logits.md` specifies both.

mod format;
mod logits;
mod output;
mod reference;
mod saved;

pub(crate) use logits::LogitsFile;
pub(crate) use output::{Output, TensorHeader};
pub(crate) use reference::Reference;
pub use saved::Saved;
