//! Chooses where the arithmetic runs, and says why.

use narrowcast_codec::Kernels;
use narrowcast_compute::{Cpu, DeviceReport, Error as DeviceError, MemoryBudget};
use narrowcast_cuda::{Depth, Gpu, Installation, compare};

use crate::{Device, Error, Resources};

/// The backend that was chosen.
pub(crate) enum Chosen {
    /// This machine's cores.
    Cpu(Cpu),
    /// An NVIDIA GPU.
    Gpu(Gpu),
}

/// Evaluates an expression with the backend of a [`Compute`], whichever type that has.
macro_rules! on_backend {
    ($compute:expr, |$backend:ident| $work:expr) => {
        match &$compute.chosen {
            $crate::device::Chosen::Cpu($backend) => $work,
            $crate::device::Chosen::Gpu($backend) => $work,
        }
    };
}

pub(crate) use on_backend;

/// A job's device.
pub(crate) struct Compute {
    /// Its backend.
    pub chosen: Chosen,
    /// For the job's report.
    pub report: DeviceReport,
    /// Set if the machine has a GPU that could not be used.
    pub warning: Option<String>,
    memory_limit: Option<u64>,
}

impl Compute {
    /// A GPU is taken only once it has passed a quick test against the CPU.
    pub fn choose(resources: &Resources, kernels: Kernels) -> Result<Self, Error> {
        let cpu = Cpu::new(kernels);
        let memory_limit = resources.memory;
        let on_cpu = |reason: String, warning| Self {
            chosen: Chosen::Cpu(cpu),
            report: DeviceReport::new("cpu".into(), reason),
            warning,
            memory_limit,
        };
        let index = match resources.device {
            Device::Cpu => return Ok(on_cpu("it was asked for".into(), None)),
            Device::Cuda(index) => index,
            Device::Auto => 0,
        };
        let installation = Installation::survey();
        match open_tested_gpu(&installation, index, resources, &cpu) {
            Ok(gpu) => {
                let report =
                    DeviceReport::new(format!("cuda:{index} ({})", gpu.name), "it passed its self-test".into());
                Ok(Self { chosen: Chosen::Gpu(gpu), report, warning: None, memory_limit })
            }
            Err(problem) if resources.device == Device::Auto => {
                let has_gpu = !installation.cards.is_empty();
                let warning = has_gpu.then(|| format!("the GPU is not used, because {problem}"));
                Ok(on_cpu(problem.cause, warning))
            }
            Err(problem) => Err(Error::device(problem)),
        }
    }

    /// The memory that the run may use.
    pub fn budget(&self) -> MemoryBudget {
        on_backend!(self, |backend| MemoryBudget::new(backend, self.memory_limit))
    }
}

fn open_tested_gpu(
    installation: &Installation,
    index: usize,
    resources: &Resources,
    cpu: &Cpu,
) -> Result<Gpu, DeviceError> {
    let mut gpu = Gpu::open(installation, index, resources.device_memory.map(|bytes| bytes as usize))?;
    let comparisons = compare(&mut gpu, cpu, Depth::Quick)?;
    let Some(failed) = comparisons.iter().find(|found| found.error > found.limit) else { return Ok(gpu) };
    let cause = format!("{} failed its self-test: `{}` is off by {:.1e}", gpu.name, failed.name, failed.error);
    let advice = format!("See `narrowcast doctor --device cuda:{index}`, and unset NVIDIA_TF32_OVERRIDE if it is set");
    Err(DeviceError::new(cause, advice))
}
