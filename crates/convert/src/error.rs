/// Why a job stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It could not start.
    #[error(transparent)]
    Job(#[from] narrowcast_job::Error),
    /// The source cannot be used.
    #[error(transparent)]
    Source(#[from] narrowcast_weights::Error),
    /// No plan can be made.
    #[error(transparent)]
    Plan(#[from] narrowcast_plan::Error),
    /// The model could not be run.
    #[error(transparent)]
    Run(narrowcast_model::Error),
    /// The plan could not be carried out.
    #[error(transparent)]
    Execute(narrowcast_execute::Error),
}

impl From<narrowcast_checkpoint::Error> for Error {
    fn from(error: narrowcast_checkpoint::Error) -> Self {
        Self::Source(error.into())
    }
}

impl From<narrowcast_execute::Error> for Error {
    fn from(error: narrowcast_execute::Error) -> Self {
        match error {
            narrowcast_execute::Error::Source(error) => Self::Source(error),
            error => Self::Execute(error),
        }
    }
}

impl From<narrowcast_model::Error> for Error {
    fn from(error: narrowcast_model::Error) -> Self {
        match error {
            narrowcast_model::Error::Weights(error) => Self::Source(error),
            error => Self::Run(error),
        }
    }
}
