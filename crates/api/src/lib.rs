//! One function for each command, with typed options and reports. This is the whole public surface:
//! the root package re-exports it, and nothing else of the inner crates.

mod error;

use std::path::Path;

pub use error::{Error, ErrorKind};
pub use narrowcast_batch::{BatchOptions, BatchReport, BatchStage, JobReport, JobStatus};
pub use narrowcast_capacity::{
    CacheSize, CapacityOptions, CapacityReport, DecodeBounds, GroupSize, KvDtype, SchemeSize, Setup,
};
pub use narrowcast_check::{CheckOptions, CheckReport, Problem, ProblemKind};
pub use narrowcast_convert::{
    ConvertOptions, ConvertReport, DtypeSummary, EngineReport, InspectReport, Outcome, PartReport, Progress,
    RepackOptions, RoleSummary, SkippedFile,
};
pub use narrowcast_doctor::{BenchReport, DeviceCheck, DoctorOptions, DoctorReport, GpuReport};
pub use narrowcast_execute::{
    CalibrationRecord, FileRecord, FinishReport, HeldOut, Manifest, Part, SourceRecord, TensorRecord, Verification,
};
pub use narrowcast_job::{Device, DeviceReport, Resources};
pub use narrowcast_plan::{
    Balance, Engine, Fallback, Layout, Method, Recipe, Rule, Scales, Scheme, Status, UnknownWord, Verdict,
};
pub use narrowcast_verify::{
    Check, ExportReport, Failure, Histogram, LayerReport, Limits, LogitsOptions, Percentiles, ReferenceOptions,
    RoundedInputs, Stage, TensorReport, TensorsReport, TextOptions, TextReport, TokenReport, UnusedTensors,
    VerifyOptions, VerifyReport,
};

/// Converts a checkpoint, or continues a conversion that was interrupted.
pub fn convert(options: &ConvertOptions) -> Result<ConvertReport, Error> {
    convert_with_progress(options, |_| {})
}

/// [`convert`], with a function that is called often and from several threads.
pub fn convert_with_progress(
    options: &ConvertOptions,
    progress: impl Fn(Progress) + Sync,
) -> Result<ConvertReport, Error> {
    narrowcast_convert::convert(options, &progress).map_err(Error::converting)
}

/// Completes a folder that was converted in parts. It refuses missing, mismatched or damaged ones.
pub fn finish(output: impl AsRef<Path>) -> Result<FinishReport, Error> {
    check_local(&output)?;
    narrowcast_execute::finish(output.as_ref()).map_err(|error| Error::converting(error.into()))
}

/// Holds a folder against its manifest, and any checkpoint against an engine's rules. A problem is a report that has
/// not `passed`, not an error.
pub fn check(options: &CheckOptions) -> Result<CheckReport, Error> {
    narrowcast_check::check(options).map_err(Error::checking)
}

/// Converts, verifies and reports every job of a job file. A job that fails is in the report, and is not an error.
pub fn batch(options: &BatchOptions) -> Result<BatchReport, Error> {
    batch_with_progress(options, |_| {})
}

/// [`batch`], with a function that is called often and from several threads.
pub fn batch_with_progress(options: &BatchOptions, progress: impl Fn(BatchStage) + Sync) -> Result<BatchReport, Error> {
    narrowcast_batch::batch(options, &progress).map_err(Error::batching)
}

/// Changes how a checkpoint's routed experts are stored, and no value.
pub fn repack(options: &RepackOptions) -> Result<ConvertReport, Error> {
    repack_with_progress(options, |_| {})
}

/// [`repack`], with a function that is called often and from several threads.
pub fn repack_with_progress(
    options: &RepackOptions,
    progress: impl Fn(Progress) + Sync,
) -> Result<ConvertReport, Error> {
    narrowcast_convert::repack(options, &progress).map_err(Error::converting)
}

/// Judges a candidate against its source. A missed limit is a report that has not `passed`, not an error.
pub fn verify(options: &VerifyOptions) -> Result<VerifyReport, Error> {
    verify_with_progress(options, |_| {})
}

/// [`verify`], with a function that is called before each step.
pub fn verify_with_progress(options: &VerifyOptions, progress: impl Fn(Stage) + Sync) -> Result<VerifyReport, Error> {
    narrowcast_verify::verify(options, &progress).map_err(Error::verifying)
}

/// Saves a source's side of a verification, which [`verify`] then takes as its source.
pub fn reference(options: &ReferenceOptions) -> Result<ExportReport, Error> {
    reference_with_progress(options, |_| {})
}

/// [`reference`], with a function that is called before each step.
pub fn reference_with_progress(
    options: &ReferenceOptions,
    progress: impl Fn(Stage) + Sync,
) -> Result<ExportReport, Error> {
    narrowcast_verify::reference(options, &progress).map_err(Error::verifying)
}

/// Writes a model's logits on a text.
pub fn logits(options: &LogitsOptions) -> Result<ExportReport, Error> {
    logits_with_progress(options, |_| {})
}

/// [`logits`], with a function that is called before each step.
pub fn logits_with_progress(options: &LogitsOptions, progress: impl Fn(Stage) + Sync) -> Result<ExportReport, Error> {
    narrowcast_verify::logits(options, &progress).map_err(Error::verifying)
}

/// Describes a folder or a Hub id from its config and headers.
pub fn inspect(model: impl AsRef<Path>) -> Result<InspectReport, Error> {
    narrowcast_convert::inspect(model.as_ref()).map_err(Error::converting)
}

/// Says what a model takes and which GPUs hold it. A setup that does not fit is a report that says so, not an error.
pub fn capacity(options: &CapacityOptions) -> Result<CapacityReport, Error> {
    narrowcast_capacity::capacity(options).map_err(Error::sizing)
}

/// Describes this machine, and checks or times its device. A failed check is a report that has not `passed`.
pub fn doctor(options: &DoctorOptions) -> Result<DoctorReport, Error> {
    narrowcast_doctor::doctor(options).map_err(Error::examining)
}

/// Refuses a path to write to that is a URL, as every function here does with its own.
pub fn check_local(path: impl AsRef<Path>) -> Result<(), Error> {
    narrowcast_job::refuse_url(path.as_ref()).map_err(|error| Error::converting(error.into()))
}

/// Reads a TOML recipe.
pub fn read_recipe(path: impl AsRef<Path>) -> Result<Recipe, Error> {
    narrowcast_plan::read_recipe(path.as_ref()).map_err(|error| Error::converting(error.into()))
}
