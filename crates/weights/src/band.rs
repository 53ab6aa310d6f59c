//! Reads a weight's rows, decoding them if they are quantized.

use std::ops::Range;

use narrowcast_checkpoint::{Dtype, Mapped, Span, element_of};
use narrowcast_codec::{
    Component, Element, Encoding, Format, Kernels, Loss, NonFinite, Rows, STRIP_ROWS, ScaleRule, Stored, transpose,
};

use crate::form::Form;
use crate::{Bytes, Error, Model, Weight, unpack};

/// Brings a span into memory, with or without a download of its whole shard.
pub(crate) type ReadSpan<'a> = &'a dyn Fn(Span) -> Result<Mapped, narrowcast_checkpoint::Error>;

/// Consecutive rows of a weight, resident in memory until this is dropped.
pub struct Band {
    form: Form,
    rows: Range<usize>,
    data: Bytes,
    scale_bytes: Vec<u8>,
    scales: Vec<f32>,
}

/// A reusable buffer for rows that cannot be read in place.
#[derive(Debug, Default)]
pub struct Scratch {
    values: Vec<f32>,
}

impl Model<'_> {
    /// Maps rows of a weight. A transposed weight is mapped whole, so ask for all of its rows at once.
    pub fn band(&self, weight: &Weight, rows: Range<usize>) -> Result<Band, Error> {
        let band = self.unchecked_band(weight, rows)?;
        if !band.scales.iter().all(|scale| scale.is_finite()) {
            return Err(self.fault(weight, "has a NaN or infinite scale. Download or export the checkpoint again"));
        }
        Ok(band)
    }

    /// [`Self::band`], for a reader that wants damaged scales to show in the values.
    pub fn unchecked_band(&self, weight: &Weight, rows: Range<usize>) -> Result<Band, Error> {
        self.read_band(weight, rows, &|span| self.checkpoint.map(span))
    }

    /// The values of a table of I64 or I32, which must be from 0 to below `limit`.
    pub fn indices(&self, table: &Weight, limit: usize) -> Result<Vec<u32>, Error> {
        let bytes = self.checkpoint.map(table.data)?;
        let index_of = |stored: &[u8]| {
            let (low, high) = stored.split_first_chunk()?;
            Some(u32::from_le_bytes(*low))
                .filter(|&index| (index as usize) < limit && high.iter().all(|&byte| byte == 0))
        };
        let indices: Option<_> = bytes.chunks(table.dtype.bitsize() / 8).map(index_of).collect();
        indices.ok_or_else(|| {
            self.fault(table, format!("holds a number outside 0 to {}. Restore the original", limit - 1))
        })
    }

    pub(crate) fn read_band(&self, weight: &Weight, rows: Range<usize>, read: ReadSpan) -> Result<Band, Error> {
        if let Some(merge) = &weight.merge {
            let values = merge.values(self, weight, rows.clone(), read)?;
            return Ok(Band::of_values(weight, rows, values));
        }
        if let Some(Format::Int4Other { layout }) = weight.format {
            if let Some(format) = weight.format.and_then(Format::written_equivalent) {
                let [codes, scales] = unpack::turned_rows(self, weight, layout, rows.clone(), read)?;
                return Ok(Band::new(Form::of(weight).in_format(format), rows, Bytes::Made(codes), scales));
            }
            let values = unpack::int4_rows(self, weight, layout, rows.clone(), read)?;
            return Ok(Band::of_values(weight, rows, values));
        }
        let form = Form::of(weight);
        let data = Bytes::Mapped(read(weight.data.slice(form.range_in(Component::Codes, &rows)))?);
        let mut scales = Vec::new();
        for tensor in weight.side_tensors.iter().filter(|tensor| tensor.component != Component::Shape) {
            scales.extend_from_slice(&read(tensor.span.slice(form.range_in(tensor.component, &rows)))?);
        }
        Ok(Band::new(form, rows, data, scales))
    }
}

impl Band {
    pub(crate) fn new(form: Form, rows: Range<usize>, data: Bytes, scale_bytes: Vec<u8>) -> Self {
        Self { form, rows, data, scales: form.scale_values(&scale_bytes), scale_bytes }
    }

    /// Rows of a weight with these values.
    pub fn of_values(weight: &Weight, rows: Range<usize>, values: Vec<f32>) -> Self {
        Self::new(Form::plain(weight, Dtype::F32), rows, Bytes::Floats(values), Vec::new())
    }

    /// Rows of a weight as the encoders write them.
    pub fn encoded(weight: &Weight, format: Format, rows: Range<usize>, [codes, scales]: [Vec<u8>; 2]) -> Self {
        Self::new(Form::encoded(weight, format), rows, Bytes::Made(codes), scales)
    }

    /// The same rows of its weight, with every value rounded to the nearest of a format.
    pub fn rounded(
        &self,
        weight: &Weight,
        (format, rule): (Format, ScaleRule),
        kernels: Kernels,
    ) -> Result<Self, NonFinite> {
        let mut codes = Vec::new();
        let mut scales = Vec::new();
        self.encode((format, rule), kernels, &mut Scratch::default(), [&mut codes, &mut scales])?;
        Ok(Self::encoded(weight, format, self.rows.clone(), [codes, scales]))
    }

