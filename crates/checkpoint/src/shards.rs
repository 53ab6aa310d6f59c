//! Decides which files hold the model's weights. Repositories often carry a second copy in the
//! vendor's own format, so weights are never globbed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::{Component, Path};

use serde::Deserialize;

use crate::header::MAX_HEADER_BYTES;
use crate::store::read_large_json;
use crate::tensor::{find_by_name, nearest_name};
use crate::{CONFIG, Error, GROUPED, INDEX, Mapped, Span, Store, Tensor};

/// The weights of a model that has one shard and no index.
const SINGLE_SHARD: &str = "model.safetensors";

const LENGTH_BYTES: u64 = size_of::<u64>() as u64;
/// How much of a header is in memory while its tensors are counted.
const COUNTED_BYTES: u64 = 4 << 20;

/// A file of tensors.
#[derive(Clone, Debug)]
pub struct Shard {
    /// Its name in the store.
    pub file: String,
    /// Its size.
    pub bytes: u64,
}

impl Shard {
    /// Maps a span that lies in this file.
    pub(crate) fn map(&self, store: &dyn Store, span: Span) -> Result<Mapped, Error> {
        Mapped::new(&store.open(&self.file)?, span.offset, span.len).map_err(store.reading(&self.file))
    }
}

#[derive(Default, Deserialize)]
pub(crate) struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    /// Refuses a tensor that is indexed and absent. One that the index omits is kept, since engines load whole files.
    pub fn check_against(&self, store: &dyn Store, sorted: &[Tensor]) -> Result<(), Error> {
        for (name, file) in &self.weight_map {
            if find_by_name(sorted, name).is_none() {
                let unindexed = sorted.iter().map(|tensor| tensor.name.as_str());
                let nearest = nearest_name(name, unindexed.filter(|&name| !self.weight_map.contains_key(name)));
                let problem = format!(
                    "lacks tensor {name}{nearest}, which {INDEX} places there. Download both from one revision"
                );
                return Err(Error::invalid(store.describe(file), problem));
            }
        }
        Ok(())
    }
}

pub(crate) fn with_sizes(store: &dyn Store, files: Vec<String>) -> Vec<Shard> {
    files.into_iter().map(|file| Shard { bytes: store.files()[&file], file }).collect()
}

/// Sorts the tensors of `files` by name, and refuses a name that occurs twice.
pub(crate) fn sort_and_refuse_repeats(
    store: &dyn Store,
    files: &[String],
    tensors: &mut [Tensor],
) -> Result<(), Error> {
    tensors.sort_by(|left, right| left.name.cmp(&right.name));
    if let Some([first, second]) = tensors.windows(2).find(|pair| pair[0].name == pair[1].name) {
        // An assembled tensor is in no one file, so the descriptor stands for it.
        let file_of = |tensor: &Tensor| files.get(tensor.span.shard).map_or(GROUPED, String::as_str);
        let problem = format!(
            "repeats tensor {}, which is also in {}; loaders differ on which they take. Save the model again",
            first.name,
            file_of(first)
        );
        return Err(Error::invalid(store.describe(file_of(second)), problem));
    }
    Ok(())
}

/// The shards, and the index if one names them.
pub(crate) fn find(store: &dyn Store) -> Result<(Vec<String>, Index), Error> {
    let has = |file: &str| store.files().contains_key(file);
    if has(INDEX) {
        let mut index: Index = read_large_json(store, INDEX)?;
        for file in index.weight_map.values_mut().filter(|file| file.starts_with("./")) {
            file.drain(.."./".len());
        }
        let shards: BTreeSet<&str> = index.weight_map.values().map(String::as_str).collect();
        if let Some(outside) = shards.iter().find(|file| !is_inside(file)) {
            let problem =
                format!("names {outside:?}, which is outside the folder. Move the shard in and correct the index");
            return Err(Error::invalid(store.describe(INDEX), problem));
        }
        // Saving a smaller model over a sharded one leaves an index whose shards are all gone.
        let is_stale = has(SINGLE_SHARD) && !shards.iter().any(|file| has(file));
        if !is_stale {
            check_indexed(store, &shards)?;
            let shards = shards.into_iter().map(str::to_owned).collect();
            return Ok((shards, index));
        }
    }
    let shards = if has(SINGLE_SHARD) { vec![SINGLE_SHARD.to_owned()] } else { find_numbered(store)? };
    Ok((shards, Index::default()))
}

