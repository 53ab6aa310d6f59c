//! What the doctor found.

use narrowcast_compute::DeviceReport;
use schemars::JsonSchema;
use serde::Serialize;

use crate::CalibrationMemory;

/// What this machine has, and how its device did.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct DoctorReport {
    /// The version of this format: 1.
    pub version: u32,
    /// Whether every check passed.
    pub passed: bool,
    /// The CPU's architecture.
    pub architecture: String,
    /// Worker threads.
    pub threads: u64,
    /// The instruction set that the encoders use.
    pub kernels: String,
    /// The newest CUDA that the driver runs, if there is one.
    pub driver: Option<String>,
    /// cuBLAS's version, if there is a GPU and it loads.
    pub cublas: Option<String>,
    /// The same for cuSOLVER.
    pub cusolver: Option<String>,
    /// The visible GPUs, by their index.
    pub gpus: Vec<GpuReport>,
    /// Where a job with the same flags would run a model. Null if the GPU that was asked for failed.
    pub device: Option<DeviceReport>,
    /// The comparisons with the CPU, if a GPU was asked for.
    pub checks: Vec<DeviceCheck>,
    /// The benchmark, if one was asked for.
    pub bench: Option<BenchReport>,
    /// For a benchmark or its dry run, the most that it takes of the GPU's memory.
    pub device_bytes: Option<u64>,
    /// The same of the host's memory.
    pub host_bytes: Option<u64>,
    /// The same of the scratch folder, for activations.
    pub scratch_bytes: Option<u64>,
    /// What the user should know.
    pub warnings: Vec<String>,
}

/// A GPU.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct GpuReport {
    /// Its product name.
    pub name: String,
    /// All of its memory.
    pub memory_bytes: u64,
    /// Its compute capability, such as `9.0`.
    pub capability: String,
}

/// One comparison of the GPU with the CPU.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct DeviceCheck {
    /// The operation or the trial.
    pub name: String,
    /// The difference.
    pub error: f64,
    /// The largest that passes.
    pub limit: f64,
    /// Whether it is within that.
    pub passed: bool,
}

impl DeviceCheck {
    pub(super) fn new(name: impl Into<String>, error: f64, limit: f64) -> Self {
        // JSON has no infinity and no NaN, and `min` replaces both.
        Self { name: name.into(), error: error.min(f64::MAX), limit, passed: error <= limit }
    }
}

/// One layer, calibrated to MXFP4.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct BenchReport {
    /// Whose shapes it has.
    pub shape: String,
    /// The tokens that it was calibrated on.
    pub tokens: u64,
    /// From the start of the layer until its shard is on the disk. It is 0 in a dry run.
    pub seconds: f64,
    /// Whether it was only planned.
    pub dry_run: bool,
    /// Where its activations wait.
    pub memory: CalibrationMemory,
    /// What a GPU did in each phase. Empty on a CPU and in a dry run.
    pub phases: Vec<PhaseReport>,
}

/// One phase of a calibration on a GPU.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct PhaseReport {
    /// What is done in it.
    pub name: String,
    /// Wall-clock time, until the GPU has finished its work.
    pub seconds: f64,
    /// Kernels, and calls of cuBLAS and cuSOLVER.
    pub launches: u64,
    /// How often the host waited for the GPU.
    pub waits: u64,
    /// The bytes that crossed from the host to the GPU.
    pub bytes_to_device: u64,
    /// The bytes that crossed back.
    pub bytes_to_host: u64,
}
