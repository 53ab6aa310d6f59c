//! Reads a weight's rows, decoding them if they are quantized.

use std::ops::Range;

use narrowcast_checkpoint::Mapped;
use narrowcast_codec::{Element, Encoding, Kernels, Rows, Stored, e8m0_value, transpose};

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
        let band = self.unchecked_band(weight, rows)?;
        if !band.scales.iter().all(|scale| scale.is_finite()) {
            return Err(self.fault(weight, "has a NaN or infinite scale. Download or export the checkpoint again"));
        }
        Ok(band)
    }

    /// [`Self::band`], for a reader that wants damaged scales to show in the values.
    pub fn unchecked_band<'a>(&self, weight: &'a Weight, rows: Range<usize>) -> Result<Band<'a>, Error> {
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
            return Rows { element, columns, bytes: self.row_bytes(rows) };
        }
        scratch.values.resize(rows.len() * columns, 0.0);
        let bytes = &mut bytemuck::cast_slice_mut(&mut scratch.values)[..rows.len() * columns * element.size()];
        transpose(element, &self.data[rows.start * element.size()..], height, [columns, rows.len()], bytes, columns);
        Rows { element, columns, bytes }
    }

    /// The values of some of the band's rows, numbered as in the weight.
    pub fn decode<'a>(&self, rows: Range<usize>, kernels: Kernels, scratch: &'a mut Scratch) -> &'a [f32] {
        scratch.values.resize(rows.len() * self.weight.matrix()[1], 0.0);
        self.stored().decode(kernels, rows, &mut scratch.values);
        &scratch.values
    }

    /// The band with all that is needed to decode it. Of a transposed weight, that is every row.
    pub fn stored(&self) -> Stored<'_> {
        let ([height, columns], scales) = (self.weight.matrix(), self.scales.as_slice());
        let element =
            || element_of(self.weight.dtype).expect("a weight without scales is read only if it holds floats");
        let (encoding, rows) = match self.weight.quantized {
            Some(Quantized { codes: Codes::E4m3, block, .. }) => (Encoding::Fp8 { block, scales }, self.rows.clone()),
            Some(_) => (Encoding::Mxfp4(scales), self.rows.clone()),
            None if self.weight.transposed => (Encoding::Transposed(element()), 0..height),
            None => (Encoding::Plain(element()), self.rows.clone()),
        };
        Stored { encoding, rows, columns, bytes: &self.data }
    }

    fn row_bytes(&self, rows: Range<usize>) -> &[u8] {
        let row_bytes = self.data.len() / self.rows.len();
        &self.data[(rows.start - self.rows.start) * row_bytes..][..rows.len() * row_bytes]
    }
}
