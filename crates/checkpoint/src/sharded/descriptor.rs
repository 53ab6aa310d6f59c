//! The descriptor of a folder of rank files, and where it puts each slice.

use std::ops::Range;

use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::tensor::as_matrix;

/// Stands for an expert's number in the name of a part.
pub const EXPERT_MARK: &str = "{expert}";
/// The largest size that a descriptor may claim.
const MAX_SIZE: usize = 1 << 20;
/// A tower's convolution over frames has this many.
const MAX_AXES: usize = 5;
/// The most values of one part, so that no size in bytes overflows.
const MAX_VALUES: u128 = 1 << 56;
/// A loader that looks for an ordinary checkpoint fails on this name, rather than take the ranks' slices for one.
const NO_SUCH_FILE: &str = "these-are-rank-files--serve-them-with-vllm--load-format-sharded_state.safetensors";

/// What says how a folder's rank files were cut from an ordinary checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sharded {
    /// The version of this format.
    pub version: u32,
    /// The release of vLLM whose names the ranks' tensors have.
    pub vllm: String,
    /// How the model is divided.
    pub split: RankSplit,
    /// Each rank's files.
    pub ranks: Vec<Vec<String>>,
    /// The files of the ordinary tensors that `tensors` does not give back. vLLM does not read them.
    pub rest: Vec<String>,
    /// The tensors that every rank has, as far as they hold plain slices.
    pub tensors: Vec<RankTensor>,
}

/// How a model is divided among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RankSplit {
    /// The number of ranks.
    pub ranks: usize,
    /// Routed experts in a layer.
    pub experts: usize,
    /// Whether each rank has some of the experts whole, rather than a slice of them all.
    pub expert_parallel: bool,
}

/// A tensor that every rank has: its parts one below the other and, in a stack, those again for each of its experts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankTensor {
    /// Its name in a rank's files.
    pub name: String,
    /// Its type there, which has the size of its parts' types.
    pub dtype: Dtype,
    /// Whether its first axis is the rank's experts.
    pub stacked: bool,
    /// What it is made of.
    pub parts: Vec<TensorPart>,
}

/// Some rows of an ordinary tensor, of which each rank has a slice.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorPart {
    /// The ordinary tensor's name. In a stack, it has [`EXPERT_MARK`].
    pub name: String,
    /// Its type.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Vec<usize>,
    /// The rows.
    pub rows: Range<usize>,
    /// How they are sliced.
    pub slicing: Slicing,
}

/// How a matrix is sliced. Neighbouring ranks have the same slice where there are fewer slices than ranks.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Slicing {
    /// The side that is divided.
    pub axis: Axis,
    /// How many slices there are.
    pub ways: usize,
    /// The size of each. The last may be short.
    pub each: usize,
    /// Zeros bring a slice up to so many rows.
    pub min_rows: usize,
}

/// A side of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Axis {
    /// Its first axis.
    Rows,
    /// All its other axes.
    Columns,
}

/// A slice of a part, and its place in a rank's tensor.
pub struct Placed {
    /// An index into the tensor's parts.
    pub part: usize,
    /// The expert, in a stack.
    pub expert: Option<usize>,
    /// The rows of the ordinary tensor.
    pub rows: Range<usize>,
    /// Its columns.
    pub columns: Range<usize>,
    /// The row that it starts at, counted through all experts.
    pub first_row: usize,
}

impl Sharded {
    /// The version that is written.
    pub const VERSION: u32 = 1;
    /// The name of the layout.
    pub const LAYOUT: &str = "vllm-sharded";

    /// The folder's index, which is there only to stop every other loader.
    pub fn index() -> Value {
        json!({"metadata": {}, "weight_map": {"lm_head.weight": NO_SUCH_FILE}})
    }

