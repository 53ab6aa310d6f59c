//! How a matrix's bytes are laid out, and bytes that are mapped or made.

use std::ops::{Deref, Range};

use narrowcast_checkpoint::{Dtype, Mapped, scale_type_of};
use narrowcast_codec::{Component, Format, ScaleType};

use crate::Weight;

/// Stored values, codes or scales.
pub enum Bytes {
    /// Part of a file, which is resident until this is dropped.
    Mapped(Mapped),
    /// A buffer.
    Made(Vec<u8>),
    /// Values that were computed.
    Floats(Vec<f32>),
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(mapped) => mapped,
            Self::Made(buffer) => buffer,
            Self::Floats(values) => bytemuck::cast_slice(values),
        }
    }
}

impl Bytes {
    /// A buffer to reuse. Mapped pages are released.
    pub fn into_buffer(self) -> Vec<u8> {
        match self {
            Self::Mapped(_) | Self::Floats(_) => Vec::new(),
            Self::Made(buffer) => buffer,
        }
    }
}

/// All that is needed to find and read some rows of a weight.
#[derive(Clone, Copy)]
pub(crate) struct Form {
    pub matrix: [usize; 2],
    pub dtype: Dtype,
    pub transposed: bool,
    pub format: Option<Format>,
    group_scale: Option<ScaleType>,
    tensor_scale: Option<ScaleType>,
}

impl Form {
    /// As the checkpoint stores a weight.
    pub fn of(weight: &Weight) -> Self {
        let type_of = |component| {
            let tensor = weight.side_tensors.iter().find(|tensor| tensor.component == component)?;
            scale_type_of(tensor.dtype)
        };
        Self {
            matrix: weight.matrix(),
            dtype: weight.dtype,
            transposed: weight.transposed,
            format: weight.format,
            group_scale: type_of(Component::GroupScales),
            tensor_scale: type_of(Component::TensorScale),
        }
    }

    /// As floats of one type, row after row.
    pub fn plain(weight: &Weight, dtype: Dtype) -> Self {
        Self { matrix: weight.matrix(), dtype, transposed: false, format: None, group_scale: None, tensor_scale: None }
    }

    /// As the encoders write it.
    pub fn encoded(weight: &Weight, format: Format) -> Self {
        Self {
            matrix: weight.matrix(),
            dtype: Dtype::U8,
            transposed: false,
            format: Some(format),
            group_scale: format.spec().group_scale,
            tensor_scale: format.spec().tensor_scale,
        }
    }

    /// The bytes of one of its tensors that some rows need.
    pub fn range_in(&self, component: Component, rows: &Range<usize>) -> Range<usize> {
        let [height, columns] = self.matrix;
        match component {
            Component::Codes => {
                let bits = self.format.map_or(self.dtype.bitsize(), |format| format.spec().packing.bits());
                let rows = if self.transposed { &(0..height) } else { rows };
                rows.start * columns * bits / 8..rows.end * columns * bits / 8
            }
            Component::GroupScales => {
                let Some((format, scale_type)) = self.format.zip(self.group_scale) else { return 0..0 };
                let [group_height, group_width] = format.group_shape(columns);
                let row_bytes = columns.div_ceil(group_width) * scale_type.size();
                rows.start / group_height * row_bytes..rows.end.div_ceil(group_height) * row_bytes
            }
            Component::TensorScale => 0..self.tensor_scale.map_or(0, ScaleType::size),
        }
    }

    /// What multiplies each group, from the stored scales of the groups and then that of the tensor.
    pub fn scale_values(&self, stored: &[u8]) -> Vec<f32> {
        let (of_groups, of_tensor) = stored.split_at(stored.len() - self.tensor_scale.map_or(0, ScaleType::size));
        let factor = self.tensor_scale.map(|scale_type| scale_type.read(of_tensor));
        let Some(group_scale) = self.group_scale else { return Vec::from_iter(factor) };
        let mut scales = group_scale.read_all(of_groups);
        if let Some(factor) = factor {
            scales.iter_mut().for_each(|scale| *scale *= factor);
        }
        scales
    }
}
