//! The `capacity` job. It reads a config and headers, and no weights.
//!
//! `sizes` counts the whole model, and `caches` its KV cache. `setup` asks `narrowcast-engines` about one split over
//! one kind of GPU, `throughput` bounds its decoding speed, `service` estimates the requests that it completes, and
//! `search` ranks the splits by those. `docs/capacity.md` gives the
//! conventions and the evidence.

mod caches;
mod options;
mod report;
mod run;
mod search;
mod service;
mod setup;
mod sizes;
mod subject;
mod throughput;

pub use options::CapacityOptions;
pub use report::{CacheSize, CapacityReport, DecodeBounds, GroupSize, SchemeSize, Setup};
pub(crate) use run::{capacity, of_conversion, setup_of_recipe};
