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
    pub(crate) fn converting(error: narrowcast_convert::Error) -> Self {
        use narrowcast_convert::Error::*;
        let kind = match &error {
            Job(error) => of_job(error),
            Source(error) => of_input(error),
            Run(error) => of_run(error),
            Plan(narrowcast_plan::Error::Source(error)) => of_file(error),
            Plan(narrowcast_plan::Error::Refused(_)) => ErrorKind::Refused,
            Plan(_) | Execute(narrowcast_execute::Error::Memory { .. }) => ErrorKind::Options,
            Execute(_) => ErrorKind::Output,
        };
        Self { kind, cause: error.into() }
    }

    pub(crate) fn verifying(error: narrowcast_verify::Error) -> Self {
        use narrowcast_verify::Error::*;
        let kind = match &error {
            Job(error) => of_job(error),
            Input(error) => of_input(error),
            Run(error) => of_run(error),
            Output { .. } => ErrorKind::Output,
        };
        Self { kind, cause: error.into() }
    }

    pub(crate) fn sizing(error: narrowcast_capacity::Error) -> Self {
        use narrowcast_capacity::Error::*;
        Self::converting(match error {
            Job(error) => error.into(),
            Source(error) => error.into(),
            Plan(error) => error.into(),
        })
    }

    pub(crate) fn checking(error: narrowcast_check::Error) -> Self {
        match error {
            narrowcast_check::Error::Job(error) => Self::converting(error.into()),
            narrowcast_check::Error::Source(error) => Self::converting(error.into()),
            narrowcast_check::Error::Plan(error) => Self::converting(error.into()),
        }
    }

    pub(crate) fn batching(error: narrowcast_batch::Error) -> Self {
        let kind =
            if matches!(error, narrowcast_batch::Error::Invalid(_)) { ErrorKind::Options } else { ErrorKind::Output };
        Self { kind, cause: error.into() }
    }

    pub(crate) fn examining(error: narrowcast_doctor::Error) -> Self {
        use narrowcast_doctor::Error::*;
        match error {
            Job(error) => Self::converting(error.into()),
            Convert(error) => Self::converting(error),
            Verify(error) => Self::verifying(error),
            Scratch(_) => Self { kind: ErrorKind::Output, cause: error.into() },
        }
    }

    /// Which kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

fn of_job(error: &narrowcast_job::Error) -> ErrorKind {
    match error {
        narrowcast_job::Error::Options(_) => ErrorKind::Options,
        narrowcast_job::Error::Device(_) => ErrorKind::Device,
        narrowcast_job::Error::Hub(_) => ErrorKind::Download,
        narrowcast_job::Error::Folder(_) => ErrorKind::Source,
    }
}

fn of_file(error: &narrowcast_checkpoint::Error) -> ErrorKind {
    if matches!(error, narrowcast_checkpoint::Error::Fetch(_)) { ErrorKind::Download } else { ErrorKind::Source }
}

fn of_input(error: &narrowcast_weights::Error) -> ErrorKind {
    match error {
        narrowcast_weights::Error::Checkpoint(error) => of_file(error),
        narrowcast_weights::Error::Stash { .. } => ErrorKind::Output,
        _ => ErrorKind::Source,
    }
}

fn of_run(error: &narrowcast_model::Error) -> ErrorKind {
    match error {
        narrowcast_model::Error::Weights(error) => of_input(error),
        narrowcast_model::Error::Device(_) => ErrorKind::Device,
        narrowcast_model::Error::Memory(_) => ErrorKind::Options,
        narrowcast_model::Error::Scratch { .. } => ErrorKind::Output,
    }
}
