//! The `convert`, `repack` and `inspect` jobs: open a folder or a Hub id, plan, write, and report.

mod calibrated;
mod inspect;
mod repack;
mod report;
mod run;
mod tally;
mod watcher;
mod writing;

pub use inspect::{DtypeSummary, InspectReport, inspect};
pub use repack::{RepackOptions, repack};
pub use report::{ConvertReport, EngineReport, Outcome, PartReport, SkippedFile};
pub use run::{ConvertOptions, convert, convert_candidate};
pub use tally::RoleSummary;
pub use watcher::Progress;
