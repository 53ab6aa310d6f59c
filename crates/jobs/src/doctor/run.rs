//! The examination from end to end.

use std::fs;

use crate::device::Compute;
use crate::{Device, Resources};
use narrowcast_arch::samples;
use narrowcast_compute::Cpu;
use narrowcast_cuda::{Depth, Gpu, Installation, InstalledGpu, compare};

use crate::Error;
use crate::doctor::trials::Trials;
use crate::doctor::{DeviceCheck, DoctorReport, GpuReport};

const MOST_BENCH_TOKENS: usize = 1 << 21;

/// What to examine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DoctorOptions {
    /// Time the calibration of one layer of this model, such as `qwen3-30b-a3b`.
    pub bench: Option<String>,
    /// On so many sequences. Defaults to 128.
    pub sequences: Option<usize>,
    /// Of so many tokens. Defaults to 2,048.
    pub length: Option<usize>,
    /// A GPU that is named here is compared with the CPU.
    pub resources: Resources,
}

/// Describes the machine. A failed check is a report that has not `passed`, not an error.
pub fn doctor(options: &DoctorOptions) -> Result<DoctorReport, Error> {
    let resources = &options.resources;
    let tokens = [options.sequences.unwrap_or(128), options.length.unwrap_or(2048)];
    let (workers, kernels) = resources.resolve()?;
    let bench = options.bench.as_deref().map(|name| shape(name, tokens)).transpose()?;
    let scratch = || {
        let parent = resources.scratch.clone().unwrap_or_else(std::env::temp_dir);
        fs::create_dir_all(&parent)
            .and_then(|()| tempfile::Builder::new().prefix("narrowcast-").tempdir_in(parent))
            .map_err(super::trials::unwritable)
    };
    let installation = Installation::survey();
    let mut checks = Vec::new();
    let all_pass = |checks: &[DeviceCheck]| checks.iter().all(|check| check.passed);
    if let Device::Cuda(index) = resources.device {
        let operations = Gpu::open(&installation, index, resources.device_memory.map(|bytes| bytes as usize))
            .and_then(|mut gpu| workers.install(|| compare(&mut gpu, &Cpu::new(kernels), Depth::Full)))
            .map_err(Error::device)?;
        checks.extend(operations.into_iter().map(|found| DeviceCheck::new(found.name, found.error, found.limit)));
        if all_pass(&checks) {
            checks.extend(Trials { folder: scratch()?.path(), resources }.against_the_cpu()?);
        }
    }
    let passed = all_pass(&checks);
    let choice = passed.then(|| Compute::choose(resources, kernels)).transpose()?;
    let (device, warning) = choice.map(|compute| (compute.report, compute.warning)).unzip();
    let timed = |(name, config)| Trials { folder: scratch()?.path(), resources }.bench(name, &config, tokens);
    let bench = bench.filter(|_| passed).map(timed).transpose()?;

    let Installation { driver, cublas, cusolver, cards, .. } = installation;
    let gpu = |InstalledGpu { name, memory_bytes, capability: [major, minor] }| GpuReport {
        name,
        memory_bytes,
        capability: format!("{major}.{minor}"),
    };
    Ok(DoctorReport {
        version: 1,
        passed,
        architecture: std::env::consts::ARCH.to_owned(),
        threads: workers.current_num_threads() as u64,
        kernels: kernels.name().to_owned(),
        driver,
        cublas,
        cusolver,
        gpus: cards.into_iter().map(gpu).collect(),
        device,
        checks,
        bench,
        warnings: Vec::from_iter(warning.flatten()),
    })
}

fn shape(name: &str, [sequences, length]: [usize; 2]) -> Result<(&'static str, serde_json::Value), crate::Error> {
    let known = samples::benchmarks();
    let refuse = crate::Error::options;
    if !(1..=MOST_BENCH_TOKENS).contains(&sequences.saturating_mul(length)) {
        return Err(refuse(format!("--sequences times --length is not from 1 to {MOST_BENCH_TOKENS}")));
    }
    let names = known.each_ref().map(|(name, _)| *name).join(", ");
    let found = known.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    found.ok_or_else(|| refuse(format!("--bench {name:?} is not one of {names}")))
}
