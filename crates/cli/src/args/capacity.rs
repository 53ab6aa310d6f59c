//! The flags of `capacity`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use narrowcast_jobs::{CapacityOptions, Engine, Error, KvDtype, Scheme, read_recipe};

use super::choice::choice;

#[derive(Args)]
pub struct CapacityArgs {
    /// A checkpoint, a bare config.json, or a Hub id. No weights are read or downloaded
    model: PathBuf,
    /// The scheme to size the model in [default: as the model is stored]
    #[arg(long, value_parser = choice::<Scheme>())]
    scheme: Option<Scheme>,
    /// A TOML recipe to size the model under. Flags override it
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// The server: vllm or sglang [default: vllm]
    #[arg(long, value_parser = choice::<Engine>(), hide_possible_values = true)]
    engine: Option<Engine>,
    /// Write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// The tokens of a request, such as 32768 or 128k [default: the model's limit]
    #[arg(long, value_name = "TOKENS", value_parser = parse_tokens, help_heading = "Load")]
    context: Option<usize>,
    /// How many such requests must fit at once [default: 1]
    #[arg(long, value_name = "N", help_heading = "Load")]
    requests: Option<usize>,
    /// The KV cache's type
    #[arg(long, value_name = "TYPE", default_value = "bf16", help_heading = "Load", value_parser = choice::<KvDtype>())]
    kv_dtype: KvDtype,
    /// A GPU such as h100, b200, l40s or mi300x, or a TOML file [default: each that is built in]
    #[arg(long, value_name = "NAME", help_heading = "Hardware")]
    gpu: Option<String>,
    /// One GPU's memory, for a GPU of your own
    #[arg(long, value_name = "SIZE", help_heading = "Hardware")]
    gpu_memory: Option<ByteSize>,
    /// How many GPUs there are [default: the fewest that fit]
    #[arg(long, value_name = "N", help_heading = "Hardware")]
    gpus: Option<usize>,
    /// What each GPU needs beside weights and cache [default: 2GiB + 4% in vLLM, 1.5GiB in SGLang]
    #[arg(long, value_name = "SIZE", help_heading = "Hardware")]
    overhead: Option<ByteSize>,
    /// The share of each GPU that the engine may use [default: the engine's own]
    #[arg(long, value_name = "X", help_heading = "Hardware")]
    memory_fraction: Option<f64>,
    /// The ranks of a pipeline stage; those of one group if --dp does not divide it [default: the best split is searched]
    #[arg(long, value_name = "N", help_heading = "Split")]
    tp: Option<usize>,
    /// Those ranks divide the experts N ways
    #[arg(long, value_name = "N", help_heading = "Split")]
    ep: Option<usize>,
    /// They form N groups, each with its own attention and requests
    #[arg(long, value_name = "N", help_heading = "Split")]
    dp: Option<usize>,
    /// Pipeline stages
    #[arg(long, value_name = "N", help_heading = "Split")]
    pp: Option<usize>,
    /// Add N slots to each layer, for copies of hot experts
    #[arg(long, value_name = "N", help_heading = "Split")]
    redundant: Option<usize>,
}

/// In a context length, `k` customarily means 1,024 and `m` its square.
pub(super) fn parse_tokens(text: &str) -> Result<usize, String> {
    const K: f64 = 1024.0;

    let lowercase = text.trim().to_lowercase().replace('_', "");
    let (digits, multiplier) = if let Some(digits) = lowercase.strip_suffix('k') {
        (digits, K)
    } else if let Some(digits) = lowercase.strip_suffix('m') {
        (digits, K * K)
    } else {
        (lowercase.as_str(), 1.0)
    };
    match digits.trim().parse::<f64>().map(|number| number * multiplier) {
        Ok(tokens) if tokens >= 0.0 && tokens.fract() == 0.0 => Ok(tokens as usize),
        _ => Err("expected a number of tokens, such as 32768, 128k or 1m".to_owned()),
    }
}

impl CapacityArgs {
    pub fn into_options(self) -> Result<CapacityOptions, Error> {
        let mut options = CapacityOptions::new(self.model);
        options.recipe = self.recipe.map(read_recipe).transpose()?;
        options.redundant = self.redundant;
        options.scheme = self.scheme;
        options.engine = self.engine;
        options.kv_dtype = self.kv_dtype;
        options.context = self.context;
        options.requests = self.requests;
        options.gpu = self.gpu;
        options.gpus = self.gpus;
        options.memory_fraction = self.memory_fraction;
        options.gpu_memory = self.gpu_memory.map(|size| size.as_u64());
        options.overhead = self.overhead.map(|size| size.as_u64());
        options.tp = self.tp;
        options.ep = self.ep;
        options.dp = self.dp;
        options.pp = self.pp;
        Ok(options)
    }
}
