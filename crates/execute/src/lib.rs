//! Writes a plan out, safely and in bounded memory.
//!
//! [`Job::prepare`] claims the output folder and finds the shards that still lack a receipt.
//! [`Job::write`] gives each of them one owner, which writes and hashes it in order while workers
//! encode pieces ahead. The config is written last, so an unfinished folder never loads.

mod budget;
mod calibration;
mod error;
mod fingerprint;
mod folder;
mod job;
mod manifest;
mod piece;
mod receipt;
mod resume;
mod shard;
mod sink;

pub use budget::Budget;
pub use calibration::{CalibrationRecord, HeldOut};
pub use error::Error;
pub use folder::{Space, check_apart};
pub use job::{Calibrated, Job, Observer, Settings};
pub use manifest::{FileRecord, Manifest, SourceRecord, TensorRecord};
