//! The flags of `convert`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{ArgGroup, Args};
use narrowcast_jobs::{
    ConvertOptions, Engine, Error, ErrorKind, Layout, Method, MixedData, Part, Recipe, Scales, Scheme, read_recipe,
};

use super::choice::choice;
use super::repack::PlacementArgs;
use super::resources::ResourceArgs;

#[derive(Args)]
#[command(group(ArgGroup::new("what").args(["scheme", "recipe"]).required(true).multiple(true)))]
pub struct ConvertArgs {
    /// A folder, or a Hub id: org/name[@revision]. An adapter stands for its base with it merged
    source: PathBuf,
    /// The folder to write
    out: PathBuf,
    /// What to quantize, and to what
    #[arg(long, value_parser = choice::<Scheme>())]
    scheme: Option<Scheme>,
    /// A TOML recipe, which can choose schemes by role and layer. Flags override it
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,

    /// Merge this PEFT adapter into SOURCE: a folder or a Hub id. Repeatable
    #[arg(long, value_name = "ADAPTER")]
    adapter: Vec<PathBuf>,

    /// How FP8 scales are chosen. Also requantizes an FP8 source [default: pow2 for blocks]
    #[arg(long, value_parser = choice::<Scales>())]
    scales: Option<Scales>,
    /// How many values share an INT4 scale: 32, 64 or 128 [default: the largest that the model and the ranks allow]
    #[arg(long, value_name = "N")]
    group_size: Option<usize>,
    /// Leave matching tensors or modules unquantized, such as '*.o_proj' or model.layers.0. Repeatable
    #[arg(long, value_name = "GLOB")]
    keep: Vec<String>,
    /// Leave a role unquantized, such as attention, experts, shared-experts or mtp. Repeatable
    #[arg(long, value_name = "ROLE")]
    keep_role: Vec<String>,

    /// How values are rounded. gptq calibrates on text, and loses far less [default: rtn, or gptq with --calibration]
    #[arg(long, help_heading = "Calibration", value_parser = choice::<Method>())]
    method: Option<Method>,
    /// A file of Parquet, JSON lines, CSV or plain text; a folder or a quoted pattern; or a Hub dataset: org/name[:split]. Repeat it to mix several [default: the built-in text]
    #[arg(long, value_name = "DATA", help_heading = "Calibration")]
    calibration: Vec<PathBuf>,
    /// Each --calibration's share of the sequences, in order, such as 3,1 [default: equal]
    #[arg(long, value_name = "W,...", value_delimiter = ',', requires = "calibration", help_heading = "Calibration")]
    weights: Vec<f64>,
    /// Draw the sequences at random, with this seed [default: take the first]
    #[arg(long, value_name = "N", help_heading = "Calibration")]
    seed: Option<u64>,
    /// The column that holds the text or the chats, or FIELD=COLUMN, such as user=question or assistant=answer. Repeatable
    #[arg(long, value_name = "COLUMN", help_heading = "Calibration")]
    column: Vec<String>,
    /// Calibrate on N sequences, and hold a few more out [default: 128, or all]
    #[arg(long, value_name = "N", help_heading = "Calibration")]
    sequences: Option<usize>,
    /// The most tokens in a sequence [default: 512 for plain text; records stay whole]
    #[arg(long, value_name = "N", help_heading = "Calibration")]
    length: Option<usize>,
    /// Do not rescale channels: norms and routers stay as they are, and the source's LoRA adapters still fit
    #[arg(long, help_heading = "Calibration")]
    no_fold: bool,
    /// Calibrate in true f32, without tensor cores or BF16. It is slower
    #[arg(long, help_heading = "Calibration")]
    full_precision: bool,
    /// Measure scales for an FP8 KV cache
    #[arg(long, help_heading = "Calibration")]
    kv_scales: bool,
    /// Measure static scales for NVFP4's inputs, which Blackwell then rounds to 4 bits too (W4A4)
    #[arg(long, help_heading = "Calibration")]
    quantize_inputs: bool,

    /// Refuse what this engine would not load [default: vLLM, and as many others as possible]
    #[arg(long, help_heading = "Engine", value_parser = choice::<Engine>())]
    engine: Option<Engine>,
    /// Refuse what it would not serve on this GPU, named as for `capacity` [default: h100]
    #[arg(long, value_name = "NAME", help_heading = "Engine")]
    gpu: Option<String>,
    /// Refuse what would not load on N ranks [default: --ep]
    #[arg(long, value_name = "N", help_heading = "Engine")]
    tp: Option<usize>,
    /// The ranks divide the experts N ways [default: 1]
    #[arg(long, value_name = "N", help_heading = "Engine")]
    ep: Option<usize>,

