//! What a job may use of the machine.

use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;

use narrowcast_checkpoint::Stop;
use narrowcast_codec::Kernels;

use crate::source::hashes::KnownHashes;
use crate::{Error, refuse_url};

const MAX_THREADS: usize = 1024;

/// Where the arithmetic runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU if it passes a quick self-test, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU, by its index.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => {
                let index = other.strip_prefix("cuda:").and_then(|index| index.parse().ok());
                index.map(Self::Cuda).ok_or_else(|| format!("{text:?} is not one of auto, cpu, cuda, cuda:N"))
            }
        }
    }
}

/// Limits on what a job uses.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Resources {
    /// Where the arithmetic runs.
    pub device: Device,
    /// Worker threads. Defaults to one for each core.
    pub threads: Option<usize>,
    /// A limit on resident memory, in bytes.
    pub memory: Option<u64>,
    /// A limit on GPU memory, in bytes.
    pub device_memory: Option<u64>,
    /// A folder for temporary files. Defaults to a hidden one in a conversion's output, and otherwise to the system's.
    pub scratch: Option<PathBuf>,
    /// `scalar`, `portable`, `avx2` or `avx512`. Defaults to the fastest that the CPU has.
    pub kernels: Option<String>,
    /// Ends the job early, from another thread.
    pub stop: Stop,
    /// The hashes that a batch's steps share. Any other job trusts only those that it has computed itself.
    pub(crate) known_hashes: Option<KnownHashes>,
}

impl Resources {
    /// Checks every setting, and gives the workers and their kernels.
    pub fn resolve(&self) -> Result<(rayon::ThreadPool, Kernels), Error> {
        if self.device_memory == Some(0) {
            return Err(Error::options("--device-memory is 0. Give a size such as 40GiB"));
        }
        if let Some(scratch) = &self.scratch {
            refuse_url(scratch)?;
            if scratch.exists() && !scratch.is_dir() {
                return Err(Error::options(format!("--scratch {} is a file. Name a folder", scratch.display())));
            }
        }
        Ok((self.start_workers()?, self.choose_kernels()?))
    }

    fn start_workers(&self) -> Result<rayon::ThreadPool, Error> {
        let threads = self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::options(format!("--threads {threads} is not from 1 to {MAX_THREADS}")));
        }
        rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .map_err(|error| Error::options(format!("cannot start {threads} threads: {error}. Lower --threads")))
    }

    fn choose_kernels(&self) -> Result<Kernels, Error> {
        let Some(name) = &self.kernels else { return Ok(Kernels::best()) };
        let available = Kernels::available();
        if let Some(&kernels) = available.iter().find(|kernels| kernels.name().eq_ignore_ascii_case(name)) {
            return Ok(kernels);
        }
        let names: Vec<_> = available.into_iter().map(Kernels::name).collect();
        Err(Error::options(format!("this CPU has no {name:?} kernels. Choose from {}", names.join(", "))))
    }
}
