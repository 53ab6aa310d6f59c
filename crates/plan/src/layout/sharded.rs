//! vLLM's rank files. Each of their tensors becomes a weight that is put together from the source as it is read, and
//! so is written like any tensor that is copied.

use half::bf16;
use narrowcast_arch::{Role, Site, TensorSpec};
use narrowcast_checkpoint::{
    Assembly, Dtype, Placed, RankSplit, RowDecoder, Sharded, Tensor, TensorPart, Tile, as_matrix,
};
use narrowcast_codec::Component;
use narrowcast_engines::{ConstantTensor, Origin, RankState, SlicedTensor, VLLM_VERSION};
use narrowcast_weights::{Model, Weight};

use super::fill_shards;
use super::item::{Item, OutputShard, OutputTensor};
use super::naming::Naming;
use crate::Error;

/// Which of a model's weights go into which files.
pub(crate) struct RankFiles {
    /// It still lacks the files' names.
    descriptor: Sharded,
    /// The weights before this index are kept whole. Each rank's follow, as many for one as for another.
    first_of_ranks: usize,
}

impl RankFiles {
    /// Replaces a model's weights by those that are kept whole, and then those of each rank.
    pub fn gather(model: &mut Model, state: RankState) -> Self {
        let RankState { split, sliced, constants, is_kept_whole } = state;
        let constants: Vec<_> = constants.iter().map(|constant| constant_weight(model, constant)).collect();
        let mut of_ranks = Vec::new();
        for rank in 0..split.ranks {
            for tensor in &sliced {
                of_ranks.push(rank_weight(model, tensor, split, rank));
            }
            of_ranks.extend_from_slice(&constants);
        }
        let coarse_scales: Vec<_> = sliced.iter().flat_map(|tensor| coarse_scales(model, tensor)).collect();

        let divided = model.weights.iter().zip(&is_kept_whole).filter(|(_, is_whole)| !**is_whole);
        let shapes = Vec::from_iter(divided.filter_map(|(weight, _)| shape_record(model, weight)));

        let mut is_kept_whole = is_kept_whole.into_iter();
        model.weights.retain(|_| is_kept_whole.next() == Some(true));
        model.unpair_all_but_experts();
        model.weights.extend(coarse_scales.into_iter().chain(shapes));
        let first_of_ranks = model.weights.len();
        model.weights.extend(of_ranks);

        let tensors = sliced.into_iter().filter(|tensor| tensor.is_reversible).map(|tensor| tensor.described).collect();
        let descriptor = Sharded {
            version: Sharded::VERSION,
            vllm: VLLM_VERSION.to_owned(),
            split,
            ranks: Vec::new(),
            rest: Vec::new(),
            tensors,
        };
        Self { descriptor, first_of_ranks }
    }

    /// The files, and their descriptor.
    pub fn lay_out(self, naming: &Naming, shard_size: u64) -> Result<(Vec<OutputShard>, Sharded), Error> {
        let Self { mut descriptor, first_of_ranks } = self;
        let weights = &naming.model.weights;
        let per_rank = (weights.len() - first_of_ranks) / descriptor.split.ranks;
        let item = |index: usize| {
            let Weight { spec, dtype, .. } = &weights[index];
            let values = OutputTensor { name: spec.name.clone(), dtype: *dtype, shape: spec.shape.clone() };
            Item::new(vec![index], values, Vec::new())
        };
        let mut by_part = Vec::new();
        for rank in 0..descriptor.split.ranks {
            let first = first_of_ranks + rank * per_rank;
            let name = |part: usize, _| format!("model-rank-{rank}-part-{part}.safetensors");
            let mut files = fill_shards((first..first + per_rank).map(|index| vec![item(index)]), shard_size, name);
            files.iter_mut().for_each(|file| file.metadata = vec![("rank", rank.to_string())]);
            descriptor.ranks.push(files.iter().map(|file| file.file.clone()).collect());
            by_part.extend(files.into_iter().enumerate());
        }
        // Every rank's first part reads the same layers, and so on. In this order the source is read from disk once.
        by_part.sort_by_key(|(part, _)| *part);

        let whole = Naming { actions: &naming.actions[..first_of_ranks], ..*naming }.items(|_| true)?;
        let rest = fill_shards(super::unbroken_runs(naming, whole), shard_size, super::numbered("rest/part"));
        descriptor.rest = rest.iter().map(|file| file.file.clone()).collect();
        Ok((by_part.into_iter().map(|(_, file)| file).chain(rest).collect(), descriptor))
    }
}

