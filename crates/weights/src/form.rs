//! How a matrix's bytes are laid out, and bytes that are mapped or made.

use std::ops::{Deref, Range};

use narrowcast_checkpoint::{Dtype, Mapped};
use narrowcast_codec::Format;

use crate::{Codes, Weight};

/// Stored values, codes or scales.
pub enum Bytes {
    /// Part of a file, which is resident until this is dropped.
    Mapped(Mapped),
    /// A buffer.
    Made(Vec<u8>),
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(mapped) => mapped,
            Self::Made(buffer) => buffer,
        }
    }
}

impl Bytes {
    /// A buffer to reuse. Mapped pages are released.
    pub fn into_buffer(self) -> Vec<u8> {
        match self {
            Self::Mapped(_) => Vec::new(),
            Self::Made(buffer) => buffer,
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Form {
    pub matrix: [usize; 2],
    pub dtype: Dtype,
    pub transposed: bool,
    /// The codes, the block that shares a scale, and the type of that.
    pub quantized: Option<(Codes, [usize; 2], Dtype)>,
}

impl Form {
    pub fn of(weight: &Weight) -> Self {
        let quantized = weight.quantized.map(|scales| (scales.codes, scales.block, scales.scale_dtype));
        Self { matrix: weight.matrix(), dtype: weight.dtype, transposed: weight.transposed, quantized }
    }

    /// As the encoders write a weight.
    pub fn encoded(weight: &Weight, format: Format) -> Self {
        let (codes, scales) =
            if format == Format::Mxfp4 { (Codes::E2m1, Dtype::U8) } else { (Codes::E4m3, Dtype::F32) };
        let quantized = Some((codes, format.block(weight.matrix()[1]), scales));
        Self { matrix: weight.matrix(), dtype: Dtype::U8, transposed: false, quantized }
    }

    /// Where some rows lie in the values or codes.
    pub fn data_of(&self, rows: &Range<usize>) -> Range<usize> {
        let bits = self.quantized.map_or(self.dtype.bitsize(), |(codes, ..)| if codes == Codes::E2m1 { 4 } else { 8 });
        let rows = if self.transposed { &(0..self.matrix[0]) } else { rows };
        rows.start * self.matrix[1] * bits / 8..rows.end * self.matrix[1] * bits / 8
    }

    /// Where their scales lie in the grid.
    pub fn scales_of(&self, rows: &Range<usize>) -> Range<usize> {
        let Some((_, [height, width], dtype)) = self.quantized else { return 0..0 };
        let row_bytes = self.matrix[1].div_ceil(width) * dtype.bitsize() / 8;
        rows.start / height * row_bytes..rows.end.div_ceil(height) * row_bytes
    }
}
