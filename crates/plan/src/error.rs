use narrowcast_checkpoint::ChoiceError;
use narrowcast_engines::{Status, Verdict};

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

impl Error {
    /// The refusal of an output on which an engine has this verdict, with the sizes that would load.
    pub(crate) fn refused_by(verdict: &Verdict) -> Self {
        let outcome = if verdict.status == Status::Misreads {
            "would load this and answer wrongly"
        } else {
            "would not load this"
        };
        let mut message = format!("{} {outcome}: {}", verdict.engine, verdict.reasons[0]);
        for (flag, sizes) in [("--tp", &verdict.tp), ("--ep", &verdict.ep)] {
            if !sizes.is_empty() {
                let sizes: Vec<_> = sizes.iter().map(usize::to_string).collect();
                message += &format!(". It would load with {flag} {}", sizes.join(", "));
            }
        }
        Self::Refused(message)
    }
}

impl From<ChoiceError> for Error {
    fn from(error: ChoiceError) -> Self {
        match error {
            ChoiceError::Include(problem) => Self::Recipe(problem),
            ChoiceError::File(error) => Self::Source(error),
        }
    }
}
