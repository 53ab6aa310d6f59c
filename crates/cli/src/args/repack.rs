//! The flags of `repack` and `place`, and those of a placement, which `convert` shares.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use narrowcast_jobs::{Engine, Layout, PlaceOptions, RepackOptions};

use super::choice::choice;

#[derive(Args)]
pub struct RepackArgs {
    /// A folder or a Hub id, in any layout
    checkpoint: PathBuf,
    /// The folder to write
    out: PathBuf,
    /// How to store the routed experts
    #[arg(long, value_parser = choice::<Layout>())]
    layout: Layout,
    /// Whose names a stack gets, and who must load it [default: vllm]
    #[arg(long, value_parser = choice::<Engine>())]
    engine: Option<Engine>,
    /// The GPU that must serve it, named as for `capacity`
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
    /// The number of ranks [default: --ep]
    #[arg(long, value_name = "N")]
    tp: Option<usize>,
    /// They divide the experts N ways, and slice each expert tp / ep ways [default: 1]
    #[arg(long, value_name = "N")]
    ep: Option<usize>,
    /// The most tensor bytes in one file, apart from those of a grouped layout's ranks [default: 2GB]
    #[arg(long, value_name = "SIZE", help_heading = "Output")]
    shard_size: Option<ByteSize>,
    /// Also copy these files of the source, beside those that loaders read and the licence. Repeatable
    #[arg(long, value_name = "GLOB", help_heading = "Output")]
    include: Vec<String>,
    /// Record the SHA-256 of a local source's files in the manifest
    #[arg(long, help_heading = "Output")]
    hash_source: bool,
    /// Plan and report, but write nothing
    #[arg(long, help_heading = "Output")]
    dry_run: bool,
    /// Replace another checkpoint in OUT, once the new one is whole
    #[arg(long, help_heading = "Output")]
    overwrite: bool,
    #[command(flatten)]
    placement: PlacementArgs,
    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N", help_heading = "Resources")]
    threads: Option<usize>,
    /// A limit on resident memory [default: 384MiB]
    #[arg(long, value_name = "SIZE", help_heading = "Resources")]
    memory: Option<ByteSize>,
}

#[derive(Args)]
#[command(next_help_heading = "Placement")]
pub struct PlacementArgs {
    /// Balance the ranks by these loads: a calibration's statistics, or JSON with logical_count
    #[arg(long, value_name = "FILE")]
    pub loads: Option<PathBuf>,
    /// Add N slots to each layer, for copies of hot experts
    #[arg(long, value_name = "N")]
    pub redundant: Option<usize>,
    /// The nodes that the ranks are on [default: as few as hold them]
    #[arg(long, value_name = "N")]
    pub nodes: Option<usize>,
}

impl From<RepackArgs> for RepackOptions {
    fn from(args: RepackArgs) -> Self {
        let mut options = Self::new(args.checkpoint, args.out, args.layout);
        options.engine = args.engine;
        options.gpu = args.gpu;
        options.tp = args.tp;
        options.ep = args.ep;
        options.include = args.include;
        options.loads = args.placement.loads;
        options.redundant = args.placement.redundant;
        options.nodes = args.placement.nodes;
        options.hash_source = args.hash_source;
        options.dry_run = args.dry_run;
        options.overwrite = args.overwrite;
        options.resources.threads = args.threads;
        options.resources.memory = args.memory.map(|size| size.as_u64());
        options.shard_size = args.shard_size.map(|size| size.as_u64());
        options
    }
}

#[derive(Args)]
pub struct PlaceArgs {
    /// A folder or a Hub id. No weights are read or downloaded
    checkpoint: PathBuf,
    /// The JSON file to write
    out: PathBuf,
    /// The ranks divide the experts N ways
    #[arg(long, value_name = "N")]
    ep: usize,
    /// The number of ranks [default: --ep]
    #[arg(long, value_name = "N")]
    tp: Option<usize>,
    /// The GPU that will serve it, named as for `capacity` [default: h100]
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
    #[command(flatten)]
    placement: PlacementArgs,
}

impl From<PlaceArgs> for PlaceOptions {
    fn from(args: PlaceArgs) -> Self {
        let mut options = Self::new(args.checkpoint, args.out, args.ep);
        options.tp = args.tp;
        options.gpu = args.gpu;
        options.loads = args.placement.loads;
        options.redundant = args.placement.redundant;
        options.nodes = args.placement.nodes;
        options
    }
}
