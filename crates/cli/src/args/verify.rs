//! The flags of `verify`, `compare`, `logits` and `reference`.

use std::path::PathBuf;

use clap::{ArgAction, Args};
use narrowcast_jobs::{CompareOptions, Engine, LogitsOptions, ReferenceOptions, TextOptions, VerifyOptions};

use super::choice::choice;
use super::resources::ResourceArgs;

#[derive(Args)]
pub struct VerifyArgs {
    /// The original: a folder, a Hub id, a saved reference or a logits file
    source: PathBuf,
    /// What to judge: a folder, a Hub id, a logits file, or the URL of a vLLM or SGLang server
    candidate: PathBuf,
    /// Merge this PEFT adapter into SOURCE, and say whether its update has survived. Repeatable
    #[arg(long, value_name = "ADAPTER")]
    adapter: Vec<PathBuf>,
    /// The model that an already merged SOURCE was tuned from, to say the same
    #[arg(long, value_name = "MODEL")]
    base: Option<PathBuf>,
    #[command(flatten)]
    serving: ServingArgs,
    /// Write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write the verdict and the figures into the candidate's manifest and model card
    #[arg(long)]
    record: bool,

    /// Ask it for its N likeliest tokens. vLLM needs --max-logprobs for more [default: 20]
    #[arg(long, value_name = "N", help_heading = "Server")]
    top_logprobs: Option<usize>,
    /// The model to ask, if it serves several
    #[arg(long, value_name = "NAME", help_heading = "Server")]
    served_model: Option<String>,

    /// The largest mean KL divergence that passes, in nats [default: from plain rounding's]
    #[arg(long, value_name = "X", help_heading = "Gate", allow_negative_numbers = true)]
    max_kl: Option<f64>,
    /// The smallest top-1 agreement that passes, from 0 to 1 [default: from plain rounding's]
    #[arg(long, value_name = "X", help_heading = "Gate", allow_negative_numbers = true)]
    min_top1: Option<f64>,
    /// The largest relative error of a tensor that passes [default: from plain rounding's]
    #[arg(long, value_name = "X", help_heading = "Gate", allow_negative_numbers = true)]
    max_tensor_error: Option<f64>,
    /// The largest KL divergence that 99% of the tokens may reach
    #[arg(long, value_name = "X", help_heading = "Gate", allow_negative_numbers = true)]
    max_p99_kl: Option<f64>,
    /// The largest perplexity that passes, as a multiple of the source's, such as 1.05
    #[arg(long, value_name = "X", help_heading = "Gate", allow_negative_numbers = true)]
    max_perplexity_ratio: Option<f64>,
    /// The largest mean KL divergence on the assistant's turns that passes [default: from plain rounding's, without --max-kl]
    #[arg(long, value_name = "X", help_heading = "Gate", allow_negative_numbers = true)]
    max_assistant_kl: Option<f64>,
    /// The smallest share of the assistant's turns that greedy decoding must reproduce, from 0 to 1
    #[arg(long, value_name = "X", help_heading = "Gate", allow_negative_numbers = true)]
    min_reproduced: Option<f64>,
    /// The last release's `verify --json` report on the same texts. The candidate must be no worse
    #[arg(long, value_name = "FILE", help_heading = "Gate")]
    previous: Option<PathBuf>,

    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    resources: ResourceArgs,
}

#[derive(Args)]
pub struct CompareArgs {
    /// The original: a folder or a Hub id
    source: PathBuf,
    /// What to score: folders or Hub ids
    #[arg(required = true, value_name = "CANDIDATE")]
    candidates: Vec<PathBuf>,
    /// Merge this PEFT adapter into SOURCE. Repeatable
    #[arg(long, value_name = "ADAPTER")]
    adapter: Vec<PathBuf>,
    #[command(flatten)]
    serving: ServingArgs,
    /// Write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,

    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    resources: ResourceArgs,
}

#[derive(Args)]
pub struct LogitsArgs {
    /// A folder, or a Hub id: org/name[@revision]
    model: PathBuf,
    /// Also round the inputs of quantized matrices, as `verify` does by default
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = false, default_missing_value = "true")]
    activations: bool,
    #[command(flatten)]
    export: ExportArgs,
}

