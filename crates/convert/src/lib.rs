//! The `convert`, `repack` and `inspect` jobs: open a folder or a Hub id, plan, write, and report.

mod calibrated;
mod convert;
mod error;
mod inspect;
mod repack;
mod report;
mod tally;
mod watcher;
mod writing;

pub use convert::{ConvertOptions, convert, convert_candidate};
pub use error::Error;
pub use inspect::{DtypeSummary, InspectReport, inspect};
pub use repack::{RepackOptions, repack};
pub use report::{ConvertReport, EngineReport, Outcome, PartReport, SkippedFile};
pub use tally::RoleSummary;
pub use watcher::Progress;
