//! The files of an output, and the tensors in them.

use std::ops::Range;

use narrowcast_checkpoint::{Dtype, ScaleGrid, encode_header_with};
use narrowcast_codec::Component;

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

/// A weight, or a stack of them, as it is written: first the values or codes, then any side tensors.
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
    /// The other components of a quantized weight, in the order of its format.
    pub side_tensors: Vec<(Component, OutputTensor)>,
    /// The order of the scales, in a rank's file.
    pub grid: Option<Box<ScaleGrid>>,
    /// Safetensors allows no gaps, so in a rank's file these zeros follow each tensor to align what is next.
    pub(super) padding: Vec<Option<OutputTensor>>,
}

impl Item {
    pub(super) fn new(
        weights: Vec<usize>,
        values: OutputTensor,
        mut side_tensors: Vec<(Component, OutputTensor)>,
    ) -> Self {
        // A large model has a hundred thousand of these.
        side_tensors.shrink_to_fit();
        Self { weights, cuts: Vec::new(), transposed: false, values, side_tensors, grid: None, padding: Vec::new() }
    }

    pub(super) fn padded(self) -> Self {
        let after = |tensor: &OutputTensor| {
            let gap = tensor.bytes().next_multiple_of(ALIGNMENT) - tensor.bytes();
            (gap > 0).then(|| OutputTensor {
                name: format!("{}.padding", tensor.name),
                dtype: Dtype::U8,
                shape: vec![gap],
            })
        };
        Self { padding: self.unpadded().map(after).collect(), ..self }
    }

    /// Its tensors, in file order.
    pub fn tensors(&self) -> impl Iterator<Item = &OutputTensor> {
        self.unpadded().enumerate().flat_map(|(place, tensor)| [tensor].into_iter().chain(self.padding_after(place)))
    }

    /// Whether each row that is written has a row of one weight and then one of the next, as where gate and up are `[in, out]`.
    pub fn joins_pairs(&self) -> bool {
        self.transposed && self.weights.len() == 2 * self.values.shape[0]
    }

    /// The scales of its groups, if it is quantized.
    pub fn scales(&self) -> Option<&OutputTensor> {
        self.side_tensors.iter().find(|(component, _)| *component == Component::GroupScales).map(|(_, tensor)| tensor)
    }

    /// Whether it has NVFP4's scale for the whole tensor.
    pub fn has_divisor(&self) -> bool {
        self.side_tensors.iter().any(|(component, _)| *component == Component::TensorDivisor)
    }

    /// All that follows the values, given the scales of each weight in turn, and NVFP4's divisors: each weight's,
    /// then any of the inputs. `None` if the grid cannot hold those scales.
    pub fn trailer(&self, scales: Vec<u8>, divisors: &[f32]) -> Option<Vec<u8>> {
        let mut scales = if let Some(grid) = &self.grid { grid.arrange(scales)? } else { scales };
        let zeros = |place| vec![0; self.padding_after(place).map_or(0, OutputTensor::bytes)];
        let mut trailer = zeros(0);
        for (place, (component, _)) in self.side_tensors.iter().enumerate() {
            match component {
                // Moving them saves a copy of the largest buffer that a writer holds.
                Component::GroupScales => {
                    scales.splice(..0, trailer);
                    trailer = std::mem::take(&mut scales);
                }
                Component::TensorDivisor => {
                    trailer.extend(divisors[..self.weights.len()].iter().flat_map(|divisor| divisor.to_le_bytes()))
                }
                Component::InputDivisor => trailer.extend(divisors[self.weights.len()].to_le_bytes()),
                Component::Shape => {
                    let rows = self.values.shape[0];
                    for side in [rows, 2 * self.values.bytes() / rows] {
                        trailer.extend((side as u64).to_le_bytes());
                    }
                }
                Component::Codes | Component::TensorScale | Component::ZeroPoints | Component::GroupIndices => {
                    unreachable!("no written format has this beside its codes")
                }
            }
            trailer.extend(zeros(place + 1));
        }
        assert_eq!(
            self.values.bytes() + trailer.len(),
            self.bytes() as usize,
            "the header gives {} another size",
            self.values.name
        );
        Some(trailer)
    }

    fn unpadded(&self) -> impl Iterator<Item = &OutputTensor> {
        [&self.values].into_iter().chain(self.side_tensors.iter().map(|(_, tensor)| tensor))
    }

    fn padding_after(&self, place: usize) -> Option<&OutputTensor> {
        self.padding.get(place)?.as_ref()
    }

    /// How it is stored, for reports, given the action of its weights: `bf16`, `fp8-block` and so on.
    pub fn storage(&self, action: Action) -> String {
        action.format().map_or_else(|| self.values.dtype.to_string().to_lowercase(), |format| format.to_string())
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