fn rank_weight(model: &mut Model, tensor: &SlicedTensor, split: RankSplit, rank: usize) -> Weight {
    let described = &tensor.described;
    let shape = described.shape(split, rank);
    let columns = described.columns_in(&shape).max(1);
    let rows = shape.iter().product::<usize>() / columns;
    let mut tiles = Vec::new();
    for placed in described.placed(split, rank).iter().filter(|_| rank == 0 || !tensor.is_added_once) {
        let origin = tensor.origins[placed.part][placed.expert.unwrap_or(0)];
        tiles.push(tile(&described.parts[placed.part], placed, origin));
    }
    let row_bytes = columns * described.dtype.bitsize() / 8;
    let span = match &tiles[..] {
        // Whole rows of one tensor need no putting together.
        [Tile { span, decoder: None, .. }] if span.len == rows * row_bytes && tiles[0].rows.len() == rows => *span,
        _ => model.checkpoint.assemble(rows, Assembly { row_bytes, tiles, constant: Vec::new() }),
    };
    let like = &model.weights[tensor.weight];
    let spec = TensorSpec { name: described.name.clone(), shape, site: whole_layer(like), ..like.spec.clone() };
    Weight::unquantized(spec, like.source, described.dtype, span)
}

fn tile(part: &TensorPart, placed: &Placed, origin: Origin) -> Tile {
    let element = part.dtype.bitsize() / 8;
    let [whole_rows, whole_columns] = as_matrix(&part.shape);
    let first_row = placed.rows.start;
    let columns = placed.columns.clone();
    let stride = whole_columns * element;
    let width = columns.len() * element;
    let (span, decoder) = match origin {
        Origin::Plain(span) => {
            let start = first_row * stride + columns.start * element;
            (span.slice(start..start + (placed.rows.len() - 1) * stride + width), None)
        }
        Origin::Transposed(span) => {
            (span, Some(gathering(columns, element, move |row, column| column * whole_rows + first_row + row)))
        }
        Origin::Coarser { span, factor } => {
            let across = whole_columns.div_ceil(factor);
            let index = move |row, column| (first_row + row) / factor * across + column / factor;
            (span, Some(gathering(columns, element, index)))
        }
    };
    let rows = placed.first_row..placed.first_row + placed.rows.len();
    Tile { span, rows, bytes: 0..width, stride, decoder, is_copy: false }
}

/// Makes a row from single elements. `index` gives the place in the span of each, by its row in the tile and its column.
fn gathering(
    columns: std::ops::Range<usize>,
    element: usize,
    index: impl Fn(usize, usize) -> usize + Send + Sync + 'static,
) -> RowDecoder {
    Box::new(move |stored, row| {
        let mut bytes = Vec::with_capacity(columns.len() * element);
        for column in columns.clone() {
            bytes.extend_from_slice(&stored[index(row, column) * element..][..element]);
        }
        bytes
    })
}

fn constant_weight(model: &mut Model, tensor: &ConstantTensor) -> Weight {
    let constant = if tensor.dtype == Dtype::BF16 {
        bf16::from_f32(tensor.value).to_le_bytes().to_vec()
    } else {
        tensor.value.to_le_bytes().to_vec()
    };
    let span = model.checkpoint.assemble(1, Assembly { row_bytes: constant.len(), tiles: Vec::new(), constant });
    Weight::unquantized(TensorSpec::new(tensor.name.clone(), Role::KvScale, tensor.shape), 0, tensor.dtype, span)
}

/// Each expert's scales as they are stored, where the ranks have them on a finer grid.
fn coarse_scales(model: &Model, tensor: &SlicedTensor) -> Vec<Weight> {
    let like = &model.weights[tensor.weight];
    let mut weights = Vec::new();
    for (part, origins) in tensor.described.parts.iter().zip(&tensor.origins) {
        for (expert, origin) in origins.iter().enumerate() {
            let Origin::Coarser { span, factor } = *origin else { continue };
            let shape = part.shape.iter().map(|side| side.div_ceil(factor)).collect();
            let spec =
                TensorSpec { name: part.name_for(Some(expert)), shape, site: whole_layer(like), ..like.spec.clone() };
            weights.push(Weight::unquantized(spec, like.source, part.dtype, span));
        }
    }
    weights
}

/// The tensor that holds an INT4 matrix's shape. A rank has room for only one among fused matrices, and a repack writes
/// those of experts anew.
fn shape_record(model: &Model, weight: &Weight) -> Option<Weight> {
    let is_stored = weight.side_tensors.iter().any(|tensor| tensor.component == Component::Shape);
    (is_stored && !weight.spec.role.is_routed()).then(|| {
        let Tensor { shape, dtype, span, .. } = model.stored_tensor(weight, Component::Shape);
        let spec =
            TensorSpec { name: format!("{}_shape", weight.spec.name), shape: shape.clone(), ..weight.spec.clone() };
        Weight::unquantized(spec, weight.source, *dtype, *span)
    })
}

/// A weight's site without its expert, so that nothing stacks the tensor again.
fn whole_layer(weight: &Weight) -> Site {
    Site { expert: None, ..weight.spec.site }
}
