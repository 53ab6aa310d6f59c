//! What the job is asked.

use std::path::PathBuf;

use narrowcast_engines::memory::KvDtype;
use narrowcast_engines::{Engine, ExpertCopies, Parallel};
use narrowcast_plan::{Recipe, Scheme};

use crate::Error;

const MAX_RANKS: usize = 4096;
/// The longest context that is accepted, or searched for.
pub(super) const MAX_CONTEXT: usize = 1 << 28;

/// How a model is divided among `parallel.tp * pp * replicas` GPUs.
#[derive(Clone, Copy)]
pub(super) struct GpuSplit {
    /// The division within one pipeline stage.
    pub parallel: Parallel,
    /// The number of pipeline stages.
    pub pp: usize,
    /// The number of separate servers.
    pub replicas: usize,
}

/// A model, and any of the hardware and the split. What is left open is searched.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CapacityOptions {
    /// A checkpoint, a config file, a folder with only a config, or a Hub id.
    pub model: PathBuf,
    /// Defaults to the model as it is stored.
    pub scheme: Option<Scheme>,
    /// A recipe to size the model under. `scheme`, `engine`, `gpu`, `tp`, `ep` and `redundant` override its own.
    pub recipe: Option<Recipe>,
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
    /// Further slots in each layer, for copies of hot experts.
    pub redundant: Option<usize>,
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

    /// With what they leave open taken from the recipe.
    pub(super) fn over_recipe(&self) -> Self {
        let Some(recipe) = &self.recipe else { return self.clone() };
        let keeps_split = self.gpus.is_none() && !self.names_split();
        Self {
            scheme: self.scheme.or(recipe.scheme),
            engine: self.engine.or(recipe.engine),
            gpu: self.gpu.clone().or(recipe.gpu.clone()),
            tp: self.tp.or(recipe.tp.filter(|_| keeps_split)),
            ep: self.ep.or(recipe.ep.filter(|_| keeps_split)),
            redundant: self.redundant.or(recipe.redundant),
            ..self.clone()
        }
    }

    pub(super) fn copies(&self) -> ExpertCopies {
        self.redundant.filter(|&copies| copies > 0).map_or(ExpertCopies::None, ExpertCopies::Balanced)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_count("--redundant", self.redundant.filter(|&copies| copies > 0), MAX_RANKS)?;
        check_count("--gpus", self.gpus, MAX_RANKS)?;
        check_count("--tp", self.tp, MAX_RANKS)?;
        check_count("--ep", self.ep, MAX_RANKS)?;
        check_count("--dp", self.dp, MAX_RANKS)?;
        check_count("--pp", self.pp, MAX_RANKS)?;
        check_count("--context", self.context, MAX_CONTEXT)?;
        check_count("--requests", self.requests, MAX_CONTEXT)?;
        if let Some(share) = self.memory_fraction.filter(|&share| !(share > 0.0 && share <= 1.0)) {
            return Err(Error::options(format!(
                "--memory-fraction {share} is not a share above 0 and up to 1, such as 0.9"
            )));
        }
        if let Some(engine) = self.engine.filter(|engine| !engine.is_server()) {
            return Err(Error::options(format!("--engine {engine} plans no cache. Choose vllm or sglang")));
        }
        Ok(())
    }

    pub(super) fn engine_or_default(&self) -> Engine {
        self.engine.unwrap_or(Engine::DEFAULT)
    }

    /// Whether the report is about particular hardware, rather than about every known GPU.
    pub(super) fn names_hardware(&self) -> bool {
        self.gpu.is_some() || self.gpu_memory.is_some() || self.gpus.is_some() || self.names_split()
    }

    fn names_split(&self) -> bool {
        self.tp.is_some() || self.ep.is_some() || self.dp.is_some() || self.pp.is_some()
    }

    /// The split that the flags mean, if any part of one is given.
    pub(super) fn split(&self) -> Result<Option<GpuSplit>, Error> {
        if !self.names_split() {
            return Ok(None);
        }
        let pp = self.pp.unwrap_or(1);
        let parallel = self.stage_split(self.gpus.map(|gpus| gpus / pp));
        let Parallel { tp, ep, dp } = parallel;
        if let Some(gpus) = self.gpus.filter(|&gpus| gpus != tp * pp) {
            return Err(Error::options(format!(
                "--gpus is {gpus}, and the split is of {}. Make --tp times --pp equal it",
                tp.max(1) * pp
            )));
        }
        for (flag, ways) in [("--ep", ep), ("--dp", dp)] {
            if !tp.is_multiple_of(ways) {
                return Err(Error::options(format!(
                    "{flag} {ways} does not divide the {tp} ranks of a stage. Change it or --tp"
                )));
            }
        }
        Ok(Some(GpuSplit { parallel, pp, replicas: 1 }))
    }

    /// The division of one pipeline stage, whose number of ranks is known if `--gpus` was given.
    ///
    /// `--tp` is all the ranks of a stage. Where the other flags rule that out, it is read as vLLM has it: the ranks of
    /// one data-parallel group.
    fn stage_split(&self, stage_ranks: Option<usize>) -> Parallel {
        let ep = self.ep.unwrap_or(1);
        let dp = self.dp.unwrap_or(1);
        let Some(tp) = self.tp else {
            return Parallel { tp: stage_ranks.unwrap_or(ep.max(dp)), ep, dp };
        };
        match stage_ranks {
            Some(ranks) if ranks > tp && self.dp.is_none_or(|groups| tp * groups == ranks) => {
                let groups = ranks / tp;
                Parallel { tp: groups * tp, ep, dp: groups }
            }
            None if !tp.is_multiple_of(dp) || !tp.is_multiple_of(ep) => Parallel { tp: tp * dp, ep, dp },
            _ => Parallel { tp, ep, dp },
        }
    }
}

fn check_count(flag: &str, value: Option<usize>, max: usize) -> Result<(), Error> {
    match value {
        Some(count) if !(1..=max).contains(&count) => {
            Err(Error::options(format!("{flag} {count} is not from 1 to {max}")))
        }
        _ => Ok(()),
    }
}
