//! The flags of `doctor`.

use clap::Args;
use narrowcast_jobs::DoctorOptions;

use super::resources::ResourceArgs;

#[derive(Args)]
pub struct DoctorArgs {
    /// Time the calibration of one layer: qwen3-30b-a3b, qwen3-235b-a22b, deepseek-v3, llama-3-8b or smollm2-135m
    #[arg(long, value_name = "SHAPE", num_args = 0..=1, default_missing_value = "qwen3-30b-a3b")]
    bench: Option<String>,
    /// The sequences to time it on [default: 512]
    #[arg(long, value_name = "N", requires = "bench")]
    sequences: Option<usize>,
    /// Their length [default: 2048]
    #[arg(long, value_name = "N", requires = "bench")]
    length: Option<usize>,
    /// Calibrate in true f32, without tensor cores or BF16
    #[arg(long, requires = "bench")]
    full_precision: bool,
    /// Only plan it: say how much memory it takes, and where the activations will be
    #[arg(long, requires = "bench")]
    dry_run: bool,
    /// The GPU to plan for, named as for `capacity`. It need not be present
    #[arg(long, value_name = "NAME", requires = "dry_run")]
    gpu: Option<String>,
    #[command(flatten)]
    resources: ResourceArgs,
}

impl From<DoctorArgs> for DoctorOptions {
    fn from(args: DoctorArgs) -> Self {
        let mut options = Self::default();
        options.bench = args.bench;
        options.sequences = args.sequences;
        options.length = args.length;
        options.full_precision = args.full_precision;
        options.dry_run = args.dry_run;
        options.gpu = args.gpu;
        options.resources = args.resources.into();
        options
    }
}
