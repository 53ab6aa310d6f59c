//! The examination from end to end.

use narrowcast_codec::Kernels;
use narrowcast_compute::Cpu;
use narrowcast_cuda::{Depth, Gpu, Installation, InstalledGpu, compare};

use super::bench::Benchmark;
use super::trials::Trials;
use super::{DeviceCheck, DoctorReport, GpuReport};
use crate::device::Compute;
use crate::{Device, Error, Resources};

/// What to examine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DoctorOptions {
    /// Time the calibration of one layer of this model, such as `qwen3-30b-a3b`.
    pub bench: Option<String>,
    /// On so many sequences. Defaults to 512.
    pub sequences: Option<usize>,
    /// Of so many tokens. Defaults to 2,048.
    pub length: Option<usize>,
    /// In true f32, without tensor cores or BF16.
    pub full_precision: bool,
    /// Only plan that calibration, and compare nothing.
    pub dry_run: bool,
    /// The GPU that a dry run plans for: a name from `capacity`'s list, or a TOML file. It need not be present.
    pub gpu: Option<String>,
    /// A GPU that is named here is compared with the CPU.
    pub resources: Resources,
}

/// Describes the machine. A failed check is a report that has not `passed`, not an error.
pub(crate) fn doctor(options: &DoctorOptions) -> Result<DoctorReport, Error> {
    let resources = &options.resources;
    let (workers, kernels) = resources.resolve()?;
    let benchmark = Benchmark::requested(options)?;
    let installation = Installation::survey();

    let mut checks = Vec::new();
    if let Device::Cuda(index) = resources.device
        && !options.dry_run
    {
        checks = check_operations(&installation, index, resources, &workers, kernels)?;
        if all_pass(&checks) {
            checks.extend(Trials::new(resources)?.against_the_cpu()?);
        }
    }

    let mut report = DoctorReport {
        version: 1,
        passed: all_pass(&checks),
        architecture: std::env::consts::ARCH.to_owned(),
        threads: workers.current_num_threads() as u64,
        kernels: kernels.name().to_owned(),
        driver: installation.driver,
        cublas: installation.cublas,
        cusolver: installation.cusolver,
        gpus: installation.cards.into_iter().map(describe_gpu).collect(),
        device: None,
        checks,
        bench: None,
        device_bytes: None,
        host_bytes: None,
        scratch_bytes: None,
        warnings: Vec::new(),
    };
    if !report.passed {
        return Ok(report);
    }
    if options.gpu.is_none() {
        add_chosen_device(&mut report, resources, kernels)?;
    }
    if let Some(benchmark) = benchmark {
        benchmark.add_to(&mut report, options)?;
    }
    Ok(report)
}

/// Compares each of a GPU's operations with the CPU's.
fn check_operations(
    installation: &Installation,
    index: usize,
    resources: &Resources,
    workers: &rayon::ThreadPool,
    kernels: Kernels,
) -> Result<Vec<DeviceCheck>, Error> {
    let memory_limit = resources.device_memory.map(|bytes| bytes as usize);
    let gpu = Gpu::open(installation, index, memory_limit).map_err(Error::device)?;
    let comparisons = workers.install(|| compare(&gpu, &Cpu::new(kernels), Depth::Full)).map_err(Error::device)?;
    Ok(comparisons.into_iter().map(|found| DeviceCheck::new(found.name, found.error, found.limit)).collect())
}

fn all_pass(checks: &[DeviceCheck]) -> bool {
    checks.iter().all(|check| check.passed)
}

/// The device is closed on return, so that a benchmark has all of its memory.
fn add_chosen_device(report: &mut DoctorReport, resources: &Resources, kernels: Kernels) -> Result<(), Error> {
    let compute = Compute::choose(resources, kernels)?;
    report.device = Some(compute.report);
    report.warnings.extend(compute.warning);
    Ok(())
}

fn describe_gpu(gpu: InstalledGpu) -> GpuReport {
    let [major, minor] = gpu.capability;
    GpuReport { name: gpu.name, memory_bytes: gpu.memory_bytes, capability: format!("{major}.{minor}") }
}
