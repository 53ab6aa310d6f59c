//! Reads a weight's rows, decoding them if they are quantized.

use std::ops::Range;

use narrowcast_checkpoint::Mapped;
use narrowcast_codec::{Element, Kernels, Rows, e8m0_value};

use crate::{Codes, Error, Model, Quantized, Weight, element_of};

/// Consecutive rows of a weight, resident in memory until this is dropped.
pub struct Band<'a> {
    weight: &'a Weight,
    rows: Range<usize>,
    data: Mapped,
    scale_bytes: Option<Mapped>,
    scales: Vec<f32>,
}

/// Reusable room for rows that cannot be read in place.
#[derive(Debug, Default)]
pub struct Scratch {
    values: Vec<f32>,
}

impl Model<'_> {
    /// Maps rows of a weight. A transposed weight is mapped whole, so ask for all of its rows at once.
    pub fn band<'a>(&self, weight: &'a Weight, rows: Range<usize>) -> Result<Band<'a>, Error> {
        let [height, columns] = weight.matrix();
        let row_bytes = weight.data.len / height;
        let span = if weight.transposed {
            weight.data
        } else {
            weight.data.slice(rows.start * row_bytes..rows.end * row_bytes)
        };
        let data = self.checkpoint.map(span)?;
        let Some(Quantized { block, scales, scale_dtype, .. }) = weight.quantized else {
            return Ok(Band { weight, rows, data, scale_bytes: None, scales: Vec::new() });
        };

        let grid_row_bytes = columns.div_ceil(block[1]) * scale_dtype.bitsize() / 8;
        let grid_rows = rows.start / block[0]..rows.end.div_ceil(block[0]);
        let bytes =
            self.checkpoint.map(scales.slice(grid_rows.start * grid_row_bytes..grid_rows.end * grid_row_bytes))?;
        let scales: Vec<f32> = match element_of(scale_dtype) {
            Some(element) => bytes.chunks(element.size()).map(|scale| element.read(scale)).collect(),
            None => bytes.iter().copied().map(e8m0_value).collect(),
        };
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Err(self.fault(weight, "has a NaN or infinite scale. Download or export the checkpoint again"));
        }
        Ok(Band { weight, rows, data, scale_bytes: Some(bytes), scales })
    }
}

impl Band<'_> {
    /// The values or codes as they are stored.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// The scales as they are stored.
    pub fn scale_bytes(&self) -> &[u8] {
        self.scale_bytes.as_deref().unwrap_or_default()
    }

    /// The values of the scales, row-major.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// Gives up everything but the stored values or codes.
    pub fn into_data(self) -> Mapped {
        self.data
    }

    /// Some of the band's rows, numbered as in the weight. NaN codes come out as NaN.
    pub fn rows<'a>(&'a self, rows: Range<usize>, kernels: Kernels, scratch: &'a mut Scratch) -> Rows<'a> {
        let [height, columns] = self.weight.matrix();
        if self.weight.quantized.is_some() {
            return Rows {
                element: Element::F32,
                columns,
                bytes: bytemuck::cast_slice(self.decode(rows, kernels, scratch)),
            };
        }
        let element = element_of(self.weight.dtype).expect("only float weights are read as rows");
        if !self.weight.transposed {
            return Rows { element, columns, bytes: self.stored(rows) };
        }
        scratch.values.resize(rows.len() * columns, 0.0);
        let bytes = &mut bytemuck::cast_slice_mut(&mut scratch.values)[..rows.len() * columns * element.size()];
        transpose(element, &self.data[rows.start * element.size()..], height, [columns, rows.len()], bytes, columns);
        Rows { element, columns, bytes }
    }

    /// Decodes some rows of a quantized weight.
    pub fn decode<'a>(&self, rows: Range<usize>, kernels: Kernels, scratch: &'a mut Scratch) -> &'a [f32] {
        let Quantized { codes, block: [height, width], .. } = self.weight.quantized.expect("only codes are decoded");
        let columns = self.weight.matrix()[1];
        let grid_columns = columns.div_ceil(width);
        scratch.values.resize(rows.len() * columns, 0.0);
        for (row, values) in rows.zip(scratch.values.chunks_mut(columns)) {
            let scales = &self.scales[(row / height - self.rows.start / height) * grid_columns..][..grid_columns];
            match codes {
                Codes::E4m3 => kernels.decode_fp8(self.stored(row..row + 1), width, scales, values),
                Codes::E2m1 => kernels.decode_mxfp4(self.stored(row..row + 1), scales, values),
            }
        }
        &scratch.values
    }

    fn stored(&self, rows: Range<usize>) -> &[u8] {
        let row_bytes = self.data.len() / self.rows.len();
        &self.data[(rows.start - self.rows.start) * row_bytes..][..rows.len() * row_bytes]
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
            let (height, width) = (TILE.min(rows - top), TILE.min(columns - left));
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
