//! Tells one source from another. Two fine-tunes have the same headers, so the values must count.

use std::fs::File;
use std::os::unix::fs::FileExt;

use narrowcast_checkpoint::{AdapterFolder, Error, Tensor};
use narrowcast_plan::Plan;
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::sink::hash_file;

/// Taken from the start, the middle and the end of every tensor.
const SAMPLE_BYTES: usize = 128;

/// Changes with a plan's source: its config, its adapters, the files that are copied and a sample of every tensor.
pub fn of_source(plan: &Plan) -> Result<String, Error> {
    let checkpoint = &plan.model.checkpoint;
    let store = checkpoint.store;
    let mut by_shard = vec![Vec::new(); checkpoint.shards.len()];
    for tensor in checkpoint.tensors.iter() {
        if let Some(tensors) = by_shard.get_mut(tensor.span.shard) {
            tensors.push(tensor);
        }
    }
    let hash_shard = |file: &str, tensors| match store.known_hash(file) {
        Some(hash) => Ok(hash.to_owned()),
        None => sample(&store.open(file)?, tensors).map_err(store.reading(file)),
    };
    let hash_whole = |file: &String| {
        let hash = match store.known_hash(file) {
            Some(hash) => hash.to_owned(),
            None => hash_file(store.open(file)?).map_err(store.reading(file))?,
        };
        Ok(format!("{file} {hash}"))
    };
    let shards = checkpoint.shards.par_iter().zip(by_shard).map(|(shard, tensors)| hash_shard(&shard.file, tensors));
    let companions = plan.companions.copied.iter().map(|companion| &companion.file);
    let whole_files: Vec<_> = companions.chain(store.adapters().iter().flat_map(AdapterFolder::files)).collect();
    let hashes = shards.chain(whole_files.into_par_iter().map(hash_whole)).collect::<Result<Vec<_>, Error>>()?;
    Ok(hex::encode(Sha256::digest(serde_json::json!([checkpoint.config, hashes]).to_string())))
}

/// Hashes the name, type, shape and a few bytes of each tensor in a shard.
fn sample(file: &File, mut tensors: Vec<&Tensor>) -> std::io::Result<String> {
    tensors.sort_by_key(|tensor| tensor.span.offset);
    let mut hasher = Sha256::new();
    for Tensor { name, dtype, shape, span } in tensors {
        hasher.update(format!("{name} {dtype} {shape:?}"));
        let mut buffer = [0; SAMPLE_BYTES];
        let bytes = &mut buffer[..span.len.min(SAMPLE_BYTES)];
        let last = span.len - bytes.len();
        for start in [0, last / 2, last] {
            file.read_exact_at(bytes, span.offset + start as u64)?;
            hasher.update(&bytes);
        }
    }
    Ok(hex::encode(hasher.finalize()))
}
