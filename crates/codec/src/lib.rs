//! The table of quantized formats, with their encoders and decoders. No I/O and no threads.
//!
//! A matrix is `[rows, columns]` = `[out, in]`, row-major and little-endian, at any alignment. A [`Format`] is one row
//! of the table in `format.rs`: the [`Grid`] of its codes, the [`Group`] of values that share a scale, the type of that
//! scale, and how codes are packed. A scale always multiplies. Each [`Codec`] is one file in `codecs/`.
//!
//! [`Kernels`] runs a codec on one instruction set. The scalar version is the specification: every other instruction
//! set gives the same codes, scales and [`Loss`], bit for bit.
//!
//! ```
//! use narrowcast_codec::{Element, Format, Kernels, Rows, ScaleRule};
//!
//! let values = [3.0f32; 32];
//! let rows = Rows { element: Element::F32, columns: 32, bytes: bytemuck::cast_slice(&values) };
//! let mut codes = vec![0; Format::Mxfp4.code_bytes(1, 32)];
//! let mut scales = vec![0; Format::Mxfp4.encoded_scale_bytes(1, 32)];
//! let loss = Kernels::best().encode(Format::Mxfp4, ScaleRule::PowerOfTwo, rows, &mut codes, &mut scales)?;
//! assert_eq!(loss.changed, 0);
//! # Ok::<(), narrowcast_codec::NonFinite>(())
//! ```

mod codecs;
mod element;
mod floats;
mod format;
mod grid;
mod int4_layout;
mod kernels;
mod loss;
mod minifloat;
mod rounding;
mod scale;
mod simd;
mod stored;
mod task;

pub use codecs::fp8::scale_of as fp8_scale;
pub use codecs::nvfp4::{largest_nvfp4_scale, nvfp4_divisor, nvfp4_input_divisor, round_nvfp4_inputs};
pub use codecs::search::ScaleSearch;
pub use element::{Element, NonFinite, Rows};
pub use format::{
    Access, Codec, Component, FP8_BLOCK, Format, FormatSpec, Group, MX_GROUP, NVFP4_GROUP, Packing, STRIP_ROWS,
};
pub use grid::Grid;
pub use int4_layout::{Int4Layout, Int4Words};
pub use kernels::Kernels;
pub use loss::Loss;
pub use minifloat::{E2M1, E4M3, Minifloat};
pub use rounding::Rounding;
pub use scale::{ScaleRule, ScaleType, e8m0_value};
pub use stored::{Encoding, Stored, transpose};