    /// The same, to the nearest of a float type.
    pub fn narrowed(&self, weight: &Weight, dtype: Dtype, kernels: Kernels) -> Self {
        let element = element_of(dtype).expect("only floats are narrowed");
        let values = self.values(kernels);
        let mut bytes = vec![0; values.len() * element.size()];
        kernels.narrow(element, &values, &mut bytes);
        Self::new(Form::plain(weight, dtype), self.rows.clone(), Bytes::Made(bytes), Vec::new())
    }

    /// The values of all its rows.
    pub fn values(&self, kernels: Kernels) -> Vec<f32> {
        let mut scratch = Scratch::default();
        self.decode(self.rows.clone(), kernels, &mut scratch);
        scratch.values
    }

    /// Whether it is stored as floats of this type.
    pub fn holds_floats_of(&self, dtype: Dtype) -> bool {
        self.form.format.is_none() && self.form.dtype == dtype
    }

    /// Whether both store the same values in the same way.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let layout = |form: &Form| (form.format, form.transposed, form.format.is_none().then_some(form.dtype));
        layout(&self.form) == layout(&other.form) && self.scales == other.scales && *self.data == *other.data
    }

    /// The values or codes as they are stored.
    pub fn data(&self) -> &[u8] {
        &self.data
    }

    /// The scales as they are stored.
    pub fn scale_bytes(&self) -> &[u8] {
        &self.scale_bytes
    }

    /// The scales of its groups as they are stored, without any of the whole tensor.
    pub fn group_scale_bytes(&self) -> &[u8] {
        self.form.split_scales(&self.scale_bytes).0
    }

    /// What divides every group's scale, if the tensor has a scale of its own.
    pub fn divisor(&self) -> Option<f32> {
        self.form.divisor(&self.scale_bytes)
    }

    /// The values of the scales, row-major.
    pub fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// Gives up everything but the stored values or codes.
    pub fn into_data(self) -> Bytes {
        self.data
    }

    /// Some of the band's rows, numbered as in the weight. NaN codes come out as NaN.
    pub fn rows<'a>(&'a self, rows: Range<usize>, kernels: Kernels, scratch: &'a mut Scratch) -> Rows<'a> {
        let [height, columns] = self.form.matrix;
        if self.form.format.is_some() {
            return Rows {
                element: Element::F32,
                columns,
                bytes: bytemuck::cast_slice(self.decode(rows, kernels, scratch)),
            };
        }
        let element = element_of(self.form.dtype).expect("only float weights are read as rows");
        if !self.form.transposed {
            let bytes = &self.data
                [self.form.range_in(Component::Codes, &(rows.start - self.rows.start..rows.end - self.rows.start))];
            return Rows { element, columns, bytes };
        }
        scratch.values.resize(rows.len() * columns, 0.0);
        let bytes = &mut bytemuck::cast_slice_mut(&mut scratch.values)[..rows.len() * columns * element.size()];
        transpose(element, &self.data[rows.start * element.size()..], height, [columns, rows.len()], bytes, columns);
        Rows { element, columns, bytes }
    }

    /// The values of some of the band's rows, numbered as in the weight.
    pub fn decode<'a>(&self, rows: Range<usize>, kernels: Kernels, scratch: &'a mut Scratch) -> &'a [f32] {
        scratch.values.resize(rows.len() * self.form.matrix[1], 0.0);
        self.stored().decode(kernels, rows, &mut scratch.values);
        &scratch.values
    }

    /// Its rows, in runs that hold whole groups.
    pub fn strips(&self) -> impl Iterator<Item = Range<usize>> {
        self.rows.clone().step_by(STRIP_ROWS).map(|start| start..self.rows.end.min(start + STRIP_ROWS))
    }

    /// Rounds every value to the nearest of a format. The buffers are resized to fit.
    pub fn encode(
        &self,
        (format, rule): (Format, ScaleRule),
        kernels: Kernels,
        scratch: &mut Scratch,
        [codes, scales]: [&mut Vec<u8>; 2],
    ) -> Result<Loss, NonFinite> {
        let columns = self.form.matrix[1];
        let mut loss = Loss::default();
        codes.resize(format.code_bytes(self.rows.len(), columns), 0);
        scales.resize(format.encoded_scale_bytes(self.rows.len(), columns), 0);
        let codes = codes.chunks_mut(format.code_bytes(STRIP_ROWS, columns));
        let outputs = codes.zip(scales.chunks_mut(format.encoded_scale_bytes(STRIP_ROWS, columns)));
        for (strip, (codes, scales)) in self.strips().zip(outputs) {
            loss += kernels.encode(format, rule, self.rows(strip, kernels, scratch), codes, scales)?;
        }
        Ok(loss)
    }

    /// The band with all that is needed to decode it. Of a transposed weight, that is every row.
    pub fn stored(&self) -> Stored<'_> {
        let [height, columns] = self.form.matrix;
        let element = || element_of(self.form.dtype).expect("a weight without scales is read only if it holds floats");
        let (encoding, rows) = match self.form.format {
            Some(format) => (Encoding::Quantized { format, scales: &self.scales }, self.rows.clone()),
            None if self.form.transposed => (Encoding::Transposed(element()), 0..height),
            None => (Encoding::Plain(element()), self.rows.clone()),
        };
        Stored { encoding, rows, columns, bytes: &self.data }
    }
}
