use narrowcast_checkpoint::{CONFIG, Checkpoint, Tensor, json};

/// The checkpoint's content cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file cannot be read.
    #[error(transparent)]
    Checkpoint(#[from] narrowcast_checkpoint::Error),
    /// The config is unusable, or the tensors as a whole contradict it.
    #[error("{file}: {problem}")]
    Config {
        /// The config's path.
        file: String,
        /// What is wrong and what to do.
        problem: String,
    },
    /// A calibrated tensor cannot be kept until its shard is written.
    #[error("cannot use {}: {cause}. Free some space or fix the permissions, then run the same command to continue", path.display())]
    Stash {
        /// Its file.
        path: std::path::PathBuf,
        /// What the operating system said.
        cause: std::io::Error,
    },
    /// One tensor is at fault.
    #[error("{file}: tensor {tensor} {problem}")]
    Tensor {
        /// The shard's path.
        file: String,
        /// The tensor's name on disk.
        tensor: String,
        /// What is wrong and what to do.
        problem: String,
    },
}

impl Error {
    /// A fault in the checkpoint's config.
    pub fn config(checkpoint: &Checkpoint, problem: impl ToString) -> Self {
        Self::Config { file: checkpoint.store.describe(CONFIG), problem: json::unmark(&problem.to_string()) }
    }

    /// A fault in one of the checkpoint's tensors.
    pub fn tensor(checkpoint: &Checkpoint, tensor: &Tensor, problem: impl Into<String>) -> Self {
        Self::Tensor { file: checkpoint.describe(tensor.span), tensor: tensor.name.clone(), problem: problem.into() }
    }
}
