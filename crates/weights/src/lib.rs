//! A checkpoint's logical tensors, whatever their spelling on disk.
//!
//! [`Model::open`] pairs codes with their scales, undoes renamings, splits stacked experts, and holds
//! the result against the config, all from the headers. Each [`Weight`] is then read in [`Band`]s of
//! rows, as `[out, in]`, whether it is stored as BF16, F16, F32, FP8 or MXFP4. A [`Revision`] gives other
//! values for some of them, as calibration does.

mod band;
mod bare;
mod declared;
mod error;
mod form;
mod kv_scales;
mod model;
mod names;
mod pairing;
mod stash;
mod tied_head;
mod verbatim;
mod weight;

pub use band::{Band, Scratch};
pub use error::Error;
pub use form::Bytes;
pub use kv_scales::KvScaleName;
pub use model::{Dropped, Model};
pub use narrowcast_checkpoint::element_of;
pub use stash::{Revised, Revision, Stash, digest_of};
pub use weight::{Codes, Quantized, Weight};
