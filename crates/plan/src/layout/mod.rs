//! Cuts the output's tensors into shards. `naming` gives the tensors, and `grouped` and `sharded` the files of the ranks.

mod grouped;
pub(crate) mod item;
pub(crate) mod naming;
pub(crate) mod sharded;

use std::cmp::Reverse;
use std::collections::HashMap;

use narrowcast_checkpoint::Grouped;
use narrowcast_engines::Parallel;

use self::item::{Item, OutputShard};
use self::naming::Naming;
use crate::{Error, Placement, Recipe};

const DEFAULT_SHARD_SIZE: u64 = 2_000_000_000;

/// The files, and a grouped layout's descriptor, which still lacks the config.
pub(crate) fn lay_out(
    naming: &Naming,
    recipe: &Recipe,
    placement: Option<&Placement>,
    parallel: Parallel,
) -> Result<(Vec<OutputShard>, Option<Grouped>), Error> {
    let shard_size = shard_size(recipe);
    let Some((layout, placement)) = recipe.layout.filter(|layout| layout.is_grouped()).zip(placement) else {
        return Ok((fill_shards(unbroken_runs(naming, naming.items(|_| true)?), shard_size, numbered("model")), None));
    };
    let (descriptor, ranks) = grouped::lay_out(naming, layout, placement, parallel)?;
    let common_items = unbroken_runs(naming, naming.items(|role| !role.is_routed())?);
    let mut shards = fill_shards(common_items, shard_size, numbered("common/part"));
    let common = shards.iter().map(|shard| shard.file.clone()).collect();
    shards.extend(ranks);
    Ok((shards, Some(Grouped { common, ..descriptor })))
}

pub(crate) fn shard_size(recipe: &Recipe) -> u64 {
    recipe.shard_size.unwrap_or(DEFAULT_SHARD_SIZE)
}

/// Names files as transformers does.
fn numbered(stem: &str) -> impl Fn(usize, usize) -> String {
    move |index, count| format!("{stem}-{:05}-of-{count:05}.safetensors", index + 1)
}

/// The items, in the runs that no end of a shard may cut.
///
/// Matrices that share NVFP4's scale for the whole tensor stay together, with all that lies between them. Every shard can
/// then be written, resumed or left to another machine by itself.
fn unbroken_runs(naming: &Naming, items: Vec<Item>) -> impl Iterator<Item = Vec<Item>> + use<> {
    let key_of =
        |item: &Item| item.has_divisor().then(|| naming.model.tensor_scale_key(&naming.model.weights[item.weights[0]]));
    let last_places: HashMap<_, _> =
        items.iter().enumerate().filter_map(|(place, item)| Some((key_of(item)?, place))).collect();
    let mut runs: Vec<Vec<Item>> = Vec::new();
    let mut end_of_run = 0;
    for (place, item) in items.into_iter().enumerate() {
        if place >= end_of_run {
            runs.push(Vec::with_capacity(1));
        }
        end_of_run = end_of_run.max(key_of(&item).map_or(place, |key| last_places[&key]) + 1);
        runs.last_mut().expect("one was just opened").push(item);
    }
    runs.into_iter()
}

/// `name` is given a file's index and the number of files.
fn fill_shards(
    runs: impl Iterator<Item = Vec<Item>>,
    shard_size: u64,
    name: impl Fn(usize, usize) -> String,
) -> Vec<OutputShard> {
    let mut shards: Vec<Vec<Item>> = Vec::new();
    let mut filled = 0;
    for run in runs {
        let bytes: u64 = run.iter().map(Item::bytes).sum();
        if shards.is_empty() || filled + bytes > shard_size {
            shards.push(Vec::new());
            filled = 0;
        }
        filled += bytes;
        shards.last_mut().expect("one was just opened").extend(run);
    }
    let count = shards.len();
    let named = shards.into_iter().enumerate().map(|(index, mut items)| {
        items.shrink_to_fit();
        items.sort_by_cached_key(alignment_order);
        OutputShard { file: name(index, count), metadata: Vec::new(), items }
    });
    named.collect()
}

/// Safetensors allows no padding, so 64-bit types go first, and whatever would misalign its successors goes last.
fn alignment_order(item: &Item) -> impl Ord + use<> {
    let is_wide = item.values.dtype.bitsize() > 32;
    let kept_alignment = item.tensors().map(|tensor| tensor.bytes().trailing_zeros()).min().unwrap_or(0);
    Reverse((is_wide, kept_alignment.min(align_of::<f32>().trailing_zeros())))
}
