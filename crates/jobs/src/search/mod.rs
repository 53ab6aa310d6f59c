//! The `search` job. `narrowcast-search` measures and chooses. Here `budget` turns a size or some GPUs into a proposal,
//! `measurements` makes or reuses the figures, and `recipe_file` writes the result.

mod budget;
mod measurements;
mod options;
mod recipe_file;
mod report;
mod run;

pub use options::SearchOptions;
pub use report::{CurvePoint, SchemeLoss, SearchGroup, SearchReport};
pub(crate) use run::search;
