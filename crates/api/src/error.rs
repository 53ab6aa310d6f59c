use narrowcast_convert::Error as Inner;

/// Why a command failed. The message names the file, the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Inner>);

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or the recipe is wrong.
    Options,
    /// The source is unreadable, damaged or inconsistent.
    Source,
    /// The Hub could not deliver. A rerun continues.
    Download,
    /// The engine would not load the result, or would misread it. Nothing was written.
    Refused,
    /// The output folder is occupied, full or unwritable. A rerun continues.
    Output,
}

impl Error {
    pub(crate) fn new(inner: Inner) -> Self {
        Self(Box::new(inner))
    }

    /// Which kind of failure it is.
    pub fn kind(&self) -> ErrorKind {
        use narrowcast_checkpoint::Error::Fetch;
        match *self.0 {
            Inner::Hub(_) | Inner::Source(narrowcast_weights::Error::Checkpoint(Fetch(_))) => ErrorKind::Download,
            Inner::Source(_) => ErrorKind::Source,
            Inner::Plan(narrowcast_plan::Error::Refused(_)) => ErrorKind::Refused,
            Inner::Options(_) | Inner::Plan(_) | Inner::Execute(narrowcast_execute::Error::Memory { .. }) => {
                ErrorKind::Options
            }
            Inner::Execute(_) => ErrorKind::Output,
        }
    }
}
