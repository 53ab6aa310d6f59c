//! A conversion that changes only how routed experts are stored.

use std::path::PathBuf;

use crate::Resources;
use narrowcast_engines::Engine;
use narrowcast_plan::{Layout, Recipe};

use crate::Error;
use crate::convert::run::{JobKind, run};
use crate::convert::{ConvertOptions, ConvertReport, Progress};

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
        let (engine, tp, ep, loads, redundant, nodes, shard_size, dry_run, overwrite, resources) = Default::default();
        Self {
            source: source.into(),
            output: output.into(),
            layout,
            engine,
            tp,
            ep,
            loads,
            redundant,
            nodes,
            shard_size,
            include: Vec::new(),
            dry_run,
            overwrite,
            resources,
        }
    }
}

/// Repacks a checkpoint. `progress` is called often, from several threads.
pub fn repack(options: &RepackOptions, progress: &(dyn Fn(Progress) + Sync)) -> Result<ConvertReport, Error> {
    let mut recipe = Recipe::default();
    recipe.layout = Some(options.layout);
    recipe.engine = options.engine;
    recipe.tp = options.tp;
    recipe.ep = options.ep;
    recipe.loads = options.loads.clone();
    recipe.redundant = options.redundant;
    recipe.nodes = options.nodes;
    recipe.shard_size = options.shard_size;
    recipe.include = options.include.clone();
    let mut conversion = ConvertOptions::new(&options.source, &options.output, recipe);
    conversion.dry_run = options.dry_run;
    conversion.overwrite = options.overwrite;
    conversion.resources = options.resources.clone();
    run(&conversion, JobKind::Repack, progress)
}
