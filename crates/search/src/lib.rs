//! Finds the recipe that loses least within a size.
//!
//! [`Choices`] lists the groups of matrices that engines fuse, each with the formats that the engine serves it in.
//! [`measure`] gives their [`Sensitivity`]: what each loses in each format. A [`Prediction`] says what they lose
//! together. [`Choices::best_within`] then spends a budget of bytes where it saves the most divergence, and gives a
//! [`Proposal`] that the engine serves.
//!
//! Running the model once for each group would take time in the square of its depth. Instead a fixed number of tokens is
//! shared out among the groups as `trials`, and all of those pass the model together, a layer at a time.
//!
//! ```no_run
//! use narrowcast_search::{Choices, Sensitivity};
//!
//! fn recipe_for(choices: &Choices, measured: &Sensitivity, bytes: u64) -> Option<narrowcast_plan::Recipe> {
//!     Some(choices.best_within(bytes, measured)?.recipe)
//! }
//! ```

mod allocate;
mod choices;
mod divergence;
mod measure;
mod prediction;
mod proposal;
mod rules;
mod sensitivity;
mod states;
mod trials;

pub use allocate::Point;
pub use choices::{Choice, Choices, Group};
pub use measure::{MeasurementSetup, measure};
pub use prediction::Prediction;
pub use proposal::Proposal;
pub use sensitivity::{FormatLoss, GroupSensitivity, Sensitivity};
pub use trials::TrialPlan;
