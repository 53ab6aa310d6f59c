//! The grouped layouts' descriptor, and the tensors that it implies. `formats/layouts.md` specifies them.

mod open;
mod scale_grid;

use std::ops::Range;

use narrowcast_codec::{Codec, Format};
pub(crate) use open::open;
use safetensors::Dtype;
pub use scale_grid::ScaleGrid;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// What stands in a grouped folder for the config and the index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grouped {
    /// The version of this format.
    pub version: u32,
    /// `grouped` or `grouped-sm100`.
    pub layout: String,
    /// Routed experts in a layer.
    pub experts: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// A whole expert's width.
    pub width: usize,
    /// The files of all other tensors.
    pub common: Vec<String>,
    /// Each rank's file.
    pub ranks: Vec<String>,
    /// The layers that have experts.
    pub layers: Vec<GroupedLayer>,
    /// The model's `config.json`.
    pub config: Map<String, Value>,
}

/// One layer's experts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupedLayer {
    /// The layer's number.
    pub layer: usize,
    /// What its tensors' names start with.
    pub module: String,
    /// An expert's matrices in the ordinary checkpoint: gate, up and down, or two where gate and up are one.
    pub matrices: Vec<String>,
    /// The name of its format, unless it is unquantized.
    pub format: Option<String>,
    /// The type of its scales in the ordinary checkpoint.
    pub scale_dtype: Option<Dtype>,
    /// For each group of ranks, the expert in each of its slots.
    pub slots: Vec<Vec<usize>>,
    /// For each rank of a group, where its part of the width starts and ends.
    pub slices: Vec<[usize; 2]>,
}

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

impl Grouped {
    /// What each rank's file has under `__metadata__`. Files of other ranks or placements have the same shapes.
    pub fn marks(&self) -> Vec<[(&'static str, String); 2]> {
        let placement =
            serde_json::json!(Vec::from_iter(self.layers.iter().map(|layer| (&layer.slots, &layer.slices))));
        let digest = format!("{:016x}", twox_hash::XxHash3_64::oneshot(placement.to_string().as_bytes()));
        (0..self.ranks.len()).map(|rank| [("rank", rank.to_string()), ("placement", digest.clone())]).collect()
    }

    /// The version that is written.
    pub const VERSION: u32 = 1;
    /// The `layout` with Blackwell's scales.
    pub const BLACKWELL: &str = "grouped-sm100";

    /// Whether these layouts hold experts in a format.
    pub fn holds(format: Format) -> bool {
        ScaleGrid::new(format, 1, [1, 1], false).is_some()
    }

    /// A rank's two stacks in a layer, and the experts in their slots.
    pub fn stacks<'a>(&self, layer: &'a GroupedLayer, rank: usize) -> ([Stack; 2], &'a [usize]) {
        let [start, end] = layer.slices[rank % layer.slices.len()];
        let down = layer.matrices.len() - 1;
        // Where gate and up are one matrix, it has a row of each for every unit of width.
        let rows = 2 / down;
        let stack = |leaf: &str, matrices: Range<usize>, cut: [Range<usize>; 2], whole| {
            let matrix = cut.clone().map(|range| range.len());
            let for_blackwell = self.layout == Self::BLACKWELL;
            let grid = layer.format().and_then(|format| ScaleGrid::new(format, matrices.len(), matrix, for_blackwell));
            Stack { name: format!("{}.{leaf}", layer.module), matrices, cut, whole, grid }
        };
        let stacks = [
            stack("w13", 0..down, [rows * start..rows * end, 0..self.hidden], [rows * self.width, self.hidden]),
            stack("w2", down..down + 1, [0..self.hidden, start..end], [self.hidden, self.width]),
        ];
        (stacks, &layer.slots[rank / layer.slices.len()])
    }
}

impl GroupedLayer {
    fn format(&self) -> Option<Format> {
        Format::named(self.format.as_deref()?).filter(|&format| Grouped::holds(format))
    }
}

impl Stack {
    /// The rows of a slot.
    pub fn rows(&self) -> usize {
        self.matrices.len() * self.cut[0].len()
    }

    /// The name and shape of its values or codes, and the type of codes.
    pub fn values(&self, slots: usize) -> (String, Option<Dtype>, Vec<usize>) {
        let columns = self.grid.map_or(self.cut[1].len(), |grid| grid.format.code_bytes(1, self.cut[1].len()));
        let dtype = self.grid.map(|grid| match grid.format.codec() {
            Codec::Fp8 => Dtype::F8_E4M3,
            Codec::Mxfp4 => Dtype::U8,
        });
        (format!("{}_weight", self.name), dtype, vec![slots, self.rows(), columns])
    }

    /// The name, type and shape of its scales.
    pub fn scales(&self, slots: usize) -> Option<(String, Dtype, Vec<usize>)> {
        let grid = self.grid?;
        // The engines' parameter for block scales has this ending, though its values multiply.
        let ending = if grid.format == Format::Fp8Block { "_inv" } else { "" };
        Some((format!("{}_weight_scale{ending}", self.name), grid.dtype(), [&[slots], &grid.shape()[..]].concat()))
    }
}
