//! A checkpoint's logical tensors, whatever their spelling on disk.
//!
//! [`Model::open`] pairs codes with their scales, undoes renamings, splits stacked experts, and holds
//! the result against the config, all from the headers. Each [`Weight`] is then read in [`Band`]s of
//! rows, as `[out, in]`, whether it is stored as BF16, F16, F32, FP8 or MXFP4.

mod band;
mod declared;
mod error;
mod model;
mod names;
mod pairing;
mod weight;

pub use band::{Band, Scratch};
pub use error::Error;
pub use model::{Dropped, Model};
pub use weight::{Codes, Quantized, Weight, element_of};
