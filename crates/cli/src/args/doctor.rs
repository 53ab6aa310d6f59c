//! The flags of `doctor`.

use clap::Args;
use narrowcast_jobs::DoctorOptions;

use super::resources::ResourceArgs;

#[derive(Args)]
pub struct DoctorArgs {
    /// Time the calibration of one layer: qwen3-30b-a3b, qwen3-235b-a22b, llama-3-8b or smollm2-135m
    #[arg(long, value_name = "SHAPE", num_args = 0..=1, default_missing_value = "qwen3-30b-a3b")]
    bench: Option<String>,
    /// The sequences to time it on [default: 128]
    #[arg(long, value_name = "N", requires = "bench")]
    sequences: Option<usize>,
    /// Their length [default: 2048]
    #[arg(long, value_name = "N", requires = "bench")]
    length: Option<usize>,
    #[command(flatten)]
    resources: ResourceArgs,
}

impl From<DoctorArgs> for DoctorOptions {
    fn from(args: DoctorArgs) -> Self {
        let mut options = Self::default();
        options.bench = args.bench;
        options.sequences = args.sequences;
        options.length = args.length;
        options.resources = args.resources.into();
        options
    }
}
