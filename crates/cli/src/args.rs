//! The flags, and their translation into options.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use narrowcast_api::{ConvertOptions, Device, Engine, Error, Recipe, Resources, Scales, Scheme, read_recipe};

/// Quantizes Hugging Face checkpoints to FP8 or MXFP4, ready for vLLM and SGLang.
#[derive(Parser)]
#[command(name = "narrowcast", version, after_help = "Exit codes: 0 done, 1 a check ran and failed, 2 an error.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print one JSON document on stdout instead of tables
    #[arg(long, global = true, help_heading = "Reporting")]
    pub json: bool,
    /// Show no progress
    #[arg(long, short, global = true, help_heading = "Reporting")]
    pub quiet: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Quantize a checkpoint, or continue an interrupted conversion
    #[command(
        after_help = "Example:\n  narrowcast convert ibm-granite/granite-3.1-1b-a400m-instruct granite-fp8 --scheme fp8-block"
    )]
    Convert(Box<ConvertArgs>),
    /// Show a checkpoint's family, roles, dtypes, spelling and sizes
    #[command(after_help = "Example:\n  narrowcast inspect HuggingFaceTB/SmolLM2-135M-Instruct")]
    Inspect {
        /// A folder, or a Hub id: org/name[@revision]. No weights are downloaded
        model: PathBuf,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Method {
    /// Round to nearest, ties to even
    Rtn,
}

#[derive(Args)]
#[command(group(ArgGroup::new("what").args(["scheme", "recipe"]).required(true).multiple(true)))]
pub struct ConvertArgs {
    /// A folder, or a Hub id: org/name[@revision]
    source: PathBuf,
    /// The folder to write
    out: PathBuf,
    /// fp8-block, mxfp4, mxfp4-fp8 (MXFP4 experts, FP8 elsewhere), fp8-channel, or bf16 (decode)
    #[arg(long)]
    scheme: Option<Scheme>,
    /// A TOML recipe, which can choose schemes by role and layer. Flags override it
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// How values are rounded
    #[arg(long, default_value = "rtn", ignore_case = true)]
    method: Method,
    /// FP8 scales: pow2 or float. Also requantizes an FP8 source [default: pow2 for blocks]
    #[arg(long)]
    scales: Option<Scales>,
    /// Leave matching tensors or modules unquantized, such as '*.o_proj' or model.layers.0. Repeatable
    #[arg(long, value_name = "GLOB")]
    keep: Vec<String>,
    /// Leave a role unquantized, such as attention, experts, shared-experts or mtp. Repeatable
    #[arg(long, value_name = "ROLE")]
    keep_role: Vec<String>,

    /// vllm, sglang or transformers: refuse what it would not load [default: vLLM, and as many others as possible]
    #[arg(long, help_heading = "Engine")]
    engine: Option<Engine>,
    /// Refuse what would not load on N ranks [default: --ep]
    #[arg(long, value_name = "N", help_heading = "Engine")]
    tp: Option<usize>,
    /// The ranks divide the experts N ways [default: 1]
    #[arg(long, value_name = "N", help_heading = "Engine")]
    ep: Option<usize>,

    /// The most tensor bytes in one file [default: 2GB]
    #[arg(long, value_name = "SIZE", help_heading = "Output")]
    shard_size: Option<ByteSize>,
    /// Plan and report, but write nothing and download no weights
    #[arg(long, help_heading = "Output")]
    dry_run: bool,
    /// Replace another checkpoint in OUT
    #[arg(long, help_heading = "Output")]
    overwrite: bool,
    /// Delete each downloaded shard once it is converted, instead of keeping it in the Hub cache
    #[arg(long, help_heading = "Output")]
    drop_downloads: bool,

    #[command(flatten)]
    resources: ResourceArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Resources")]
struct ResourceArgs {
    /// auto, cpu or cuda[:N]. Rounding runs on the CPU
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// A bound on resident memory [default: 384MiB, or the least that the model needs]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// A bound on GPU memory
    #[arg(long, value_name = "SIZE")]
    device_memory: Option<ByteSize>,
    /// Where --drop-downloads keeps shards meanwhile [default: inside OUT]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// scalar, portable, avx2 or avx512; all give the same bytes [default: the fastest]
    #[arg(long, value_name = "NAME", env = "NARROWCAST_KERNELS")]
    kernels: Option<String>,
}

impl ConvertArgs {
    pub fn into_options(self) -> Result<ConvertOptions, Error> {
        let Method::Rtn = self.method;
        let mut recipe = self.recipe.map_or(Ok(Recipe::default()), read_recipe)?;
        recipe.scheme = self.scheme.or(recipe.scheme);
        recipe.scales = self.scales.or(recipe.scales);
        recipe.engine = self.engine.or(recipe.engine);
        recipe.tp = self.tp.or(recipe.tp);
        recipe.ep = self.ep.or(recipe.ep);
        recipe.shard_size = self.shard_size.map(|size| size.as_u64()).or(recipe.shard_size);
        recipe.keep.extend(self.keep);
        recipe.keep_roles.extend(self.keep_role);

        let mut options = ConvertOptions::new(self.source, self.out, recipe);
        options.dry_run = self.dry_run;
        options.overwrite = self.overwrite;
        options.drop_downloads = self.drop_downloads;
        options.resources = self.resources.into();
        Ok(options)
    }
}

impl From<ResourceArgs> for Resources {
    fn from(args: ResourceArgs) -> Self {
        let mut resources = Self::default();
        resources.device = args.device;
        resources.threads = args.threads;
        resources.memory = args.memory.map(|size| size.as_u64());
        resources.device_memory = args.device_memory.map(|size| size.as_u64());
        resources.scratch = args.scratch;
        resources.kernels = args.kernels;
        resources
    }
}