/// About how many tensors a checkpoint has, in little time and memory. It is 0 where that cannot be told.
pub fn estimate_tensors(store: &dyn Store) -> Result<u64, Error> {
    /// What a header and an index have beside their tensors adds fewer than this to the count.
    const OTHER_ENTRIES: u64 = 100;
    let count = |file: &str, text: &mut dyn Read, mark: u8| {
        let mut marks = BufReader::new(text).bytes().map(|byte| byte.map(|byte| u64::from(byte == mark)));
        marks.try_fold(0, |sum, found| found.map(|found| sum + found)).map_err(store.reading(file))
    };
    let mut entries = 0;
    if store.files().contains_key(INDEX) && !store.files().contains_key(SINGLE_SHARD) {
        entries = count(INDEX, &mut store.open(INDEX)?, b',')?;
    } else {
        for file in store.files().keys().filter(|file| *file == SINGLE_SHARD || shard_count_in(file).is_some()) {
            let length = store.peek(file, 0..LENGTH_BYTES)?.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
            let end = if length <= MAX_HEADER_BYTES { LENGTH_BYTES + length } else { 0 };
            for start in (LENGTH_BYTES..end).step_by(COUNTED_BYTES as usize) {
                entries += count(file, &mut &store.peek(file, start..end.min(start + COUNTED_BYTES))?[..], b'{')?;
            }
        }
    }
    Ok(entries.saturating_sub(OTHER_ENTRIES))
}

fn is_inside(file: &str) -> bool {
    Path::new(file).components().all(|part| matches!(part, Component::Normal(_)))
}

fn check_indexed(store: &dyn Store, shards: &BTreeSet<&str>) -> Result<(), Error> {
    let missing: Vec<_> = shards.iter().filter(|file| !store.files().contains_key(**file)).collect();
    if let Some(first) = missing.first() {
        let problem = format!("is missing ({} of the index's {} shards are). Download it", missing.len(), shards.len());
        return Err(Error::invalid(store.describe(first), problem));
    }
    if shards.is_empty() {
        return Err(Error::invalid(store.describe(INDEX), "lists no tensors. Restore the original"));
    }
    if store.files().contains_key(SINGLE_SHARD) && !shards.contains(SINGLE_SHARD) {
        let problem = format!(
            "holds two sets of weights: transformers would load {SINGLE_SHARD}, and the engines the shards of {INDEX}. \
             Remove the stale one"
        );
        return Err(Error::invalid(store.name(), problem));
    }
    Ok(())
}

/// Files named `model-I-of-N.safetensors`, where the index was left behind.
fn find_numbered(store: &dyn Store) -> Result<Vec<String>, Error> {
    let shards: Vec<(&String, usize)> =
        store.files().keys().filter_map(|file| Some((file, shard_count_in(file)?))).collect();
    if shards.is_empty() {
        return Err(not_a_checkpoint(store));
    }
    if let Some((file, _)) = shards.iter().find(|(_, count)| *count != shards.len()) {
        let problem = format!("is one of {} shards here, and {INDEX} is missing. Download the rest", shards.len());
        return Err(Error::invalid(store.describe(file), problem));
    }
    Ok(shards.into_iter().map(|(file, _)| file.clone()).collect())
}

/// The `N` of `model-I-of-N.safetensors`.
fn shard_count_in(file: &str) -> Option<usize> {
    let numbers = file.strip_prefix("model-")?.strip_suffix(".safetensors")?;
    let (_, count) = numbers.split_once("-of-")?;
    count.parse().ok()
}

/// Says what a folder without a config or without weights holds instead.
pub(crate) fn not_a_checkpoint(store: &dyn Store) -> Error {
    let top_level = || store.files().keys().filter(|file| !file.contains('/'));
    let ending_in = |endings: &[&str]| top_level().find(|file| endings.iter().any(|ending| file.ends_with(ending)));
    let problem = if let Some(file) = top_level().find(|file| file.starts_with("adapter_")) {
        format!("holds a LoRA adapter ({file}), not a model. `narrowcast convert` merges one into its base")
    } else if let Some(file) = ending_in(&[".safetensors"]) {
        if store.files().contains_key(CONFIG) {
            format!("has {file} but no {SINGLE_SHARD} or {INDEX}. Use the model's Hugging Face layout")
        } else {
            format!(
                "has no {CONFIG}. Complete the download or conversion that made it \
                 (after parts, with `narrowcast finish`), or restore that file"
            )
        }
    } else if let Some(file) = ending_in(&[".gguf"]) {
        format!("holds GGUF weights ({file}), which cannot be converted. Start from the original safetensors model")
    } else if let Some(file) = ending_in(&[".bin", ".pt", ".pth", ".ckpt", ".pkl"]) {
        format!(
            "holds only pickle files ({file}), which can run code and are never opened. \
             Save the model as safetensors with transformers' save_pretrained"
        )
    } else {
        format!("is not a checkpoint. Pass a folder that holds {CONFIG} and safetensors weights")
    };
    Error::invalid(store.name(), problem)
}
