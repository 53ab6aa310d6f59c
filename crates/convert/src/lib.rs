//! The `convert` and `inspect` jobs: open a folder or a Hub id, plan, write, and report.

mod convert;
mod error;
mod inspect;
mod report;
mod resources;
mod serve;
mod source;
mod tally;

pub use convert::{ConvertOptions, Progress, convert};
pub use error::Error;
pub use inspect::{DtypeSummary, InspectReport, inspect};
pub use report::{ConvertReport, EngineReport, Outcome, SkippedFile};
pub use resources::{Device, Resources};
pub use tally::RoleSummary;
