use narrowcast_checkpoint::ChoiceError;

/// No plan can be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The recipe or a flag is wrong in itself, or for this model.
    #[error("{0}")]
    Recipe(String),
    /// The result would not load, or would load and answer wrongly.
    #[error("{0}")]
    Refused(String),
    /// A file that the output is to get cannot be read.
    #[error(transparent)]
    Source(narrowcast_checkpoint::Error),
}

impl From<ChoiceError> for Error {
    fn from(error: ChoiceError) -> Self {
        match error {
            ChoiceError::Include(problem) => Self::Recipe(problem),
            ChoiceError::File(error) => Self::Source(error),
        }
    }
}
