/// No plan can be made.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The recipe or a flag is wrong in itself, or for this model.
    #[error("{0}")]
    Recipe(String),
    /// The result would not load, or would load and answer wrongly.
    #[error("{0}")]
    Refused(String),
}
