//! What a job may use of the machine.

use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;

use narrowcast_codec::Kernels;

use crate::Error;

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
    /// A bound on resident memory, in bytes.
    pub memory: Option<u64>,
    /// A bound on GPU memory, in bytes.
    pub device_memory: Option<u64>,
    /// A folder for temporary files. Defaults to a hidden one in a conversion's output, and otherwise to the system's.
    pub scratch: Option<PathBuf>,
    /// `scalar`, `portable`, `avx2` or `avx512`. Defaults to the fastest that the CPU has.
    pub kernels: Option<String>,
}

impl Resources {
    /// Checks every setting, and gives the workers and their kernels.
    pub fn resolve(&self) -> Result<(rayon::ThreadPool, Kernels), Error> {
        let wrong = |problem: String| Err(Error::options(problem));

        if self.device_memory == Some(0) {
            return wrong("--device-memory is 0. Give a size such as 40GiB".into());
        }
        self.scratch.as_deref().map_or(Ok(()), crate::refuse_url)?;
        if let Some(scratch) = self.scratch.as_ref().filter(|scratch| scratch.exists() && !scratch.is_dir()) {
            return wrong(format!("--scratch {} is a file. Name a folder", scratch.display()));
        }
        let threads = self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZero::get));
        if !(1..=MAX_THREADS).contains(&threads) {
            return wrong(format!("--threads {threads} is not from 1 to {MAX_THREADS}"));
        }
        let workers = rayon::ThreadPoolBuilder::new().num_threads(threads).build();
        let workers = workers
            .map_err(|error| Error::options(format!("cannot start {threads} threads: {error}. Lower --threads")))?;

        let Some(name) = &self.kernels else { return Ok((workers, Kernels::best())) };
        let available = Kernels::available();
        match available.iter().find(|kernels| kernels.name().eq_ignore_ascii_case(name)) {
            Some(&kernels) => Ok((workers, kernels)),
            None => {
                let names: Vec<_> = available.into_iter().map(Kernels::name).collect();
                wrong(format!("this CPU has no {name:?} kernels. Choose from {}", names.join(", ")))
            }
        }
    }
}
