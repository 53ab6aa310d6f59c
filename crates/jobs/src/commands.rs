//! One function for each command, with typed options and reports.

use std::path::Path;

use crate::{
    BatchOptions, BatchReport, BatchStage, CapacityOptions, CapacityReport, CheckOptions, CheckReport, CompareOptions,
    CompareReport, ConvertOptions, ConvertReport, DoctorOptions, DoctorReport, Error, ExportReport, FinishReport,
    InspectReport, LogitsOptions, PlaceOptions, PlaceReport, Progress, Recipe, ReferenceOptions, RepackOptions,
    SearchOptions, SearchReport, Stage, Stop, VerifyOptions, VerifyReport,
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
    crate::convert::convert(options, &progress)
}

/// Completes a folder that was converted in parts. It refuses missing, mismatched or damaged ones.
pub fn finish(output: impl AsRef<Path>) -> Result<FinishReport, Error> {
    finish_until(output, &Stop::default())
}

/// [`finish`], which another thread can stop.
pub fn finish_until(output: impl AsRef<Path>, stop: &Stop) -> Result<FinishReport, Error> {
    check_local(&output)?;
    Ok(narrowcast_writer::finish(output.as_ref(), stop)?)
}

/// Checks a folder against its manifest, and any checkpoint against an engine's rules. A problem is a report that has
/// not `passed`, not an error.
pub fn check(options: &CheckOptions) -> Result<CheckReport, Error> {
    crate::check::check(options)
}

/// Converts, verifies and reports every job of a job file. A job that fails is in the report, and is not an error.
pub fn batch(options: &BatchOptions) -> Result<BatchReport, Error> {
    batch_with_progress(options, |_| {})
}

/// [`batch`], with a function that is called often and from several threads.
pub fn batch_with_progress(options: &BatchOptions, progress: impl Fn(BatchStage) + Sync) -> Result<BatchReport, Error> {
    crate::batch::batch(options, &progress)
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
    crate::convert::repack(options, &progress)
}

/// Writes SGLang's map of a checkpoint's experts to ranks, and reads no weights.
pub fn place(options: &PlaceOptions) -> Result<PlaceReport, Error> {
    crate::convert::place(options)
}

/// Judges a candidate against its source. A missed limit is a report that has not `passed`, not an error.
pub fn verify(options: &VerifyOptions) -> Result<VerifyReport, Error> {
    verify_with_progress(options, |_| {})
}

/// [`verify`], with a function that is called before each step.
pub fn verify_with_progress(options: &VerifyOptions, progress: impl Fn(Stage) + Sync) -> Result<VerifyReport, Error> {
    crate::verify::verify_reusing(options, None, &progress)
}

/// Scores several candidates in one pass over their source.
pub fn compare(options: &CompareOptions) -> Result<CompareReport, Error> {
    compare_with_progress(options, |_| {})
}

/// [`compare`], with a function that is called before each step.
pub fn compare_with_progress(
    options: &CompareOptions,
    progress: impl Fn(Stage) + Sync,
) -> Result<CompareReport, Error> {
    crate::verify::compare(options, &progress)
}

/// Writes the recipe that loses least within a size, or on some GPUs. A budget that cannot be met is an error.
pub fn search(options: &SearchOptions) -> Result<SearchReport, Error> {
    search_with_progress(options, |_| {})
}

/// [`search`], with a function that is called before each layer.
pub fn search_with_progress(options: &SearchOptions, progress: impl Fn(Stage) + Sync) -> Result<SearchReport, Error> {
    crate::search::search(options, &progress)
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
    crate::verify::reference(options, &progress)
}

/// Writes a model's logits on a text.
pub fn logits(options: &LogitsOptions) -> Result<ExportReport, Error> {
    logits_with_progress(options, |_| {})
}

/// [`logits`], with a function that is called before each step.
pub fn logits_with_progress(options: &LogitsOptions, progress: impl Fn(Stage) + Sync) -> Result<ExportReport, Error> {
    crate::verify::logits(options, &progress)
}

/// Describes a folder or a Hub id from its config and headers.
pub fn inspect(model: impl AsRef<Path>) -> Result<InspectReport, Error> {
    crate::convert::inspect(model.as_ref())
}

/// Says what a model takes and which GPUs hold it. A setup that does not fit is a report that says so, not an error.
pub fn capacity(options: &CapacityOptions) -> Result<CapacityReport, Error> {
    crate::capacity::capacity(options)
}

/// Describes this machine, and checks or times its device. A failed check is a report that has not `passed`.
pub fn doctor(options: &DoctorOptions) -> Result<DoctorReport, Error> {
    crate::doctor::doctor(options)
}

/// Refuses a path to write to that is a URL, as every function here does with its own.
pub fn check_local(path: impl AsRef<Path>) -> Result<(), Error> {
    crate::refuse_url(path.as_ref())
}

/// Reads a TOML recipe.
pub fn read_recipe(path: impl AsRef<Path>) -> Result<Recipe, Error> {
    Ok(narrowcast_plan::read_recipe(path.as_ref())?)
}