    /// Whether a descriptor that was read from a file is safe to compute with.
    pub(super) fn is_valid(&self) -> bool {
        let is_valid_part = |tensor: &RankTensor, TensorPart { dtype, shape, rows, slicing, .. }: &TensorPart| {
            let mut sizes = shape.iter().chain([&slicing.ways, &slicing.each]);
            shape.len() <= MAX_AXES
                && sizes.all(|size| (1..=MAX_SIZE).contains(size))
                && shape.iter().map(|&side| side as u128).product::<u128>() <= MAX_VALUES
                && slicing.min_rows <= MAX_SIZE
                && rows.start < rows.end
                && rows.end <= as_matrix(shape)[0]
                && dtype.bitsize() == tensor.dtype.bitsize()
                && dtype.bitsize().is_multiple_of(8)
        };
        let is_valid_tensor = |tensor: &RankTensor| {
            !tensor.parts.is_empty() && tensor.parts.iter().all(|part| is_valid_part(tensor, part))
        };
        (1..=MAX_SIZE).contains(&self.split.ranks)
            && self.split.ranks == self.ranks.len()
            && self.split.experts <= MAX_SIZE
            && self.tensors.iter().all(is_valid_tensor)
    }
}

impl RankSplit {
    /// A rank's experts. Where they do not divide evenly, the first ranks have one more.
    pub fn experts_of(self, rank: usize) -> Range<usize> {
        let start = |rank: usize| rank * (self.experts / self.ranks) + rank.min(self.experts % self.ranks);
        if self.expert_parallel { start(rank)..start(rank + 1) } else { 0..self.experts }
    }
}

impl TensorPart {
    /// The rows and columns that a rank has of it.
    fn slice(&self, split: RankSplit, rank: usize) -> (Range<usize>, Range<usize>) {
        let index = rank * self.slicing.ways / split.ranks;
        let within = |whole: Range<usize>| {
            let edge = |index: usize| whole.end.min(whole.start + index * self.slicing.each);
            edge(index)..edge(index + 1)
        };
        let [_, columns] = as_matrix(&self.shape);
        match self.slicing.axis {
            Axis::Rows => (within(self.rows.clone()), 0..columns),
            Axis::Columns => (self.rows.clone(), within(0..columns)),
        }
    }

    /// The ordinary tensor's name, for one expert in a stack.
    pub fn name_for(&self, expert: Option<usize>) -> String {
        expert.map_or_else(|| self.name.clone(), |expert| self.name.replace(EXPERT_MARK, &expert.to_string()))
    }
}

impl RankTensor {
    /// Its shape on a rank.
    pub fn shape(&self, split: RankSplit, rank: usize) -> Vec<usize> {
        let first = &self.parts[0];
        let mut shape = first.shape.clone();
        let rows = self.parts.iter().map(|part| part.slice(split, rank).0.len().max(part.slicing.min_rows)).sum();
        if first.slicing.axis == Axis::Columns {
            shape = vec![rows, first.slice(split, rank).1.len()];
        } else if let Some(first_axis) = shape.first_mut() {
            *first_axis = rows;
        }
        self.stacked.then(|| split.experts_of(rank).len()).into_iter().chain(shape).collect()
    }

    /// The slices that a rank has, in order.
    pub fn placed(&self, split: RankSplit, rank: usize) -> Vec<Placed> {
        let experts = if self.stacked { split.experts_of(rank).map(Some).collect() } else { vec![None] };
        let mut placed = Vec::new();
        let mut first_row = 0;
        for expert in experts {
            for (index, part) in self.parts.iter().enumerate() {
                let (rows, columns) = part.slice(split, rank);
                let height = rows.len().max(part.slicing.min_rows);
                if !rows.is_empty() && !columns.is_empty() {
                    placed.push(Placed { part: index, expert, rows, columns, first_row });
                }
                first_row += height;
            }
        }
        placed
    }

    /// The elements in one of its rows, given its shape on a rank.
    pub fn columns_in(&self, shape: &[usize]) -> usize {
        as_matrix(&shape[usize::from(self.stacked)..])[1]
    }
}
