//! A matrix as a checkpoint stores it, and its values.

use std::ops::Range;

use crate::element::Element;
use crate::format::Format;
use crate::kernels::Kernels;

/// How a matrix's bytes give its values.
#[derive(Clone, Copy, Debug)]
pub enum Encoding<'a> {
    /// Floats, row after row.
    Plain(Element),
    /// Floats, column after column.
    Transposed(Element),
    /// Codes.
    Quantized {
        /// Their format.
        format: Format,
        /// What multiplies each group, row-major from the group that holds the first row.
        scales: &'a [f32],
    },
}

/// Consecutive rows of a matrix, as stored.
#[derive(Clone, Debug)]
pub struct Stored<'a> {
    /// What the bytes are.
    pub encoding: Encoding<'a>,
    /// Which rows of the matrix they are.
    pub rows: Range<usize>,
    /// Values in a row.
    pub columns: usize,
    /// The values or codes.
    pub bytes: &'a [u8],
}

impl Stored<'_> {
    /// Writes the values of some of the rows, numbered as in the matrix. NaN codes come out as NaN.
    pub fn decode(&self, kernels: Kernels, rows: Range<usize>, values: &mut [f32]) {
        assert_eq!(values.len(), rows.len() * self.columns);
        let first = rows.start - self.rows.start;
        let row_bytes = self.bytes.len() / self.rows.len();
        let bytes = &self.bytes[first * row_bytes..][..rows.len() * row_bytes];
        match self.encoding {
            Encoding::Plain(element) => kernels.widen(element, bytes, values),
            Encoding::Transposed(element) => {
                let from = &self.bytes[first * element.size()..];
                let mut upright = vec![0; bytes.len()];
                transpose(element, from, self.rows.len(), [self.columns, rows.len()], &mut upright, self.columns);
                kernels.widen(element, &upright, values);
            }
            Encoding::Quantized { format, scales } => {
                let [height, width] = format.group_shape(self.columns);
                let across = self.columns.div_ceil(width);
                for ((row, codes), values) in rows.zip(bytes.chunks(row_bytes)).zip(values.chunks_mut(self.columns)) {
                    let scales = &scales[(row / height - self.rows.start / height) * across..][..across];
                    kernels.decode_row(format, codes, scales, values);
                }
            }
        }
    }
}

/// Writes the transpose of a matrix of `shape` into another. Strides count elements from row to row.
pub fn transpose(
    element: Element,
    from: &[u8],
    from_stride: usize,
    shape: [usize; 2],
    to: &mut [u8],
    to_stride: usize,
) {
    match element {
        Element::Bf16 | Element::F16 => {
            transpose_tiles::<2>(from.as_chunks().0, from_stride, shape, to.as_chunks_mut().0, to_stride)
        }
        Element::F32 => transpose_tiles::<4>(from.as_chunks().0, from_stride, shape, to.as_chunks_mut().0, to_stride),
    }
}

fn transpose_tiles<const N: usize>(
    from: &[[u8; N]],
    from_stride: usize,
    [rows, columns]: [usize; 2],
    to: &mut [[u8; N]],
    to_stride: usize,
) {
    const TILE: usize = 32;
    let mut tile = [[[0; N]; TILE]; TILE];
    for top in (0..rows).step_by(TILE) {
        for left in (0..columns).step_by(TILE) {
            let height = TILE.min(rows - top);
            let width = TILE.min(columns - left);
            for (row, slots) in tile[..height].iter_mut().enumerate() {
                slots[..width].copy_from_slice(&from[(top + row) * from_stride + left..][..width]);
            }
            for column in 0..width {
                let values: [[u8; N]; TILE] = std::array::from_fn(|row| tile[row][column]);
                to[(left + column) * to_stride + top..][..height].copy_from_slice(&values[..height]);
            }
        }
    }
}
