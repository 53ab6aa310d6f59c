//! One side of a comparison, before its tensors are read.

use std::fs::File;
use std::path::Path;

use narrowcast_checkpoint::{Error as FileError, FileHash, MANIFEST, Stop, Store, is_read_by_loaders, is_weights};
use narrowcast_decoder::RunnableModel;
use narrowcast_fidelity::{JudgedModel, Saved};
use narrowcast_weights::Model;

use super::VerifyOptions;
use super::server::{Server, server_url};
use crate::source::hashes::hash_until;
use crate::{Error, Source};

pub(crate) enum Input {
    Checkpoint(Box<Source>),
    File(Box<Saved>),
    Server(Box<Server>),
}

impl Input {
    /// The source's side, with any adapters merged.
    pub fn open_source(options: &VerifyOptions) -> Result<Self, Error> {
        let VerifyOptions { source: path, adapters, resources, .. } = options;
        if path.is_file() && !adapters.is_empty() {
            return Err(Error::options("--adapter needs a checkpoint to merge into. Name the base as SOURCE"));
        }
        Self::open_with(path, || Source::with_adapters(path, adapters, resources))
    }

    pub fn open_candidate(options: &VerifyOptions) -> Result<Self, Error> {
        let path = &options.candidate;
        if let Some(url) = server_url(path) {
            return Ok(Self::Server(Box::new(Server::connect(url, options)?)));
        }
        if options.top_logprobs.is_some() || options.served_model.is_some() {
            return Err(Error::options(
                "--top-logprobs and --served-model are for a server. Give its URL as CANDIDATE",
            ));
        }
        Self::open_with(path, || Source::open(path, &options.resources))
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

    pub fn server(&self) -> Option<&Server> {
        if let Self::Server(server) = self { Some(server) } else { None }
    }

    /// Hashes it. `model` is the checkpoint's, if it is one.
    pub fn identify(&self, model: Option<&Model>, stop: &Stop) -> Result<JudgedModel, Error> {
        let mut judged = JudgedModel::default();
        match self {
            Self::Checkpoint(source) => {
                let checkpoint = &model.expect("a checkpoint has a model").checkpoint;
                // Weights that the index does not name may be large, and play no part.
                let is_read = |file: &&String| is_read_by_loaders(file) && !is_weights(file) && *file != MANIFEST;
                let others = source.files().keys().filter(is_read).filter(|file| !source.leads_outside(file));
                judged.name = source.recorded_name.clone();
                judged.adapters = source.adapters().iter().map(|adapter| adapter.name.clone()).collect();
                judged.hashes = source.hashes(checkpoint, others, true)?;
            }
            Self::File(saved) => {
                let path = &saved.content().0.path;
                let file = File::open(path).map_err(FileError::reading(path))?;
                judged.name = path.file_name().unwrap_or_default().display().to_string();
                judged.hashes.files =
                    vec![FileHash::new(&judged.name, hash_until(stop, file, FileError::reading(path))?)];
            }
            Self::Server(server) => judged.name = server.model.clone(),
        }
        Ok(judged)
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