    /// How experts are stored [default: as every engine loads them]
    #[arg(long, help_heading = "Output", value_parser = choice::<Layout>())]
    layout: Option<Layout>,
    /// The most tensor bytes in one file [default: 2GB]
    #[arg(long, value_name = "SIZE", help_heading = "Output")]
    shard_size: Option<ByteSize>,
    /// Write only the I-th of N shares of the shards, from 0. `finish` then completes the folder
    #[arg(long, value_name = "I/N", help_heading = "Output")]
    part: Option<Part>,
    /// The source's Hub id, for the model card [default: SOURCE, if that is one]
    #[arg(long, value_name = "ID", help_heading = "Output")]
    base_model: Option<String>,
    /// Also copy these files of the source, beside those that loaders read and the licence. Repeatable
    #[arg(long, value_name = "GLOB", help_heading = "Output")]
    include: Vec<String>,
    /// Record the SHA-256 of a local source's files in the manifest
    #[arg(long, help_heading = "Output")]
    hash_source: bool,
    /// Leave out tensors that are no part of the family's model, such as a trainer's value head
    #[arg(long, help_heading = "Output")]
    drop_extra_tensors: bool,
    /// Plan and report, but write nothing and download no weights
    #[arg(long, help_heading = "Output")]
    dry_run: bool,
    /// Replace another checkpoint in OUT, once the new one is whole
    #[arg(long, help_heading = "Output")]
    overwrite: bool,
    /// Delete each downloaded shard once it is converted, instead of keeping it in the Hub cache
    #[arg(long, help_heading = "Output")]
    drop_downloads: bool,

    #[command(flatten)]
    placement: PlacementArgs,
    #[command(flatten)]
    resources: ResourceArgs,
}

impl ConvertArgs {
    pub fn into_options(self) -> Result<ConvertOptions, Error> {
        let mut recipe = self.recipe.map_or(Ok(Recipe::default()), read_recipe)?;
        recipe.scheme = self.scheme.or(recipe.scheme);
        recipe.scales = self.scales.or(recipe.scales);
        recipe.group_size = self.group_size.or(recipe.group_size);
        recipe.engine = self.engine.or(recipe.engine);
        recipe.gpu = self.gpu.or(recipe.gpu);
        recipe.tp = self.tp.or(recipe.tp);
        recipe.ep = self.ep.or(recipe.ep);
        recipe.shard_size = self.shard_size.map(|size| size.as_u64()).or(recipe.shard_size);
        // --calibration implies GPTQ, unless the text may be there only to measure the KV cache's scales.
        let implied_method = (!self.calibration.is_empty() && !self.kv_scales).then_some(Method::Gptq);
        recipe.method = self.method.or(implied_method).or(recipe.method);
        if !self.calibration.is_empty() {
            set_data(&mut recipe, self.calibration, &self.weights)?;
        }
        recipe.seed = self.seed.or(recipe.seed);
        if !self.column.is_empty() {
            recipe.columns = self.column;
        }
        recipe.sequences = self.sequences.or(recipe.sequences);
        recipe.length = self.length.or(recipe.length);
        if self.no_fold {
            recipe.fold = Some(false);
        }
        if self.full_precision {
            recipe.full_precision = Some(true);
        }
        if self.kv_scales {
            recipe.kv_scales = Some(true);
        }
        if self.quantize_inputs {
            recipe.quantize_inputs = Some(true);
        }
        if self.hash_source {
            recipe.hash_source = Some(true);
        }
        if self.drop_extra_tensors {
            recipe.drop_extra_tensors = Some(true);
        }
        recipe.base_model = self.base_model.or(recipe.base_model);
        recipe.layout = self.layout.or(recipe.layout);
        recipe.loads = self.placement.loads.or(recipe.loads);
        recipe.redundant = self.placement.redundant.or(recipe.redundant);
        recipe.nodes = self.placement.nodes.or(recipe.nodes);
        if !self.adapter.is_empty() {
            recipe.adapters = self.adapter;
        }
        recipe.include.extend(self.include);
        recipe.keep.extend(self.keep);
        recipe.keep_roles.extend(self.keep_role);

        let mut options = ConvertOptions::new(self.source, self.out, recipe);
        options.part = self.part;
        options.dry_run = self.dry_run;
        options.overwrite = self.overwrite;
        options.drop_downloads = self.drop_downloads;
        options.resources = self.resources.into();
        Ok(options)
    }
}

/// Replaces whatever data the recipe names.
fn set_data(recipe: &mut Recipe, mut data: Vec<PathBuf>, weights: &[f64]) -> Result<(), Error> {
    if !weights.is_empty() && weights.len() != data.len() {
        let problem =
            format!("--weights has {} numbers for {} of --calibration. Give one for each", weights.len(), data.len());
        return Err(Error::new(ErrorKind::Options, problem));
    }
    recipe.calibration = if data.len() == 1 { data.pop() } else { None };
    recipe.mix = data.into_iter().map(MixedData::new).collect();
    for (source, &weight) in recipe.mix.iter_mut().zip(weights) {
        source.weight = weight;
    }
    Ok(())
}
