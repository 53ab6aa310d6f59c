//! The flags of `search`.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::{ArgGroup, Args};
use narrowcast_jobs::{Engine, KvDtype, Scheme, SearchOptions};

use super::capacity::parse_tokens;
use super::choice::choice;
use super::resources::ResourceArgs;

#[derive(Args)]
#[command(group(ArgGroup::new("budget").args(["size", "gpu"]).required(true).multiple(true)))]
pub struct SearchArgs {
    /// A folder, or a Hub id: org/name[@revision]
    source: PathBuf,
    /// The recipe to write, for `convert --recipe`
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Merge this PEFT adapter into SOURCE. Repeatable
    #[arg(long, value_name = "ADAPTER")]
    adapter: Vec<PathBuf>,
    /// Write the report as one self-contained page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Where to keep the measurements, which serve any budget [default: beside the recipe]
    #[arg(long, value_name = "FILE")]
    measurements: Option<PathBuf>,
    /// Replace a recipe that was edited, or that no search wrote
    #[arg(long)]
    overwrite: bool,

    /// The most that the weights may take, such as 40GB
    #[arg(long, value_name = "SIZE", help_heading = "Budget")]
    size: Option<ByteSize>,
    /// The GPU that must hold and serve the result, named as for `capacity`
    #[arg(long, value_name = "NAME", help_heading = "Budget")]
    gpu: Option<String>,
    /// How many there are [default: --tp, or 1]
    #[arg(long, value_name = "N", help_heading = "Budget")]
    gpus: Option<usize>,
    /// The tokens of a request, such as 32768 or 128k [default: the model's limit]
    #[arg(long, value_name = "TOKENS", value_parser = parse_tokens, help_heading = "Budget")]
    context: Option<usize>,
    /// How many such requests must fit at once [default: 1]
    #[arg(long, value_name = "N", help_heading = "Budget")]
    requests: Option<usize>,
    /// The KV cache's type
    #[arg(long, value_name = "TYPE", default_value = "bf16", help_heading = "Budget", value_parser = choice::<KvDtype>())]
    kv_dtype: KvDtype,

    /// The schemes to choose among, such as mxfp4,fp8-block [default: mxfp4, nvfp4, fp8-block and bf16, as far as they are served]
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', value_parser = choice::<Scheme>(), hide_possible_values = true, help_heading = "Choices")]
    schemes: Vec<Scheme>,
    /// How many values share an INT4 scale: 32, 64 or 128 [default: the largest that the model and the ranks allow]
    #[arg(long, value_name = "N", help_heading = "Choices")]
    group_size: Option<usize>,
    /// Leave matching tensors or modules unquantized. Repeatable
    #[arg(long, value_name = "GLOB", help_heading = "Choices")]
    keep: Vec<String>,
    /// Leave a role unquantized. Repeatable
    #[arg(long, value_name = "ROLE", help_heading = "Choices")]
    keep_role: Vec<String>,
    /// Propose only what this engine serves [default: vllm]
    #[arg(long, value_parser = choice::<Engine>(), help_heading = "Choices")]
    engine: Option<Engine>,
    /// Propose only what loads on N ranks [default: --ep]
    #[arg(long, value_name = "N", help_heading = "Choices")]
    tp: Option<usize>,
    /// The ranks divide the experts N ways [default: 1]
    #[arg(long, value_name = "N", help_heading = "Choices")]
    ep: Option<usize>,

    /// The text to measure on, as for `convert`. Repeat it to mix several [default: the built-in text]
    #[arg(long, value_name = "DATA", help_heading = "Text")]
    calibration: Vec<PathBuf>,
    /// Draw the sequences at random, with this seed [default: take the first]
    #[arg(long, value_name = "N", help_heading = "Text")]
    seed: Option<u64>,
    /// The column that holds the text or the chats, or FIELD=COLUMN. Repeatable
    #[arg(long, value_name = "COLUMN", help_heading = "Text")]
    column: Vec<String>,
    /// Take N sequences. More make the choice surer, and take longer [default: 128, or all]
    #[arg(long, value_name = "N", help_heading = "Text")]
    sequences: Option<usize>,
    /// The most tokens in a sequence [default: 512 for plain text; records stay whole]
    #[arg(long, value_name = "N", help_heading = "Text")]
    length: Option<usize>,

    #[command(flatten)]
    resources: ResourceArgs,
}

impl From<SearchArgs> for SearchOptions {
    fn from(args: SearchArgs) -> Self {
        let mut options = Self::new(args.source, args.out);
        options.adapters = args.adapter;
        options.measurements = args.measurements;
        options.overwrite = args.overwrite;
        options.size = args.size.map(|size| size.as_u64());
        options.gpu = args.gpu;
        options.gpus = args.gpus;
        options.context = args.context;
        options.requests = args.requests;
        options.kv_dtype = args.kv_dtype;
        options.schemes = args.schemes;
        options.group_size = args.group_size;
        options.keep = args.keep;
        options.keep_roles = args.keep_role;
        options.engine = args.engine;
        options.tp = args.tp;
        options.ep = args.ep;
        options.text.set_files(args.calibration);
        options.text.seed = args.seed;
        options.text.columns = args.column;
        options.text.sequences = args.sequences;
        options.text.length = args.length;
        options.resources = args.resources.into();
        options
    }
}
