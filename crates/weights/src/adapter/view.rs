//! A matrix within one of an adapter's tensors.

use std::ops::Range;
use std::sync::Arc;

use narrowcast_checkpoint::{Checkpoint, Tensor, element_of};
use narrowcast_codec::{Element, Kernels};

use crate::Error;
use crate::band::ReadSpan;

#[derive(Clone, Debug)]
pub(super) struct View {
    tensor: Arc<Tensor>,
    element: Element,
    /// The place of its first value in the tensor.
    first: usize,
    pub columns: usize,
    /// How many values apart its rows are, and its columns.
    strides: [usize; 2],
}

impl View {
    /// The whole of a tensor of floats, in rows of this length.
    pub fn of(checkpoint: &Checkpoint, tensor: &Tensor, columns: usize) -> Result<Self, Error> {
        let Some(element) = element_of(tensor.dtype) else {
            return Err(Error::tensor(checkpoint, tensor, format!("is {}. Save it as BF16, F16 or F32", tensor.dtype)));
        };
        Ok(Self { tensor: Arc::new(tensor.clone()), element, first: 0, columns, strides: [columns, 1] })
    }

    /// Its transpose, if it has so many rows.
    pub fn transposed(&self, rows: usize) -> Self {
        let [row_stride, column_stride] = self.strides;
        Self { columns: rows, strides: [column_stride, row_stride], ..self.clone() }
    }

    /// All but its first rows.
    pub fn skip_rows(&self, count: usize) -> Self {
        Self { first: self.first + count * self.strides[0], ..self.clone() }
    }

    /// Every `step`-th column, from `first` on.
    pub fn every_column(&self, first: usize, step: usize) -> Self {
        let [row_stride, column_stride] = self.strides;
        Self {
            first: self.first + first * column_stride,
            columns: self.columns / step,
            strides: [row_stride, column_stride * step],
            ..self.clone()
        }
    }

    /// The most memory that reading so many rows takes.
    pub fn memory(&self, rows: usize) -> usize {
        rows * (self.strides[0].max(self.columns) * self.element.size() + self.columns * size_of::<f32>())
    }

    /// Some rows, row-major. It refuses values that are not finite.
    pub fn read(&self, checkpoint: &Checkpoint, rows: Range<usize>, read: ReadSpan) -> Result<Vec<f32>, Error> {
        let [row_stride, column_stride] = self.strides;
        let size = self.element.size();
        let mut values = vec![0.0; rows.len() * self.columns];
        // Where each column is a run of its own, one map of them all would be mostly other rows.
        let columns_at_once = if row_stride == 1 && column_stride > rows.len() { 1 } else { self.columns };
        for first_column in (0..self.columns).step_by(columns_at_once) {
            let start = self.first + rows.start * row_stride + first_column * column_stride;
            let length = (rows.len() - 1) * row_stride + (columns_at_once - 1) * column_stride + 1;
            let bytes = read(self.tensor.span.slice(start * size..(start + length) * size))?;
            for (row, row_values) in values.chunks_mut(self.columns).enumerate() {
                let stored = &bytes[row * row_stride * size..];
                let wanted = &mut row_values[first_column..][..columns_at_once];
                if column_stride == 1 {
                    Kernels::best().widen(self.element, &stored[..columns_at_once * size], wanted);
                } else {
                    for (column, value) in wanted.iter_mut().enumerate() {
                        *value = self.element.read(&stored[column * column_stride * size..]);
                    }
                }
            }
        }
        if Kernels::best().check_finite(Element::F32, bytemuck::cast_slice(&values)).is_err() {
            let problem = "holds a NaN or an infinity. Save the adapter again from a sound training checkpoint";
            return Err(Error::tensor(checkpoint, &self.tensor, problem));
        }
        Ok(values)
    }
}