#[derive(Args)]
pub struct ReferenceArgs {
    /// A folder, or a Hub id: org/name[@revision]
    source: PathBuf,
    /// Include the source's head, for logits files and for candidates whose own head has changed
    #[arg(long)]
    with_head: bool,
    #[command(flatten)]
    export: ExportArgs,
}

#[derive(Args)]
struct ServingArgs {
    /// Round the inputs of quantized matrices as the engine does on the GPU; =false judges the weights alone
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true, default_value_t = true, default_missing_value = "true")]
    activations: bool,
    /// The engine that will serve a candidate [default: vllm, or sglang if only that reads it]
    #[arg(long, value_parser = choice::<Engine>())]
    engine: Option<Engine>,
    /// The GPU that will serve it, named as for `capacity` [default: h100]
    #[arg(long, value_name = "NAME")]
    gpu: Option<String>,
}

#[derive(Args)]
struct ExportArgs {
    /// Merge this PEFT adapter into the model. Repeatable
    #[arg(long, value_name = "ADAPTER")]
    adapter: Vec<PathBuf>,
    /// The safetensors file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Replace the file even if this command did not write it
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    text: TextArgs,
    #[command(flatten)]
    resources: ResourceArgs,
}

#[derive(Args)]
#[command(next_help_heading = "Text")]
struct TextArgs {
    /// A file of Parquet, JSON lines, CSV or plain text; a folder or a quoted pattern; or a Hub dataset: org/name[:split]. Repeatable [default: the built-in text]
    #[arg(long, value_name = "DATA")]
    text: Vec<PathBuf>,
    /// Draw the sequences at random, with this seed [default: take the first]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The column that holds the text or the chats, or FIELD=COLUMN, such as user=question or assistant=answer. Repeatable
    #[arg(long, value_name = "COLUMN")]
    column: Vec<String>,
    /// Take only N sequences of each [default: all]
    #[arg(long, value_name = "N")]
    sequences: Option<usize>,
    /// The most tokens in a sequence [default: 512 for plain text; records stay whole]
    #[arg(long, value_name = "N")]
    length: Option<usize>,
}

impl From<TextArgs> for TextOptions {
    fn from(args: TextArgs) -> Self {
        let mut text = Self::default();
        text.set_files(args.text);
        text.sequences = args.sequences;
        text.length = args.length;
        text.seed = args.seed;
        text.columns = args.column;
        text
    }
}

impl From<VerifyArgs> for VerifyOptions {
    fn from(args: VerifyArgs) -> Self {
        let mut options = Self::new(args.source, args.candidate);
        options.max_kl = args.max_kl;
        options.min_top1 = args.min_top1;
        options.max_tensor_error = args.max_tensor_error;
        options.max_p99_kl = args.max_p99_kl;
        options.max_perplexity_ratio = args.max_perplexity_ratio;
        options.max_assistant_kl = args.max_assistant_kl;
        options.min_reproduced = args.min_reproduced;
        options.previous = args.previous;
        options.adapters = args.adapter;
        options.base = args.base;
        options.activations = args.serving.activations;
        options.engine = args.serving.engine;
        options.gpu = args.serving.gpu;
        options.record = args.record;
        options.top_logprobs = args.top_logprobs;
        options.served_model = args.served_model;
        options.text = args.text.into();
        options.resources = args.resources.into();
        options
    }
}

impl From<CompareArgs> for CompareOptions {
    fn from(args: CompareArgs) -> Self {
        let mut options = Self::new(args.source, args.candidates);
        options.adapters = args.adapter;
        options.activations = args.serving.activations;
        options.engine = args.serving.engine;
        options.gpu = args.serving.gpu;
        options.text = args.text.into();
        options.resources = args.resources.into();
        options
    }
}

impl From<LogitsArgs> for LogitsOptions {
    fn from(LogitsArgs { model, activations, export }: LogitsArgs) -> Self {
        let mut options = Self::new(model, export.out);
        options.adapters = export.adapter;
        options.activations = activations;
        options.overwrite = export.overwrite;
        options.text = export.text.into();
        options.resources = export.resources.into();
        options
    }
}

impl From<ReferenceArgs> for ReferenceOptions {
    fn from(ReferenceArgs { source, with_head, export }: ReferenceArgs) -> Self {
        let mut options = Self::new(source, export.out);
        options.adapters = export.adapter;
        options.with_head = with_head;
        options.overwrite = export.overwrite;
        options.text = export.text.into();
        options.resources = export.resources.into();
        options
    }
}
