//! One layer: the mixer, then the feed-forward, each calibrated on what the quantized model before it gives.
//!
//! The methods of [`LayerCalibration`] are spread over these files, each of which calls only those before it:
//! `context`, `smooth`, `norm_output`, `sublayer`, `projections`, `experts` and `walk`.

mod context;
mod experts;
mod norm_output;
mod projections;
mod smooth;
mod sublayer;
mod walk;

pub(crate) use context::{BothModels, LayerCalibration};
