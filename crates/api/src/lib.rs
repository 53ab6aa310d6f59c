//! One function for each command, with typed options and reports. This is the whole public surface:
//! the root package re-exports it, and nothing else of the inner crates.

mod error;

use std::path::Path;

pub use error::{Error, ErrorKind};
pub use narrowcast_convert::{
    ConvertOptions, ConvertReport, Device, DtypeSummary, EngineReport, InspectReport, Outcome, Progress, Resources,
    RoleSummary, SkippedFile,
};
pub use narrowcast_execute::{FileRecord, Manifest, SourceRecord, TensorRecord};
pub use narrowcast_plan::{Engine, Fallback, Recipe, Rule, Scales, Scheme, Status, UnknownWord, Verdict};

/// Converts a checkpoint, or continues a conversion that was interrupted.
pub fn convert(options: &ConvertOptions) -> Result<ConvertReport, Error> {
    convert_with_progress(options, |_| {})
}

/// [`convert`], with a function that is called often and from several threads.
pub fn convert_with_progress(
    options: &ConvertOptions,
    progress: impl Fn(Progress) + Sync,
) -> Result<ConvertReport, Error> {
    narrowcast_convert::convert(options, &progress).map_err(Error::new)
}

/// Describes a folder or a Hub id from its config and headers.
pub fn inspect(model: impl AsRef<Path>) -> Result<InspectReport, Error> {
    narrowcast_convert::inspect(model.as_ref()).map_err(Error::new)
}

/// Reads a TOML recipe.
pub fn read_recipe(path: impl AsRef<Path>) -> Result<Recipe, Error> {
    narrowcast_plan::read_recipe(path.as_ref()).map_err(|error| Error::new(error.into()))
}
