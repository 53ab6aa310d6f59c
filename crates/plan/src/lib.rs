//! From a recipe and a model's headers to every tensor of the output, with its place.
//!
//! [`Plan::new`] goes in four steps. `assign` gives each weight a format. `choose` takes the convention that suits the
//! engines best. `declare` writes the config, and `layout` cuts the shards. Every refusal that can be foreseen happens
//! here, and no tensor data is read. Before it, [`adapt`] adds or drops the few tensors that depend on the engines.
//!
//! ```no_run
//! # fn bytes_in_mxfp4(mut model: narrowcast_weights::Model) -> Result<u64, narrowcast_plan::Error> {
//! use narrowcast_plan::{Plan, Recipe, Scheme, adapt};
//!
//! let mut recipe = Recipe::default();
//! recipe.scheme = Some(Scheme::Mxfp4);
//! let notes = adapt(&mut model, &recipe);
//! Ok(Plan::new(&model, &recipe, notes)?.weight_bytes())
//! # }
//! ```

mod adapt;
mod assign;
mod choose;
mod conversion;
mod declare;
mod error;
mod group_size;
mod layout;
mod notes;
mod placement;
mod plan;
mod recipe;
mod remarks;
mod repack;

pub use adapt::adapt;
pub use assign::Action;
pub use choose::planned_outline;
pub use conversion::planned_actions;
pub use error::Error;
pub use layout::item::{Cut, Item, OutputShard, OutputTensor};
pub use notes::{Fallback, Notes};
pub use placement::{Balance, Placement};
pub use plan::Plan;
pub use recipe::choices::{Layout, Method, Scales, Scheme};
pub use recipe::mix::MixedData;
pub use recipe::{Recipe, Rule, anchor_recipe, read_recipe};
