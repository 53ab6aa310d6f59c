//! Number formats and their block encoders and decoders. No I/O and no threads.
//!
//! A matrix is `[rows, columns]` = `[out, in]`, row-major and little-endian, at any alignment.
//! [`Format`] says how it is cut into blocks that share a scale; a scale always multiplies.
//! [`Kernels`] does the work on one instruction set. `scalar` is the specification: every other
//! instruction set gives the same codes, scales and [`Loss`], bit for bit.

mod decode;
mod encode;
mod format;
mod kernels;
mod loss;
mod minifloat;
mod scalar;
mod scale;
mod scale_grid;
mod simd;
mod stored;

pub use format::{Element, FP8_BLOCK, Format, MX_GROUP, Rows};
pub use kernels::{Kernels, NonFinite};
pub use loss::Loss;
pub use minifloat::{E2M1, E4M3, Minifloat};
pub use scale::{ScaleRule, e8m0_value};
pub use scale_grid::{ScaleGrid, write_scale};
pub use stored::{Encoding, Stored, transpose};
