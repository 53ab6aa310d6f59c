//! What the job is asked.

use std::path::PathBuf;

use narrowcast_engines::Engine;
use narrowcast_engines::memory::KvDtype;
use narrowcast_plan::Scheme;

use crate::Error;

const MOST_RANKS: usize = 4096;
const MOST_CONTEXT: usize = 1 << 28;

/// A model, and any of the hardware and the split. What is left open is searched.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CapacityOptions {
    /// A checkpoint, a config file, a folder with only a config, or a Hub id.
    pub model: PathBuf,
    /// Defaults to the model as it is stored.
    pub scheme: Option<Scheme>,
    /// vLLM, which is the default, or SGLang.
    pub engine: Option<Engine>,
    /// A GPU's name, or a TOML file that describes one. Defaults to H100 if a count or a split is given.
    pub gpu: Option<String>,
    /// Replaces its memory, in bytes.
    pub gpu_memory: Option<u64>,
    /// How many there are.
    pub gpus: Option<usize>,
    /// The ranks of a pipeline stage.
    pub tp: Option<usize>,
    /// How many ways they divide the experts.
    pub ep: Option<usize>,
    /// How many groups they form, each with its own attention and its own requests.
    pub dp: Option<usize>,
    /// Pipeline stages.
    pub pp: Option<usize>,
    /// The tokens of a request. Defaults to the model's limit.
    pub context: Option<usize>,
    /// How many such requests must fit at once. Defaults to 1.
    pub requests: Option<usize>,
    /// The type of the KV cache.
    pub kv_dtype: KvDtype,
    /// What each GPU needs beside weights and cache, in bytes.
    pub overhead: Option<u64>,
    /// The share of each GPU that the engine may use. Defaults to the engine's own.
    pub memory_fraction: Option<f64>,
}

impl CapacityOptions {
    /// Options with every other field at its default.
    pub fn new(model: impl Into<PathBuf>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let counts =
            [("--gpus", self.gpus), ("--tp", self.tp), ("--ep", self.ep), ("--dp", self.dp), ("--pp", self.pp)];
        let sizes = [("--context", self.context), ("--requests", self.requests)];
        for ((flag, value), most) in
            counts.map(|count| (count, MOST_RANKS)).into_iter().chain(sizes.map(|size| (size, MOST_CONTEXT)))
        {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return Err(Error::options(format!("{flag} {value} is not from 1 to {most}")));
            }
        }
        if let Some(share) = self.memory_fraction.filter(|&share| !(share > 0.0 && share <= 1.0)) {
            return Err(Error::options(format!(
                "--memory-fraction {share} is not a share above 0 and up to 1, such as 0.9"
            )));
        }
        match self.engine {
            None => Ok(()),
            Some(engine) if engine.is_server() => Ok(()),
            Some(other) => Err(Error::options(format!("--engine {other} plans no cache. Choose vllm or sglang"))),
        }
    }
}
