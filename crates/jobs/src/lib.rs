//! A module for each command, with its options and its report. What this file exports is the whole public surface: the
//! root package re-exports it, and nothing else of the inner crates.
//!
//! Each command is a function that takes options, such as [`ConvertOptions`], and returns a report, such as
//! [`ConvertReport`]. A job reads a folder or a Hub repository through one `Source`, which holds it to one version of
//! the files. It keeps within the [`Resources`] of its options and, if it runs a model, does so on their [`Device`]. A
//! check that runs and fails is a report that has not `passed`. Any other failure is an [`Error`], whose [`ErrorKind`]
//! says what a caller can do.
//!
//! ```no_run
//! use narrowcast_jobs::{ConvertOptions, Recipe, Scheme, VerifyOptions, convert, verify};
//!
//! let mut recipe = Recipe::default();
//! recipe.scheme = Some(Scheme::Mxfp4);
//! convert(&ConvertOptions::new("model", "model-mxfp4", recipe))?;
//!
//! let report = verify(&VerifyOptions::new("model", "model-mxfp4"))?;
//! println!("mean KL {}, passed: {}", report.mean_kl, report.passed);
//! # Ok::<(), narrowcast_jobs::Error>(())
//! ```

mod batch;
mod capacity;
mod card;
mod check;
mod commands;
mod convert;
mod data;
mod device;
mod doctor;
mod error;
mod program;
mod resources;
mod search;
mod source;
mod url;
mod verify;

pub use batch::{BatchOptions, BatchReport, BatchStage, JobReport, JobStatus};
pub use capacity::{CacheSize, CapacityOptions, CapacityReport, DecodeBounds, GroupSize, SchemeSize, Setup};
pub use check::{CheckOptions, CheckReport, Problem, ProblemKind};
pub use commands::*;
pub use convert::{
    CalibrationMemory, ConvertOptions, ConvertReport, DtypeSummary, EngineReport, InspectReport, Outcome, PartReport,
    PlaceOptions, PlaceReport, Progress, RepackOptions, RoleSummary, SkippedFile,
};
pub use doctor::{BenchReport, DeviceCheck, DoctorOptions, DoctorReport, GpuReport, PhaseReport};
pub use error::{Error, ErrorKind, ErrorReport};
pub use narrowcast_checkpoint::{FileHash, SourceHashes, Stop};
pub use narrowcast_compute::DeviceReport;
pub use narrowcast_engines::memory::KvDtype;
pub use narrowcast_engines::{Engine, Evidence, Generation, GpuVerdict, KernelReport, Status, UnknownWord, Verdict};
pub use narrowcast_fidelity::{
    AssistantReport, AssistantScore, BaseReport, BaselineKind, BaselineReport, CandidateReport, Check, CompareReport,
    Difference, Failure, Histogram, JudgedModel, LayerReport, Limits, LossLevel, LossReport, Percentiles,
    RoundedInputs, ServerReport, Stage, TensorReport, TensorsReport, TextFigures, TextReport, TokenReport,
    UnusedTensors, VerifyReport,
};
pub use narrowcast_plan::{Balance, Fallback, Layout, Method, MixedData, Recipe, Rule, Scales, Scheme};
pub use narrowcast_writer::{
    Ancestor, CalibrationRecord, CardRecord, FileRecord, FinishReport, HeldOut, Manifest, Part, SourceRecord,
    TensorRecord, Verification,
};
pub use resources::{Device, Resources};
pub use search::{CurvePoint, SchemeLoss, SearchGroup, SearchOptions, SearchReport};
pub use verify::{CompareOptions, ExportReport, LogitsOptions, ReferenceOptions, TextOptions, VerifyOptions};

use source::Source;
use url::refuse_url;
