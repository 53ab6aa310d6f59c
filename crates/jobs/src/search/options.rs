//! What the job is asked.

use std::path::{Path, PathBuf};

use narrowcast_engines::Engine;
use narrowcast_engines::memory::KvDtype;
use narrowcast_plan::{Recipe, Scheme};

use crate::{CapacityOptions, Error, Resources, TextOptions};

/// A model, a budget, and what the recipe may use. The budget is `size`, `gpu` or both.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SearchOptions {
    /// A folder or a Hub id.
    pub source: PathBuf,
    /// PEFT adapters to merge into it, in order. The recipe names them too.
    pub adapters: Vec<PathBuf>,
    /// The recipe to write.
    pub output: PathBuf,
    /// The most that the output's `weight_bytes` may be.
    pub size: Option<u64>,
    /// The GPU that must hold and serve the output: a name from `capacity`'s list, or a TOML file.
    pub gpu: Option<String>,
    /// How many there are. Defaults to `tp`, or to one.
    pub gpus: Option<usize>,
    /// The tokens of a request. Defaults to the model's limit.
    pub context: Option<usize>,
    /// How many such requests must fit at once. Defaults to 1.
    pub requests: Option<usize>,
    /// The type of the KV cache.
    pub kv_dtype: KvDtype,
    /// The schemes to choose among. Defaults to the usual ones that the engine serves.
    pub schemes: Vec<Scheme>,
    /// How many values share an INT4 scale. Defaults to the largest that the model and the ranks allow.
    pub group_size: Option<usize>,
    /// Patterns of tensors or modules to leave unquantized.
    pub keep: Vec<String>,
    /// Roles to leave unquantized.
    pub keep_roles: Vec<String>,
    /// The engine that must serve the output. Defaults to vLLM.
    pub engine: Option<Engine>,
    /// The number of ranks that it must load on.
    pub tp: Option<usize>,
    /// How many ways those divide the experts.
    pub ep: Option<usize>,
    /// The text to measure on. Defaults to the built-in calibration text. Several are mixed equally, and 128 sequences are taken.
    pub text: TextOptions,
    /// Where the measurements are kept. Defaults to a file beside the recipe, which is named for the model and the text.
    pub measurements: Option<PathBuf>,
    /// Replace a recipe that was edited, or that no search wrote.
    pub overwrite: bool,
    /// Limits on what the job uses.
    pub resources: Resources,
}

impl SearchOptions {
    /// Options with every other field at its default.
    pub fn new(source: impl Into<PathBuf>, output: impl Into<PathBuf>) -> Self {
        Self {
            source: source.into(),
            adapters: Vec::new(),
            output: output.into(),
            size: None,
            gpu: None,
            gpus: None,
            context: None,
            requests: None,
            kv_dtype: KvDtype::default(),
            schemes: Vec::new(),
            group_size: None,
            keep: Vec::new(),
            keep_roles: Vec::new(),
            engine: None,
            tp: None,
            ep: None,
            text: TextOptions::default(),
            measurements: None,
            overwrite: false,
            resources: Resources::default(),
        }
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if self.size.is_none() && self.gpu.is_none() {
            return Err(Error::options("there is no budget. Pass --size or --gpu"));
        }
        if self.gpu.is_none() && self.gpus.or(self.context).or(self.requests).is_some() {
            return Err(Error::options(
                "--gpus, --context and --requests describe what a GPU must hold. Pass --gpu too",
            ));
        }
        if self.measurements.as_ref() == Some(&self.output) {
            return Err(Error::options("--measurements and --out name one file. Change either"));
        }
        self.hardware().map_or(Ok(()), |hardware| hardware.check())
    }

    /// What every recipe that is tried has. Its paths hold wherever it is written.
    pub(super) fn constraints(&self) -> Recipe {
        let anchored = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let mut recipe = Recipe::default();
        recipe.adapters = self.adapters.iter().map(|adapter| anchored(adapter)).collect();
        recipe.gpu = self.gpu.as_ref().map(|gpu| {
            if gpu.ends_with(".toml") { anchored(Path::new(gpu)).display().to_string() } else { gpu.clone() }
        });
        recipe.group_size = self.group_size;
        recipe.keep = self.keep.clone();
        recipe.keep_roles = self.keep_roles.clone();
        recipe.engine = self.engine;
        recipe.tp = self.tp;
        recipe.ep = self.ep;
        recipe
    }

    /// What `capacity` is asked, if a GPU is named.
    pub(super) fn hardware(&self) -> Option<CapacityOptions> {
        let mut options = CapacityOptions::new(&self.source);
        options.gpu = Some(self.gpu.clone()?);
        options.gpus = self.gpus.or(self.tp.or(self.ep).is_none().then_some(1));
        options.context = self.context;
        options.requests = self.requests;
        options.kv_dtype = self.kv_dtype;
        options.engine = self.engine;
        options.tp = self.tp;
        options.ep = self.ep;
        Some(options)
    }
}
