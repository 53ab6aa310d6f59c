//! The record of a file that is not copied.

/// A file of the source that is left out of the output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    /// Its name in the source.
    pub file: String,
    /// Why it is left out.
    pub reason: &'static str,
}
