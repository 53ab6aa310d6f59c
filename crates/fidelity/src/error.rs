//! The error of a comparison or an export.

/// Why a comparison stopped before it had an answer.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A model or a file cannot be used.
    #[error(transparent)]
    Input(#[from] narrowcast_weights::Error),
    /// A model cannot be run.
    #[error(transparent)]
    Run(narrowcast_decoder::Error),
    /// The output cannot be written.
    #[error("{file}: {problem}")]
    Output {
        /// Its path.
        file: String,
        /// What is wrong and what to do.
        problem: String,
    },
}

impl Error {
    pub(crate) fn input(file: impl Into<String>, problem: impl Into<String>) -> Self {
        narrowcast_checkpoint::Error::invalid(file, problem).into()
    }
}

impl From<narrowcast_checkpoint::Error> for Error {
    fn from(error: narrowcast_checkpoint::Error) -> Self {
        Self::Input(error.into())
    }
}

impl From<narrowcast_compute::Error> for Error {
    fn from(error: narrowcast_compute::Error) -> Self {
        Self::Run(error.into())
    }
}

impl From<narrowcast_decoder::Error> for Error {
    fn from(error: narrowcast_decoder::Error) -> Self {
        match error {
            narrowcast_decoder::Error::Weights(error) => Self::Input(error),
            error => Self::Run(error),
        }
    }
}
