//! Tells one source from another. Two fine-tunes have the same headers, so the values must count.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use narrowcast_checkpoint::{Checkpoint, Error, Tensor};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::sink::hash_file;

/// Taken from the start, the middle and the end of every tensor.
const SAMPLE_BYTES: usize = 128;

pub(crate) fn of_source(checkpoint: &Checkpoint) -> Result<String, Error> {
    let store = checkpoint.store;
    let mut by_shard = vec![Vec::new(); checkpoint.shards.len()];
    checkpoint
        .tensors
        .iter()
        .filter(|tensor| tensor.span.shard < checkpoint.shards.len())
        .for_each(|tensor| by_shard[tensor.span.shard].push(tensor));
    let shards =
        checkpoint.shards.par_iter().zip(by_shard).map(|(shard, tensors)| match store.known_hash(&shard.file) {
            Some(hash) => Ok(hash.to_owned()),
            None => store.path(&shard.file).and_then(|path| sample(&path, tensors).map_err(Error::reading(&path))),
        });
    let companions = checkpoint.companions.par_iter().map(|file| match store.known_hash(file) {
        Some(hash) => Ok(format!("{file} {hash}")),
        None => {
            store.path(file).and_then(|path| Ok(format!("{file} {}", hash_file(&path).map_err(Error::reading(&path))?)))
        }
    });
    let parts = shards.chain(companions).collect::<Result<Vec<_>, Error>>()?;
    Ok(hex::encode(Sha256::digest(serde_json::json!([checkpoint.config, parts]).to_string())))
}

fn sample(path: &Path, mut tensors: Vec<&Tensor>) -> std::io::Result<String> {
    tensors.sort_by_key(|tensor| tensor.span.offset);
    let (file, mut hasher) = (File::open(path)?, Sha256::new());
    for Tensor { name, dtype, shape, span } in tensors {
        hasher.update(format!("{name} {dtype} {shape:?}"));
        let mut bytes = [0; SAMPLE_BYTES];
        let bytes = &mut bytes[..span.len.min(SAMPLE_BYTES)];
        let last = span.len - bytes.len();
        for start in [0, last / 2, last] {
            file.read_exact_at(bytes, span.offset + start as u64)?;
            hasher.update(&bytes);
        }
    }
    Ok(hex::encode(hasher.finalize()))
}

/// Changes whenever a file is written to or replaced.
pub(crate) fn stamp(path: &Path) -> String {
    let describe =
        |file: std::fs::Metadata| format!("{}:{}:{}.{};", file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    path.metadata().map(describe).unwrap_or_default()
}
