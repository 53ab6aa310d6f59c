//! The tensors in which one rank keeps a projection of all its experts.

use std::ops::Range;

use narrowcast_codec::{Codec, Format};
use safetensors::Dtype;

use super::ScaleGrid;

/// `w13` or `w2` on one rank.
pub struct Stack {
    /// Its name, before `_weight`.
    pub name: String,
    /// Which of the layer's `matrices` each slot has, one below the other.
    pub matrices: Range<usize>,
    /// The rows and columns that it takes of each.
    pub cut: [Range<usize>; 2],
    /// The shape that each has whole.
    pub whole: [usize; 2],
    /// The order of a slot's scales, if it has any.
    pub grid: Option<ScaleGrid>,
}

impl Stack {
    /// The rows of a slot.
    pub fn rows(&self) -> usize {
        let [rows, _] = &self.cut;
        self.matrices.len() * rows.len()
    }

    /// The name, type and shape of its weights. Unquantized ones have no fixed type.
    pub fn values(&self, slots: usize) -> (String, Option<Dtype>, Vec<usize>) {
        let [_, columns] = &self.cut;
        let dtype = self.grid.map(|grid| dtype_of_codes(grid.format));
        let shape = vec![slots, self.rows(), self.stored_columns(columns.len())];
        (format!("{}_weight", self.name), dtype, shape)
    }

    /// The name, type and shape of its scales.
    pub fn scales(&self, slots: usize) -> Option<(String, Dtype, Vec<usize>)> {
        let grid = self.grid?;
        // The engines' parameter for block scales has this ending, though its values multiply.
        let suffix = if grid.format == Format::Fp8Block { "_inv" } else { "" };
        let [rows, columns] = grid.shape();
        Some((format!("{}_weight_scale{suffix}", self.name), grid.dtype(), vec![slots, rows, columns]))
    }

    /// The name and shape of NVFP4's divisors, which are F32. A slot has one for each of its matrices.
    pub fn divisors(&self, slots: usize) -> Option<(String, Vec<usize>)> {
        let has_them = self.grid?.format == Format::Nvfp4;
        has_them.then(|| (format!("{}_weight_global_scale", self.name), vec![slots, self.matrices.len()]))
    }

    /// How many stored elements hold so many columns of weights. One may pack several codes.
    pub(super) fn stored_columns(&self, columns: usize) -> usize {
        self.grid.map_or(columns, |grid| grid.format.code_bytes(1, columns) * 8 / dtype_of_codes(grid.format).bitsize())
    }
}

fn dtype_of_codes(format: Format) -> Dtype {
    match format.codec() {
        Codec::Fp8 => Dtype::F8_E4M3,
        Codec::Mxfp4 | Codec::Nvfp4 => Dtype::U8,
        Codec::Int4 => Dtype::I32,
    }
}
