//! The files of an output, and the tensors in them.

use std::ops::Range;

use narrowcast_checkpoint::{Dtype, encode_header_with};
use narrowcast_codec::ScaleGrid;

use crate::Action;

/// In a rank's file, every tensor starts on a multiple of this.
const ALIGNMENT: usize = 256;
/// Its data starts on a page.
const PAGE: usize = 4096;

/// A tensor of the output.
#[derive(Clone, Debug)]
pub struct OutputTensor {
    /// Its name on disk.
    pub name: String,
    /// Its element type.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Vec<usize>,
}

impl OutputTensor {
    /// Its size on disk.
    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.bitsize() / 8
    }
}

/// The part of a weight that a rank takes.
#[derive(Clone, Debug)]
pub struct Cut {
    /// Its rows.
    pub rows: Range<usize>,
    /// Its columns.
    pub columns: Range<usize>,
    /// Whether another cut already counts these rows' changed values.
    pub repeats: bool,
    /// Whether zeros are written in its place.
    pub is_zero: bool,
}

/// A weight, or a stack of them, as it is written: first the values or codes, then any scales.
#[derive(Clone, Debug)]
pub struct Item {
    /// Indices into the model's weights, in the order that their data follows on.
    pub weights: Vec<usize>,
    /// What is taken of each. Empty if they are whole.
    pub cuts: Vec<Cut>,
    /// Whether each is written `[in, out]`.
    pub transposed: bool,
    /// The values or codes.
    pub values: OutputTensor,
    /// The scales.
    pub scales: Option<OutputTensor>,
    /// Their order, in a rank's file.
    pub grid: Option<ScaleGrid>,
    /// Safetensors allows no gaps, so these zeros follow the values and the scales to align what is next.
    pub(super) padding: [Option<Box<OutputTensor>>; 2],
}

impl Item {
    pub(super) fn new(weights: Vec<usize>, values: OutputTensor, scales: Option<OutputTensor>) -> Self {
        Self { weights, cuts: Vec::new(), transposed: false, values, scales, grid: None, padding: [None, None] }
    }

    pub(super) fn padded(self) -> Self {
        let after = |tensor: &OutputTensor| {
            let gap = tensor.bytes().next_multiple_of(ALIGNMENT) - tensor.bytes();
            (gap > 0).then(|| {
                Box::new(OutputTensor { name: format!("{}.padding", tensor.name), dtype: Dtype::U8, shape: vec![gap] })
            })
        };
        Self { padding: [after(&self.values), self.scales.as_ref().and_then(after)], ..self }
    }

    /// Its tensors, in file order.
    pub fn tensors(&self) -> impl Iterator<Item = &OutputTensor> {
        [Some(&self.values), self.padding[0].as_deref(), self.scales.as_ref(), self.padding[1].as_deref()]
            .into_iter()
            .flatten()
    }

    /// All that follows the values, given the scales of each weight in turn. `None` if the grid cannot hold those.
    pub fn trailer(&self, scales: Vec<u8>) -> Option<Vec<u8>> {
        let mut trailer = if let Some(grid) = self.grid { grid.arrange(scales)? } else { scales };
        let [before, after] =
            self.padding.each_ref().map(|padding| padding.as_ref().map_or(0, |padding| padding.bytes()));
        trailer.splice(..0, vec![0; before]);
        trailer.extend(vec![0; after]);
        Some(trailer)
    }

    /// How it is stored, for reports, given the action of its weights: `bf16`, `fp8-block` and so on.
    pub fn storage(&self, action: Action) -> String {
        action.format().map_or_else(|| self.values.dtype.to_string().to_lowercase(), |format| format.name().to_owned())
    }

    /// Its size on disk.
    pub fn bytes(&self) -> u64 {
        self.tensors().map(|tensor| tensor.bytes() as u64).sum()
    }
}

/// A file of the output.
#[derive(Clone, Debug)]
pub struct OutputShard {
    /// Its name.
    pub file: String,
    /// Its content, in file order.
    pub items: Vec<Item>,
    /// What its header has under `__metadata__`, beside the format.
    pub metadata: Vec<(&'static str, String)>,
}

impl OutputShard {
    /// Everything in the file before the data.
    pub fn header(&self) -> Vec<u8> {
        let tensors = self.items.iter().flat_map(Item::tensors);
        let mut header = encode_header_with(
            &self.metadata,
            tensors.map(|tensor| (tensor.name.as_str(), tensor.dtype, tensor.shape.as_slice())),
        );
        if self.items.iter().any(|item| !item.cuts.is_empty()) {
            let length = header.len().next_multiple_of(PAGE);
            header.resize(length, b' ');
            header[..8].copy_from_slice(&(length as u64 - 8).to_le_bytes());
        }
        header
    }

    /// The size of the data.
    pub fn data_bytes(&self) -> u64 {
        self.items.iter().map(Item::bytes).sum()
    }
}
