//! Chooses where the arithmetic runs, and says why.

use narrowcast_codec::Kernels;
use narrowcast_compute::{Backend, Cpu, DeviceReport, Error as DeviceError, MemoryBudget};
use narrowcast_cuda::{Depth, Gpu, GpuBudget, Installation, OLDEST_CAPABILITY, compare};
use narrowcast_engines::memory::GpuModel;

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
    /// The memory that the run may use.
    pub budget: MemoryBudget,
}

impl Compute {
    /// A GPU is taken only once it has passed a quick test against the CPU.
    pub fn choose(resources: &Resources, kernels: Kernels) -> Result<Self, Error> {
        let cpu = Cpu::new(kernels);
        let on_cpu = |reason: String, warning| Self {
            chosen: Chosen::Cpu(cpu.clone()),
            report: DeviceReport::new("cpu".into(), reason),
            warning,
            budget: MemoryBudget::new(cpu.profile(), resources.memory),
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
                let budget = MemoryBudget::new(gpu.profile(), resources.memory);
                Ok(Self { chosen: Chosen::Gpu(gpu), report, warning: None, budget })
            }
            Err(problem) if resources.device == Device::Auto => {
                let warning = installation.has_gpu.then(|| format!("the GPU is not used, because {problem}"));
                Ok(on_cpu(problem.cause, warning))
            }
            Err(problem) => Err(Error::device(problem)),
        }
    }

    /// For a dry run, which plans for a GPU that need not be present and runs nothing.
    pub fn planned(name: &str, resources: &Resources, kernels: Kernels) -> Result<Self, Error> {
        let gpu = GpuModel::chosen(Some(name), None).map_err(Error::options)?;
        if !gpu.has_cuda_capability(OLDEST_CAPABILITY.into()) {
            let problem = format!(
                "{} cannot calibrate. Name an NVIDIA GPU with compute capability {OLDEST_CAPABILITY}.0 or later",
                gpu.name
            );
            return Err(Error::options(problem));
        }
        let memory = gpu.memory() as usize;
        let limit = resources.device_memory.map(|bytes| bytes as usize);
        let profile = GpuBudget::new(&gpu.name, memory, memory, limit).map_err(Error::device)?.profile;
        Ok(Self {
            chosen: Chosen::Cpu(Cpu::new(kernels)),
            report: DeviceReport::new(format!("cuda ({})", gpu.name), "the dry run plans for it".into()),
            warning: None,
            budget: MemoryBudget::new(profile, resources.memory),
        })
    }
}

fn open_tested_gpu(
    installation: &Installation,
    index: usize,
    resources: &Resources,
    cpu: &Cpu,
) -> Result<Gpu, DeviceError> {
    let gpu = Gpu::open(installation, index, resources.device_memory.map(|bytes| bytes as usize))?;
    let comparisons = compare(&gpu, cpu, Depth::Quick)?;
    let Some(failed) = comparisons.iter().find(|found| found.error > found.limit) else { return Ok(gpu) };
    let cause = format!("{} failed its self-test: `{}` is off by {:.1e}", gpu.name, failed.name, failed.error);
    let advice = format!("See `narrowcast doctor --device cuda:{index}`, and unset NVIDIA_TF32_OVERRIDE if it is set");
    Err(DeviceError::new(cause, advice))
}
