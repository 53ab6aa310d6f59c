//! Writes a plan out, safely and in bounded memory.
//!
//! [`Job::prepare`] claims the output folder and finds the shards that still lack a receipt.
//! [`Job::write`] gives each of them one owner, which writes and hashes it in order while workers
//! encode pieces ahead. The config is written last, so an unfinished folder never loads. If the folder held a
//! checkpoint, all of that happens beside it, and [`Destination::commit`] then swaps the two.

mod budget;
mod calibration;
mod closing;
mod destination;
mod error;
mod fingerprint;
mod folder;
mod job;
mod manifest;
mod parts;
mod piece;
mod receipt;
mod resume;
mod shard;
mod sink;
mod start;
mod verification;

pub use budget::Budget;
pub use calibration::{CalibrationRecord, HeldOut};
pub use closing::{Calibrated, Extras};
pub use destination::{Destination, Judged, Replacement};
pub use error::Error;
pub use folder::{Space, check_apart, foreign_entry, read_document};
pub use job::{Ended, Job, Observer, Settings};
pub use manifest::{FileRecord, Manifest, PROGRAM, SourceRecord, TensorRecord, VERSION as MANIFEST_VERSION};
pub use parts::{FinishReport, Part, finish};
pub use sink::hash_file;
pub use start::preview;
pub use verification::Verification;
