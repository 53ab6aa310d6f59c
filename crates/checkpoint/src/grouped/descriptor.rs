//! The descriptor of a grouped folder, which says where each expert is.

use std::collections::BTreeSet;
use std::ops::Range;

use narrowcast_codec::Format;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use twox_hash::XxHash3_64;

use super::scale_grid::ScaleOrder;
use super::{ScaleGrid, Stack};
use crate::scale_type_of;

/// The largest count or width that a descriptor may claim, so that products of two of them cannot overflow.
const MAX_DIMENSION: usize = 1 << 24;

/// What stands in a grouped folder for the config and the index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grouped {
    /// The version of this format.
    pub version: u32,
    /// `grouped`, `grouped-sm100` or `grouped-sm100-deepgemm`.
    pub layout: String,
    /// Routed experts in a layer.
    pub experts: usize,
    /// How many values an expert reads and writes. In most models that is the width of the residual stream.
    pub hidden: usize,
    /// A whole expert's width.
    pub width: usize,
    /// Whether experts have only an up and a down projection.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ungated: bool,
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
    /// An expert's matrices in the ordinary checkpoint: gate, up and down, or two where gate and up are one or there is no gate.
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

impl Grouped {
    /// The version that is written.
    pub const VERSION: u32 = 1;

    /// The order of MXFP4's scales, if the layout is a known one.
    fn mxfp4_order(&self) -> Option<ScaleOrder> {
        match self.layout.as_str() {
            "grouped" => Some(ScaleOrder::RowMajor),
            "grouped-sm100" => Some(ScaleOrder::Swizzled),
            "grouped-sm100-deepgemm" => Some(ScaleOrder::PackedExponents),
            _ => None,
        }
    }

    /// Whether these layouts hold experts in a format.
    pub fn holds(format: Format) -> bool {
        ScaleGrid::supports(format)
    }

    /// What each rank's file has under `__metadata__`. Shapes alone cannot tell it from the file of another rank or
    /// placement.
    pub fn rank_metadata(&self) -> Vec<[(&'static str, String); 2]> {
        let placement: Vec<_> = self.layers.iter().map(|layer| (&layer.slots, &layer.slices)).collect();
        let hash = XxHash3_64::oneshot(json!(placement).to_string().as_bytes());
        (0..self.ranks.len()).map(|rank| [("rank", rank.to_string()), ("placement", format!("{hash:016x}"))]).collect()
    }

    /// A rank's two stacks in a layer, and the experts in their slots.
    pub fn stacks<'a>(&self, layer: &'a GroupedLayer, rank: usize) -> ([Stack; 2], &'a [usize]) {
        let ranks_per_group = layer.slices.len();
        let [start, end] = layer.slices[rank % ranks_per_group];
        let experts = &layer.slots[rank / ranks_per_group];

        // The down projection comes last. Where gate and up are one matrix, it has a row of each per unit of width.
        let down = layer.matrices.len() - 1;
        let rows_per_unit = if down == 1 && !self.ungated { 2 } else { 1 };
        let w13_cut = [rows_per_unit * start..rows_per_unit * end, 0..self.hidden];
        let w13 = self.stack(layer, "w13", 0..down, w13_cut, [rows_per_unit * self.width, self.hidden]);
        let w2 = self.stack(layer, "w2", down..down + 1, [0..self.hidden, start..end], [self.hidden, self.width]);
        ([w13, w2], experts)
    }

    fn stack(
        &self,
        layer: &GroupedLayer,
        leaf: &str,
        matrices: Range<usize>,
        cut: [Range<usize>; 2],
        whole: [usize; 2],
    ) -> Stack {
        let [rows, columns] = &cut;
        let grid = layer
            .format()
            .and_then(|format| ScaleGrid::new(format, matrices.len(), rows.len(), columns.len(), self.mxfp4_order()?));
        Stack { name: format!("{}.{leaf}", layer.module), matrices, cut, whole, grid }
    }

    /// Whether a layer that was read from a file places every expert whole. [`Self::stacks`] relies on that.
    pub(super) fn is_valid(&self, layer: &GroupedLayer) -> bool {
        let has_known_layout = self.mxfp4_order().is_some();
        let has_usable_sizes =
            [self.experts, self.hidden, self.width].iter().all(|size| (1..=MAX_DIMENSION).contains(size));
        let has_gate_up_and_down = (2..=3).contains(&layer.matrices.len());
        let column_multiple = layer.format().map_or(1, Format::column_multiple);
        let has_whole_groups =
            self.hidden.is_multiple_of(column_multiple) && self.width.is_multiple_of(column_multiple);
        let has_a_file_per_rank = layer.slots.len() * layer.slices.len() == self.ranks.len();

        has_known_layout
            && has_usable_sizes
            && has_gate_up_and_down
            && has_whole_groups
            && has_a_file_per_rank
            && layer.has_known_types()
            && layer.slices_cover(self.width)
            && layer.slots_cover(self.experts)
    }
}

impl GroupedLayer {
    fn format(&self) -> Option<Format> {
        Format::named(self.format.as_deref()?).filter(|&format| Grouped::holds(format))
    }

    fn has_known_types(&self) -> bool {
        match self.format() {
            Some(_) => self.scale_dtype.and_then(scale_type_of).is_some(),
            None => self.format.is_none() && self.scale_dtype.is_none(),
        }
    }

    /// Whether the slices follow each other from 0 to `width`, and cut no group that shares a scale.
    fn slices_cover(&self, width: usize) -> bool {
        let [_, column_step] = self.format().map_or([1, 1], Format::slice_steps);
        let mut covered = 0;
        for &[start, end] in &self.slices {
            if start != covered || end <= start || !start.is_multiple_of(column_step) {
                return false;
            }
            covered = end;
        }
        covered == width
    }

    /// Whether the slots hold each of the experts at least once, and no other.
    fn slots_cover(&self, experts: usize) -> bool {
        let placed: BTreeSet<usize> = self.slots.iter().flatten().copied().collect();
        placed.into_iter().eq(0..experts)
    }
}
