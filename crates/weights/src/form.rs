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
    /// Whether the tensor's scale divides, rather than multiplies.
    divides: bool,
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
            tensor_scale: type_of(Component::TensorScale).or(type_of(Component::TensorDivisor)),
            divides: type_of(Component::TensorDivisor).is_some(),
        }
    }

    /// The same with its codes in the order of another format.
    pub fn in_format(self, format: Format) -> Self {
        Self { format: Some(format), ..self }
    }

    /// As floats of one type, row after row.
    pub fn plain(weight: &Weight, dtype: Dtype) -> Self {
        Self {
            matrix: weight.matrix(),
            dtype,
            transposed: false,
            format: None,
            group_scale: None,
            tensor_scale: None,
            divides: false,
        }
    }

    /// As the encoders write it.
    pub fn encoded(weight: &Weight, format: Format) -> Self {
        Self { format: Some(format), group_scale: Some(format.encoded_scale_type()), ..Self::plain(weight, Dtype::U8) }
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
            Component::TensorScale | Component::TensorDivisor => 0..self.tensor_scale.map_or(0, ScaleType::size),
            Component::InputDivisor | Component::Shape | Component::ZeroPoints | Component::GroupIndices => 0..0,
        }
    }

    /// Cuts a band's stored scales into those of its groups and that of the tensor.
    pub fn split_scales<'a>(&self, stored: &'a [u8]) -> (&'a [u8], Option<f32>) {
        let (of_groups, of_tensor) = stored.split_at(stored.len() - self.tensor_scale.map_or(0, ScaleType::size));
        (of_groups, self.tensor_scale.map(|scale_type| scale_type.read(of_tensor)))
    }

    /// What divides every group's scale, if the tensor has a scale.
    pub fn divisor(&self, stored: &[u8]) -> Option<f32> {
        self.split_scales(stored).1.map(|scale| if self.divides { scale } else { scale.recip() })
    }

    /// What multiplies each group, from the stored scales of the groups and then that of the tensor.
    pub fn scale_values(&self, stored: &[u8]) -> Vec<f32> {
        let (of_groups, of_tensor) = self.split_scales(stored);
        let Some(group_scale) = self.group_scale else { return Vec::from_iter(of_tensor) };
        let mut scales = group_scale.read_all(of_groups);
        match of_tensor {
            // An infinite divisor would pass for a tensor of zeros.
            Some(divisor) if self.divides && divisor.is_infinite() => scales.fill(f32::NAN),
            Some(divisor) if self.divides => scales.iter_mut().for_each(|scale| *scale /= divisor),
            Some(factor) => scales.iter_mut().for_each(|scale| *scale *= factor),
            None => {}
        }
        scales
    }
}
