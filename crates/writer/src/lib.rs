//! Writes a plan out as a checkpoint, within a memory budget, so that a kill at any moment loses no finished work.
//!
//! A [`Destination`] is the output folder. [`Job::prepare`] locks it and finds the shards that still lack a receipt, the
//! record that a shard was written whole. [`Job::write`] gives each of them a thread, which hashes it in order while
//! workers encode pieces ahead; a [`Budget`] says how many shards and pieces are in progress. [`Job::finish`] writes the
//! [`Manifest`] and, last of all, the config, so an unfinished folder never loads. If the folder held a checkpoint, all
//! of that happens in a hidden folder beside it, and [`Destination::commit`] then swaps the two. A conversion can also
//! be spread over machines: each writes one [`Part`], and [`finish()`] joins them.
//!
//! ```no_run
//! use std::path::Path;
//!
//! use narrowcast_plan::Plan;
//! use narrowcast_writer::{Destination, Ended, Error, Extras, Job, Observer, Settings};
//!
//! fn convert(plan: &Plan, settings: Settings, extras: Extras, observer: &dyn Observer) -> Result<(), Error> {
//!     let mut destination = Destination::new(Path::new("model-fp8"));
//!     let mut job = Job::prepare(plan, "model".to_owned(), None, &mut destination, settings)?;
//!     if !job.is_finished() {
//!         job.begin()?;
//!         job.write(job.pending().len(), None, observer)?;
//!     }
//!     if let Ended::Whole(mut manifest) = job.finish(Some(extras))? {
//!         destination.commit(&mut manifest)?;
//!     }
//!     Ok(())
//! }
//! ```

mod budget;
mod calibration;
mod card;
mod closing;
mod destination;
mod error;
mod fingerprint;
mod folder;
mod identity;
mod job;
mod manifest;
mod observer;
mod parts;
mod piece;
mod probe;
mod provenance;
mod queue;
mod receipt;
mod resume;
mod settings;
mod shard;
mod sink;
mod start;
mod statement;
mod verification;

pub use budget::Budget;
pub use calibration::{CalibrationRecord, HeldOut};
pub use card::{Card, CardRecord};
pub use closing::{Calibrated, Extras};
pub use destination::{Destination, Recording, Replacement, Submission};
pub use error::Error;
pub use fingerprint::of_source as source_fingerprint;
pub use folder::{Sources, Space, check_apart, foreign_entry, read_document};
pub use job::{Ended, Job};
pub use manifest::{FileRecord, Manifest, PROGRAM, TensorRecord, VERSION as MANIFEST_VERSION};
pub use observer::Observer;
pub use parts::{FinishReport, Part, finish};
pub use provenance::{Ancestor, Provenance, SourceRecord};
pub use settings::Settings;
pub use sink::hash_file;
pub use start::preview;
pub use statement::is_statement_of;
pub use verification::Verification;
