//! One side of a comparison, before its tensors are read.

use std::path::{Path, PathBuf};

use narrowcast_decoder::RunnableModel;
use narrowcast_fidelity::Saved;
use narrowcast_weights::Model;

use crate::{Error, Source};

pub(crate) enum Input {
    Checkpoint(Box<Source>),
    File(Box<Saved>),
}

impl Input {
    /// The source's side, with any adapters merged.
    pub fn open_source(path: &Path, adapters: &[PathBuf]) -> Result<Self, Error> {
        if path.is_file() && !adapters.is_empty() {
            return Err(Error::options("--adapter needs a checkpoint to merge into. Name the base as SOURCE"));
        }
        Self::open_with(path, || Source::with_adapters(path, adapters))
    }

    pub fn open_candidate(path: &Path) -> Result<Self, Error> {
        Self::open_with(path, || Source::open(path))
    }

    fn open_with(path: &Path, open_checkpoint: impl FnOnce() -> Result<Source, Error>) -> Result<Self, Error> {
        if path.is_file() {
            return Ok(Self::File(Box::new(Saved::open(path)?)));
        }
        // No Hub id ends so, and a mistyped path should not be looked for there.
        if !path.exists() && path.extension().is_some_and(|ending| ending == "safetensors") {
            return Err(Error::input(path.display().to_string(), "does not exist. Check the path"));
        }
        Ok(Self::Checkpoint(Box::new(open_checkpoint()?)))
    }

    pub fn source(&self) -> Option<&Source> {
        if let Self::Checkpoint(source) = self { Some(source) } else { None }
    }

    pub fn saved(&self) -> Option<&Saved> {
        if let Self::File(saved) = self { Some(saved) } else { None }
    }
}

/// A model's shards, in the order that a run first needs them.
pub(crate) fn shards_in_order(runnable: &RunnableModel) -> Vec<String> {
    let checkpoint = &runnable.model.checkpoint;
    let mut files = Vec::new();
    for shard in
        runnable.model.weights.iter().flat_map(|weight| weight.spans()).flat_map(|span| checkpoint.shards_of(span))
    {
        if !files.contains(&shard) {
            files.push(shard);
        }
    }
    files.into_iter().map(|shard| checkpoint.shards[shard].file.clone()).collect()
}

pub(crate) fn runnable<'a>(model: &'a Model<'a>) -> Result<RunnableModel<'a>, narrowcast_decoder::Error> {
    RunnableModel::new(model, "Compare two logits files from your engine instead")
}
