//! The flags of `batch` and `check`.

use std::path::PathBuf;

use clap::Args;
use narrowcast_jobs::{BatchOptions, CheckOptions, Engine};

use super::choice::choice;
use super::resources::ResourceArgs;

#[derive(Args)]
pub struct BatchArgs {
    /// A TOML file of sources, recipes and limits
    jobs: PathBuf,
    /// Validate every job, but write nothing and download no weights
    #[arg(long)]
    dry_run: bool,
    /// Also replace job folders that no batch made, or that have changed since
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    resources: ResourceArgs,
}

impl From<BatchArgs> for BatchOptions {
    fn from(args: BatchArgs) -> Self {
        let mut options = Self::new(args.jobs);
        options.dry_run = args.dry_run;
        options.overwrite = args.overwrite;
        options.resources = args.resources.into();
        options
    }
}

#[derive(Args)]
pub struct CheckArgs {
    /// A folder or a Hub id, from any tool. No weights are downloaded
    checkpoint: PathBuf,
    /// Who must load it [default: the one that it was converted for, or vllm]
    #[arg(long, value_parser = choice::<Engine>())]
    engine: Option<Engine>,
    /// On this GPU, named as for `capacity` [default: the one that it was converted for, or h100]
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
    /// On N ranks [default: --ep, or those of its rank files]
    #[arg(long, value_name = "N")]
    tp: Option<usize>,
    /// The ranks divide the experts N ways [default: 1]
    #[arg(long, value_name = "N")]
    ep: Option<usize>,
    /// Leave the manifest's hashes unchecked
    #[arg(long)]
    headers_only: bool,
    /// A file that was changed or added on purpose, such as README.md. Repeatable
    #[arg(long, value_name = "FILE")]
    edited: Vec<String>,
    /// Threads that hash [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

impl From<CheckArgs> for CheckOptions {
    fn from(args: CheckArgs) -> Self {
        let mut options = Self::new(args.checkpoint);
        options.engine = args.engine;
        options.gpu = args.gpu;
        options.tp = args.tp;
        options.ep = args.ep;
        options.headers_only = args.headers_only;
        options.edited = args.edited;
        options.resources.threads = args.threads;
        options
    }
}
