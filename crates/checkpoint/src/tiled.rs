//! Collects the rectangles that ranks hold of ordinary tensors, until those are whole.

use std::collections::BTreeMap;
use std::ops::Range;

use safetensors::Dtype;

use crate::assembly::FIRST_ASSEMBLY;
use crate::assembly::{Assembly, RowDecoder, Tile};
use crate::tensor::as_matrix;
use crate::{Span, Tensor};

/// A tensor is missing, or lacks the type or shape that a descriptor implies.
pub(crate) struct Mismatch {
    pub tensor: String,
}

/// Ordinary tensors by name, as far as the fragments that were added hold them.
#[derive(Default)]
pub(crate) struct TiledTensors(BTreeMap<String, TiledTensor>);

struct TiledTensor {
    dtype: Dtype,
    shape: Vec<usize>,
    tiles: Vec<Tile>,
}

/// What one rank holds of an ordinary tensor in one place.
pub(crate) struct Fragment {
    /// The name, type and shape are those of the whole ordinary tensor.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub rows: Range<usize>,
    /// Counted in elements of `dtype`.
    pub columns: Range<usize>,
    pub span: Span,
    pub decoder: Option<RowDecoder>,
}

impl TiledTensors {
    pub fn add(&mut self, fragment: Fragment) -> Result<(), Mismatch> {
        let Fragment { name, dtype, shape, rows, columns, span, decoder } = fragment;
        let empty = || TiledTensor { dtype, shape: shape.clone(), tiles: Vec::new() };
        let tensor = self.0.entry(name.clone()).or_insert_with(empty);
        if tensor.dtype != dtype || tensor.shape != shape {
            return Err(Mismatch { tensor: name });
        }
        let element_bytes = dtype.bitsize() / 8;
        let bytes = columns.start * element_bytes..columns.end * element_bytes;
        let is_copy = tensor.tiles.iter().any(|tile| tile.rows == rows && tile.bytes == bytes);
        tensor.tiles.push(Tile { span, rows, stride: bytes.len(), bytes, decoder, is_copy });
        Ok(())
    }

    /// The name of a tensor that its fragments do not add up to, if there is one.
    pub fn find_incomplete(&self) -> Option<&str> {
        let is_incomplete = |tensor: &TiledTensor| {
            let originals = tensor.tiles.iter().filter(|tile| !tile.is_copy);
            let covered: usize = originals.map(|tile| tile.rows.len() * tile.bytes.len()).sum();
            covered != tensor.shape.iter().product::<usize>() * (tensor.dtype.bitsize() / 8)
        };
        self.0.iter().find(|(_, tensor)| is_incomplete(tensor)).map(|(name, _)| name.as_str())
    }

    /// The tensors, and the assemblies of those that cannot be read straight from a file.
    pub fn finish(self) -> (Vec<Tensor>, Vec<Assembly>) {
        let mut tensors = Vec::new();
        let mut assemblies = Vec::new();
        for (name, TiledTensor { dtype, shape, tiles }) in self.0 {
            let span = if let [Tile { span, decoder: None, .. }] = tiles[..] {
                span
            } else {
                let shard = FIRST_ASSEMBLY + assemblies.len();
                let [rows, columns] = as_matrix(&shape);
                let row_bytes = columns * dtype.bitsize() / 8;
                assemblies.push(Assembly { row_bytes, tiles, constant: Vec::new() });
                Span { shard, offset: 0, len: rows * row_bytes }
            };
            tensors.push(Tensor { name, dtype, shape, span });
        }
        (tensors, assemblies)
    }
}
