//! The flags of `convert`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{ArgGroup, Args, ValueEnum};
use narrowcast_api::{ConvertOptions, Engine, Error, Recipe, Scales, Scheme, read_recipe};

use super::ResourceArgs;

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
