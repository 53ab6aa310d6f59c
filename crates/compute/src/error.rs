//! The error of a backend's operations.

/// The device failed, or cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}. {advice}")]
pub struct Error {
    /// What is wrong.
    pub cause: String,
    advice: String,
}

impl Error {
    /// The advice is a sentence on what to do.
    pub fn new(cause: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { cause: cause.into(), advice: advice.into() }
    }
}
