//! A file for each [`Codec`](crate::Codec), with its rule for scales, its scalar and vector encoders, and its decoder.
//! NVFP4 and INT4 share those in `nibbles`, and choose their scales with `search`.

pub(crate) mod fp8;
pub(crate) mod int4;
pub(crate) mod mxfp4;
pub(crate) mod nibbles;
pub(crate) mod nvfp4;
pub(crate) mod search;

use crate::element::Rows;
use crate::format::Format;
use crate::scale::ScaleRule;

/// What an encoder is given. The buffers have the sizes that the format gives the rows.
pub(crate) struct EncodeInput<'a> {
    pub format: Format,
    pub rule: ScaleRule,
    pub rows: Rows<'a>,
    pub codes: &'a mut [u8],
    pub scales: &'a mut [u8],
}

/// What a decoder is given: one row's codes, and the value of each of its groups' scales.
pub(crate) struct DecodeInput<'a> {
    pub format: Format,
    pub codes: &'a [u8],
    pub scales: &'a [f32],
    pub values: &'a mut [f32],
}
