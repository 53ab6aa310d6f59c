//! Why a command failed, and what a caller can do about it.

use std::io;

use schemars::JsonSchema;
use serde::Serialize;

/// Why a command failed. The message names the file, the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    class: Class,
    cause: Box<dyn std::error::Error + Send + Sync>,
}

/// What an error is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or the recipe is wrong.
    Options,
    /// A model or a data file is unreadable, damaged or inconsistent.
    Source,
    /// The Hub or a server could not deliver.
    Download,
    /// The engine would not load the result, or would misread it. Nothing was written.
    Refused,
    /// The output or scratch folder is occupied, full or unwritable. A rerun of a conversion continues.
    Output,
    /// The device failed.
    Device,
    /// The caller asked the job to stop. A rerun continues.
    Stopped,
}

/// An error, as JSON has it.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ErrorReport {
    /// What it is about.
    pub kind: ErrorKind,
    /// The file, the cause and the next step.
    pub message: String,
    /// Whether the same job may succeed later, as after an outage, a full disk or another run's lock.
    pub transient: bool,
}

#[derive(Clone, Copy, Debug)]
struct Class {
    kind: ErrorKind,
    is_transient: bool,
}

impl ErrorKind {
    fn lasting(self) -> Class {
        Class { kind: self, is_transient: false }
    }

    fn transient(self) -> Class {
        Class { kind: self, is_transient: true }
    }
}

impl Error {
    /// One that the same job would meet again.
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { class: kind.lasting(), cause: message.into().into() }
    }

    /// Which kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.class.kind
    }

    /// Whether the same job may succeed later, as after an outage, a full disk or another run's lock.
    pub fn is_transient(&self) -> bool {
        self.class.is_transient
    }

    /// The same as plain data.
    pub fn report(&self) -> ErrorReport {
        ErrorReport { kind: self.kind(), message: self.to_string(), transient: self.is_transient() }
    }

    /// The same failure in other words.
    pub(crate) fn reworded(&self, message: impl Into<String>) -> Self {
        Self { class: self.class, cause: message.into().into() }
    }

    /// The fault in a model that it stems from, if it does.
    pub(crate) fn source_fault(&self) -> Option<&narrowcast_weights::Error> {
        match (self.cause.downcast_ref(), self.cause.downcast_ref()) {
            (Some(narrowcast_writer::Error::Source(fault)), _)
            | (_, Some(narrowcast_decoder::Error::Weights(fault))) => Some(fault),
            _ => self.cause.downcast_ref(),
        }
    }

    pub(crate) fn options(problem: impl Into<String>) -> Self {
        Self::new(ErrorKind::Options, problem)
    }

    /// A fault in a file that is read.
    pub(crate) fn input(file: impl Into<String>, problem: impl Into<String>) -> Self {
        narrowcast_checkpoint::Error::invalid(file, problem).into()
    }

    pub(crate) fn output(problem: String) -> Self {
        Self::new(ErrorKind::Output, problem)
    }

    /// A server that does not answer now.
    pub(crate) fn outage(problem: String) -> Self {
        Self { class: ErrorKind::Download.transient(), cause: problem.into() }
    }

    /// The GPU that was asked for cannot be used.
    pub(crate) fn device(problem: narrowcast_compute::Error) -> Self {
        Self::new(ErrorKind::Device, format!("--device cuda: {problem}"))
    }
}

/// An error of an inner crate.
trait Cause: std::error::Error + Send + Sync + 'static {
    fn class(&self) -> Class;
}

#[doc(hidden)]
impl<T: Cause> From<T> for Error {
    fn from(cause: T) -> Self {
        Self { class: cause.class(), cause: cause.into() }
    }
}

/// A write may succeed later, unless the path or its permissions are wrong.
fn of_write(cause: &io::Error) -> Class {
    use io::ErrorKind::{AlreadyExists, IsADirectory, NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem};
    match cause.kind() {
        AlreadyExists | IsADirectory | NotADirectory | NotFound | PermissionDenied | ReadOnlyFilesystem => {
            ErrorKind::Output.lasting()
        }
        _ => ErrorKind::Output.transient(),
    }
}

impl Cause for narrowcast_hub::Error {
    fn class(&self) -> Class {
        match self {
            Self::Refused { .. } => ErrorKind::Download.lasting(),
            Self::Transfer { .. } => ErrorKind::Download.transient(),
            Self::Disk { cause, .. } => Class { kind: ErrorKind::Download, ..of_write(cause) },
            Self::Stopped => ErrorKind::Stopped.transient(),
        }
    }
}

impl Cause for narrowcast_checkpoint::Error {
    fn class(&self) -> Class {
        match self {
            Self::Fetch(cause) => {
                cause.downcast_ref().map_or(ErrorKind::Download.transient(), narrowcast_hub::Error::class)
            }
            Self::Read { .. } | Self::Invalid { .. } => ErrorKind::Source.lasting(),
            Self::Changed { .. } => ErrorKind::Source.transient(),
            Self::Stopped => ErrorKind::Stopped.transient(),
        }
    }
}

impl Cause for narrowcast_weights::Error {
    fn class(&self) -> Class {
        match self {
            Self::Checkpoint(cause) => cause.class(),
            Self::Stash { cause, .. } => of_write(cause),
            Self::Config { .. } | Self::Tensor { .. } => ErrorKind::Source.lasting(),
        }
    }
}

impl Cause for narrowcast_plan::Error {
    fn class(&self) -> Class {
        match self {
            Self::Recipe(_) => ErrorKind::Options.lasting(),
            Self::Refused(_) => ErrorKind::Refused.lasting(),
            Self::Source(cause) => cause.class(),
        }
    }
}

impl Cause for narrowcast_decoder::Error {
    fn class(&self) -> Class {
        match self {
            Self::Weights(cause) => cause.class(),
            Self::Device(_) => ErrorKind::Device.lasting(),
            Self::Memory(_) => ErrorKind::Options.lasting(),
            Self::Scratch { cause, .. } => of_write(cause),
        }
    }
}

impl Cause for narrowcast_writer::Error {
    fn class(&self) -> Class {
        match self {
            Self::Source(cause) => cause.class(),
            Self::Memory { .. } => ErrorKind::Options.lasting(),
            Self::Write { cause, .. } => of_write(cause),
            Self::Folder { .. } => ErrorKind::Output.lasting(),
            Self::Busy { .. } | Self::Full { .. } => ErrorKind::Output.transient(),
        }
    }
}

impl Cause for narrowcast_fidelity::Error {
    fn class(&self) -> Class {
        match self {
            Self::Input(cause) => cause.class(),
            Self::Run(cause) => cause.class(),
            Self::Output { .. } => ErrorKind::Output.lasting(),
        }
    }
}
