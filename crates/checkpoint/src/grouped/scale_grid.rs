//! How a grouped layout orders one expert's scales: row by row, or as Blackwell's kernels read them.

use narrowcast_codec::{Format, ScaleType, e8m0_value};
use safetensors::Dtype;

use crate::dtype::dtype_of_scales;

/// Blackwell's kernels load four exponents at once, as one 32-bit word.
const WORD: usize = 4;
/// A swizzled tile has this many rows of one word each.
const TILE_ROWS: usize = 128;
/// Within a tile, rows that are this far apart lie side by side.
const INTERLEAVE: usize = 32;

/// The order of the scales in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ScaleOrder {
    /// As the encoders write them.
    RowMajor,
    /// DeepGEMM's: an exponent for every row, four columns to a word, with the words column-major.
    PackedExponents,
    /// The 128x4 swizzle of block-scaled tensor cores.
    Swizzled,
}

impl ScaleOrder {
    /// `None` for a format that no grouped layout holds.
    fn on_blackwell(format: Format, of_mxfp4: Self) -> Option<Self> {
        match format {
            Format::Fp8Block => Some(Self::PackedExponents),
            Format::Fp8Channel | Format::Int4Group32 | Format::Int4Group64 | Format::Int4Group128 => {
                Some(Self::RowMajor)
            }
            Format::Mxfp4 => Some(of_mxfp4),
            Format::Nvfp4 => Some(Self::Swizzled),
            Format::Fp8Tensor | Format::Fp8OtherBlock { .. } | Format::Int4Other { .. } => None,
        }
    }
}

/// The scales of some matrices of one shape, one below the other.
#[derive(Clone, Copy, Debug)]
pub struct ScaleGrid {
    /// The matrices' format.
    pub format: Format,
    scale_type: ScaleType,
    order: ScaleOrder,
    matrices: usize,
    /// The rows of weights in each matrix.
    rows: usize,
    /// The columns of weights in each matrix.
    columns: usize,
}

impl ScaleGrid {
    /// Whether a grouped layout can hold this format's scales.
    pub(super) fn supports(format: Format) -> bool {
        ScaleOrder::on_blackwell(format, ScaleOrder::Swizzled).is_some() && format.spec().group_scale.is_some()
    }

    /// `None` for a format that no grouped layout holds. A layout is known by its order for MXFP4.
    pub(super) fn new(
        format: Format,
        matrices: usize,
        rows: usize,
        columns: usize,
        of_mxfp4: ScaleOrder,
    ) -> Option<Self> {
        let blackwell_order = ScaleOrder::on_blackwell(format, of_mxfp4)?;
        let order = if of_mxfp4 == ScaleOrder::RowMajor { of_mxfp4 } else { blackwell_order };
        let scale_type = format.spec().group_scale?;
        Some(Self { format, scale_type, order, matrices, rows, columns })
    }

    /// Whether it is as the encoders write it.
    pub(super) fn is_row_major(self) -> bool {
        self.order == ScaleOrder::RowMajor
    }

    /// The type of the scales that [`Self::arrange`] takes.
    pub fn row_major_dtype(self) -> Dtype {
        dtype_of_scales(self.scale_type)
    }

    /// The type of its tensor.
    pub(super) fn dtype(self) -> Dtype {
        match self.order {
            ScaleOrder::RowMajor | ScaleOrder::Swizzled => self.row_major_dtype(),
            ScaleOrder::PackedExponents => Dtype::I32,
        }
    }

    /// The shape of its tensor, for one expert.
    pub(super) fn shape(self) -> [usize; 2] {
        let [down, across] = self.groups();
        let rows = self.matrices * self.rows;
        match self.order {
            ScaleOrder::RowMajor => [self.matrices * down, across],
            ScaleOrder::PackedExponents => [across.div_ceil(WORD), rows.next_multiple_of(WORD)],
            ScaleOrder::Swizzled => [rows.next_multiple_of(TILE_ROWS), across.next_multiple_of(WORD)],
        }
    }

    /// Rearranges the encoders' scales for any number of experts. `None` if one is not a power of two, and must be.
    pub fn arrange(self, row_major: Vec<u8>) -> Option<Vec<u8>> {
        if self.is_row_major() {
            return Some(row_major);
        }
        let source = Self { order: ScaleOrder::RowMajor, ..self };
        let [_, across] = self.groups();
        let experts = row_major.len() / source.bytes();
        let mut arranged = vec![0; experts * self.bytes()];
        for (from, to) in row_major.chunks(source.bytes()).zip(arranged.chunks_mut(self.bytes())) {
            for row in 0..self.matrices * self.rows {
                let matrix = row / self.rows;
                let group_row = row % self.rows / self.group_height();
                let first = source.row_major_index(matrix, group_row, 0);
                for column in 0..across {
                    let scale = &from[(first + column) * self.scale_type.size()..];
                    to[self.byte_offset(row, column)] =
                        if self.scale_type == ScaleType::E4m3 { scale[0] } else { self.scale_type.exponent(scale)? };
                }
            }
        }
        Some(arranged)
    }

    /// The scale of one group of one of an expert's matrices. NaN if the rows that should share it do not.
    pub(super) fn value(self, stored: &[u8], matrix: usize, group_row: usize, group_column: usize) -> f32 {
        if self.is_row_major() {
            let index = self.row_major_index(matrix, group_row, group_column);
            return self.scale_type.read(&stored[index * self.scale_type.size()..]);
        }
        let byte_of = |row: usize| stored[self.byte_offset(matrix * self.rows + row, group_column)];
        if self.scale_type == ScaleType::E4m3 {
            return self.scale_type.read(&[byte_of(group_row)]);
        }
        let first_row = group_row * self.group_height();
        let end_row = self.rows.min(first_row + self.group_height());
        let exponent = byte_of(first_row);
        let is_shared = (first_row..end_row).all(|row| byte_of(row) == exponent);
        if is_shared { e8m0_value(exponent) } else { f32::NAN }
    }

    /// How many groups one matrix has, down and across.
    fn groups(self) -> [usize; 2] {
        self.format.scale_shape(self.rows, self.columns)
    }

    fn group_height(self) -> usize {
        self.format.group_shape(self.columns)[0]
    }

    /// The size of one expert's scales.
    fn bytes(self) -> usize {
        self.shape().iter().product::<usize>() * self.dtype().bitsize() / 8
    }

    /// A group's place among row-major scales.
    fn row_major_index(self, matrix: usize, group_row: usize, group_column: usize) -> usize {
        let [down, across] = self.groups();
        (matrix * down + group_row) * across + group_column
    }

    /// Where Blackwell has the byte for a row of values and a column of scales.
    fn byte_offset(self, row: usize, column: usize) -> usize {
        let [_, width] = self.shape();
        let word = match self.order {
            ScaleOrder::PackedExponents => column / WORD * width + row,
            ScaleOrder::Swizzled => {
                let tile = row / TILE_ROWS * (width / WORD) + column / WORD;
                let within_tile = row % INTERLEAVE * (TILE_ROWS / INTERLEAVE) + row % TILE_ROWS / INTERLEAVE;
                tile * TILE_ROWS + within_tile
            }
            ScaleOrder::RowMajor => unreachable!("row-major scales are not stored as exponents for each row"),
        };
        word * WORD + column % WORD
    }
}
