//! The flags for devices, threads and memory, which several commands share.

use std::path::PathBuf;

use bytesize::ByteSize;
use clap::Args;
use narrowcast_jobs::{Device, Resources};

#[derive(Args)]
#[command(next_help_heading = "Resources")]
pub struct ResourceArgs {
    /// Where a model runs: cpu, cuda[:N], or auto for a GPU that passes a self-test
    #[arg(long, default_value = "auto")]
    device: Device,
    /// Worker threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// A limit on resident memory [default: 384MiB to round, 1GiB to verify, half of what is free to calibrate, or what it needs]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// A limit on GPU memory [default: what is free]
    #[arg(long, value_name = "SIZE")]
    device_memory: Option<ByteSize>,
    /// For activations that outgrow --memory, and --drop-downloads [default: inside a conversion's OUT, or $TMPDIR]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// scalar, portable, avx2 or avx512; all give the same bytes [default: the fastest]
    #[arg(long, value_name = "NAME", env = "NARROWCAST_KERNELS")]
    kernels: Option<String>,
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
