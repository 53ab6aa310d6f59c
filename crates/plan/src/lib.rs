//! From a recipe and a model's headers to every tensor of the output, with its place.
//!
//! [`Plan::new`] goes in four steps. `assign` gives each weight a format; `engine` judges each
//! [`Spelling`] of those formats and the best is taken; `spelling` writes the config; `layout` cuts
//! the shards. Every refusal that can be foreseen happens here, and no tensor data is read.
//! Before it, [`adapt`] adds or drops the few tensors that depend on the engines.

mod adapt;
mod assign;
mod audit;
mod engine;
mod error;
mod launch;
mod layout;
mod notes;
mod outline;
mod placement;
mod plan;
mod profile;
mod recipe;
mod remarks;
mod repack;
mod spelling;
pub mod toml_file;
mod words;

pub use adapt::adapt;
pub use assign::Action;
pub use engine::{ENGINES, Engine, Parallel, Status, VOCAB_PADDING, Verdict, verdict_on_grouped};
pub use error::Error;
pub use launch::Launch;
pub use layout::{Cut, Item, OutputShard, OutputTensor};
pub use notes::{Fallback, Notes};
pub use outline::{Judgement, Outline};
pub use placement::{Balance, Placement};
pub use plan::Plan;
pub use recipe::{Layout, Method, Recipe, Rule, Scales, Scheme, anchor_recipe, read_recipe};
pub use spelling::Spelling;
pub use words::UnknownWord;
