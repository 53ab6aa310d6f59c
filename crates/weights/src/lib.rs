//! A checkpoint's logical tensors, whatever [`Convention`] names and declares them on disk.
//!
//! [`Model::open`] pairs codes with their scales, undoes renamings, splits stacked experts, and holds the result against
//! the config, all from the headers. Each [`Weight`] is then read in [`Band`]s of rows, as `[out, in]`, whether it is
//! stored as floats or in any format of the codec's table. [`Overrides`] give other values for some of them, as
//! calibration does. A weight that an adapter changes has a [`Merge`], and its bands come merged. `conventions/`
//! has the one reader and the one writer of `quantization_config`.
//!
//! ```no_run
//! # fn first_rows(store: &dyn narrowcast_checkpoint::Store) -> Result<(), narrowcast_weights::Error> {
//! use narrowcast_weights::{Model, Scratch};
//!
//! let model = Model::open(store)?;
//! let band = model.band(&model.weights[0], 0..4)?;
//! let mut scratch = Scratch::default();
//! let values = band.decode(0..4, narrowcast_codec::Kernels::best(), &mut scratch);
//! # Ok(()) }
//! ```

mod adapter;
mod as_saved;
mod band;
mod config_only;
pub mod conventions;
mod drafts;
mod error;
mod form;
mod global_scales;
mod input_scales;
mod kv_scales;
mod matching;
mod model;
mod pairing;
mod rounded;
mod stacks;
mod stash;
mod tied_head;
mod unpack;
mod verbatim;
mod weight;

pub use adapter::Merge;
pub use as_saved::AsSaved;
pub use band::{Band, Scratch};
pub use conventions::{Convention, QuantizationConfig};
pub use error::Error;
pub use form::Bytes;
pub use input_scales::scaled_module;
pub use kv_scales::KvScaleName;
pub use matching::Dropped;
pub use model::{Model, TensorScaleKey};
pub use rounded::RoundedWeights;
pub use stash::{Overrides, Stash, StashedWeight, digest_of};
pub use weight::{SideTensor, Weight};
