//! A conversion that changes only how routed experts are stored.

use std::path::PathBuf;

use narrowcast_engines::Engine;
use narrowcast_plan::{Layout, Recipe};

use super::run::{JobKind, run};
use super::{ConvertOptions, ConvertReport, Progress};
use crate::{Error, Resources};

/// What to repack, where to, and how. The settings are those of a [`Recipe`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RepackOptions {
    /// A folder or a Hub id, in any layout.
    pub source: PathBuf,
    /// The output folder.
    pub output: PathBuf,
    /// The layout to write.
    pub layout: Layout,
    /// Whose names a stack gets, and who must load the result.
    pub engine: Option<Engine>,
    /// The GPU that must serve the result.
    pub gpu: Option<String>,
    /// The number of ranks.
    pub tp: Option<usize>,
    /// How many ways they divide the experts.
    pub ep: Option<usize>,
    /// The loads to balance them by.
    pub loads: Option<PathBuf>,
    /// Further slots in each layer, for copies of hot experts.
    pub redundant: Option<usize>,
    /// The nodes that the ranks are on.
    pub nodes: Option<usize>,
    /// The most tensor bytes in a file that is not a rank's.
    pub shard_size: Option<u64>,
    /// Patterns of further files to copy, beside those that loaders read and the licence.
    pub include: Vec<String>,
    /// Hash a local source's files for the manifest. One that has a verdict to pass on is hashed in any case.
    pub hash_source: bool,
    /// Plan and report, but write nothing.
    pub dry_run: bool,
    /// Replace another checkpoint in the output folder.
    pub overwrite: bool,
    /// Limits on what the job uses.
    pub resources: Resources,
}

impl RepackOptions {
    /// Options with every other field at its default.
    pub fn new(source: impl Into<PathBuf>, output: impl Into<PathBuf>, layout: Layout) -> Self {
        Self {
            source: source.into(),
            output: output.into(),
            layout,
            engine: None,
            gpu: None,
            tp: None,
            ep: None,
            loads: None,
            redundant: None,
            nodes: None,
            shard_size: None,
            include: Vec::new(),
            hash_source: false,
            dry_run: false,
            overwrite: false,
            resources: Resources::default(),
        }
    }

    /// A recipe that has no scheme, so that it changes no value.
    fn recipe(&self) -> Recipe {
        let mut recipe = Recipe::default();
        recipe.layout = Some(self.layout);
        recipe.engine = self.engine;
        recipe.gpu = self.gpu.clone();
        recipe.tp = self.tp;
        recipe.ep = self.ep;
        recipe.loads = self.loads.clone();
        recipe.redundant = self.redundant;
        recipe.nodes = self.nodes;
        recipe.shard_size = self.shard_size;
        recipe.include = self.include.clone();
        recipe.hash_source = self.hash_source.then_some(true);
        recipe
    }
}

/// Repacks a checkpoint. `progress` is called often, from several threads.
pub(crate) fn repack(options: &RepackOptions, progress: &(dyn Fn(Progress) + Sync)) -> Result<ConvertReport, Error> {
    let mut conversion = ConvertOptions::new(&options.source, &options.output, options.recipe());
    conversion.dry_run = options.dry_run;
    conversion.overwrite = options.overwrite;
    conversion.resources = options.resources.clone();
    run(&conversion, JobKind::Repack, progress)
}
