//! A module for each command, with its options and its report. What this file exports is the whole public surface: the
//! root package re-exports it, and nothing else of the inner crates.
//!
//! `commands.rs` has a function for each command. Every job starts from a `source` of files, the `resources` that it may
//! use and, if it runs a model, a `device`. It fails with an [`Error`], whose [`ErrorKind`] says what a caller can do.

mod batch;
mod capacity;
mod card;
mod check;
mod commands;
mod convert;
mod device;
mod doctor;
mod error;
mod resources;
mod source;
mod url;
mod verify;

pub use batch::{BatchOptions, BatchReport, BatchStage, JobReport, JobStatus};
pub use capacity::{CacheSize, CapacityOptions, CapacityReport, DecodeBounds, GroupSize, SchemeSize, Setup};
pub use check::{CheckOptions, CheckReport, Problem, ProblemKind};
pub use commands::*;
pub use convert::{
    ConvertOptions, ConvertReport, DtypeSummary, EngineReport, InspectReport, Outcome, PartReport, Progress,
    RepackOptions, RoleSummary, SkippedFile,
};
pub use doctor::{BenchReport, DeviceCheck, DoctorOptions, DoctorReport, GpuReport};
pub use error::{Error, ErrorKind};
pub use narrowcast_compute::DeviceReport;
pub use narrowcast_engines::memory::KvDtype;
pub use narrowcast_engines::{Engine, Status, UnknownWord, Verdict};
pub use narrowcast_fidelity::{
    Check, Failure, Histogram, LayerReport, Limits, Percentiles, RoundedInputs, Stage, TensorReport, TensorsReport,
    TextReport, TokenReport, UnusedTensors, VerifyReport,
};
pub use narrowcast_plan::{Balance, Fallback, Layout, Method, Recipe, Rule, Scales, Scheme};
pub use narrowcast_writer::{
    CalibrationRecord, FileRecord, FinishReport, HeldOut, Manifest, Part, SourceRecord, TensorRecord, Verification,
};
pub use resources::{Device, Resources};
use source::Source;
use url::{is_url, refuse_url};
pub use verify::{ExportReport, LogitsOptions, ReferenceOptions, TextOptions, VerifyOptions};
