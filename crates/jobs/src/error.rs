/// Why a command failed. The message names the file, the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Error {
    kind: ErrorKind,
    cause: Box<dyn std::error::Error + Send + Sync>,
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or the recipe is wrong.
    Options,
    /// A model or a data file is unreadable, damaged or inconsistent.
    Source,
    /// The Hub could not deliver. A rerun continues.
    Download,
    /// The engine would not load the result, or would misread it. Nothing was written.
    Refused,
    /// The output or scratch folder is occupied, full or unwritable. A rerun of a conversion continues.
    Output,
    /// The device failed.
    Device,
}

impl Error {
    /// Which kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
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
        Self { kind: ErrorKind::Options, cause: problem.into().into() }
    }

    /// A fault in a file that is read.
    pub(crate) fn input(file: impl Into<String>, problem: impl Into<String>) -> Self {
        narrowcast_checkpoint::Error::invalid(file, problem).into()
    }

    pub(crate) fn output(problem: String) -> Self {
        Self { kind: ErrorKind::Output, cause: problem.into() }
    }

    /// The GPU that was asked for cannot be used.
    pub(crate) fn device(problem: narrowcast_compute::Error) -> Self {
        Self { kind: ErrorKind::Device, cause: format!("--device cuda: {problem}").into() }
    }
}

/// An error of an inner crate.
trait Cause: std::error::Error + Send + Sync + 'static {
    fn kind(&self) -> ErrorKind;
}

#[doc(hidden)]
impl<T: Cause> From<T> for Error {
    fn from(cause: T) -> Self {
        Self { kind: cause.kind(), cause: cause.into() }
    }
}

impl Cause for narrowcast_hub::Error {
    fn kind(&self) -> ErrorKind {
        ErrorKind::Download
    }
}

impl Cause for narrowcast_checkpoint::Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Fetch(_) => ErrorKind::Download,
            Self::Read { .. } | Self::Invalid { .. } | Self::Changed { .. } => ErrorKind::Source,
        }
    }
}

impl Cause for narrowcast_weights::Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Checkpoint(cause) => cause.kind(),
            Self::Stash { .. } => ErrorKind::Output,
            Self::Config { .. } | Self::Tensor { .. } => ErrorKind::Source,
        }
    }
}

impl Cause for narrowcast_plan::Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Recipe(_) => ErrorKind::Options,
            Self::Refused(_) => ErrorKind::Refused,
            Self::Source(cause) => cause.kind(),
        }
    }
}

impl Cause for narrowcast_decoder::Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Weights(cause) => cause.kind(),
            Self::Device(_) => ErrorKind::Device,
            Self::Memory(_) => ErrorKind::Options,
            Self::Scratch { .. } => ErrorKind::Output,
        }
    }
}

impl Cause for narrowcast_writer::Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Source(cause) => cause.kind(),
            Self::Memory { .. } => ErrorKind::Options,
            Self::Write { .. } | Self::Folder { .. } => ErrorKind::Output,
        }
    }
}

impl Cause for narrowcast_fidelity::Error {
    fn kind(&self) -> ErrorKind {
        match self {
            Self::Input(cause) => cause.kind(),
            Self::Run(cause) => cause.kind(),
            Self::Output { .. } => ErrorKind::Output,
        }
    }
}
