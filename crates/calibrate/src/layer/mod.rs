//! One layer: the mixer, then the feed-forward, each calibrated on what the quantized model before it gives.
//!
//! While a branch is calibrated, its input is made from the streams whenever it is needed. All that is kept beside those
//! is what its output projections read, from which its outputs are added to the streams at its end.
//!
//! The methods of [`LayerCalibration`] are spread over these files, each of which calls only those before it:
//! `context`, `smooth`, `norm_output`, `stack`, `grouped`, `input_projections`, `output_projections`, `experts` and `walk`.

mod context;
mod experts;
mod grouped;
mod input_projections;
mod norm_output;
mod output_projections;
mod smooth;
mod stack;
mod walk;

pub(crate) use context::LayerCalibration;
