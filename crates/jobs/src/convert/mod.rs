//! The `convert`, `repack`, `place` and `inspect` jobs: open a folder or a Hub id, plan, write, and report.
//!
//! `run` takes a conversion from its options to its report, and `writing` writes its shards, through `calibrated` if
//! the model has to be run. `origin` says where the output comes from.
//! `report` has the report's types, and `reporting` fills them in.

mod calibrated;
mod inspect;
mod near_grid;
mod options;
mod origin;
mod place;
mod repack;
mod report;
mod reporting;
mod run;
mod serving;
mod tally;
mod watcher;
mod writing;

pub(crate) use calibrated::PhaseClock;
pub(crate) use inspect::inspect;
pub use inspect::{DtypeSummary, InspectReport};
pub use options::ConvertOptions;
pub(crate) use place::place;
pub use place::{PlaceOptions, PlaceReport};
pub use repack::RepackOptions;
pub(crate) use repack::repack;
pub use report::{CalibrationMemory, ConvertReport, EngineReport, Outcome, PartReport, SkippedFile};
pub(crate) use run::{convert, convert_candidate};
pub use tally::RoleSummary;
pub use watcher::Progress;
