//! Opens either file.

use std::path::Path;

use narrowcast_checkpoint::TensorFile;
use narrowcast_codec::Kernels;
use narrowcast_decoder::RunnableModel;

use super::format::{KIND_KEY, VERSION, VERSION_KEY};
use super::logits::LogitsFile;
use super::reference::{Reference, head_digest};
use crate::Error;

/// Files of other formats, which get a clearer message than a malformed header would give.
const OTHER_EXTENSIONS: [&str; 7] = ["pt", "pth", "npy", "npz", "bin", "gguf", "json"];

/// A file that stands in for a model.
pub enum Saved {
    /// Its logits.
    Logits(LogitsFile),
    /// Its final hidden states.
    Reference(Reference),
}

impl Saved {
    /// Reads the header and the ids.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let extension = path.extension().unwrap_or_default();
        if OTHER_EXTENSIONS.iter().any(|&other| extension == other) {
            let problem = "is not a safetensors file. Name a checkpoint's folder, a logits file or a saved reference";
            return Err(Error::input(path.display().to_string(), problem));
        }
        let file = TensorFile::open(path)?;
        let kind = file.metadata(KIND_KEY);
        // An engine's file has no kind, and a version there is not ours.
        if kind.is_some()
            && let Some(version) = file.metadata(VERSION_KEY)
            && version != VERSION
        {
            let problem = format!("is of version {version}, and this release reads {VERSION}. Upgrade narrowcast");
            return Err(file.fault(problem).into());
        }
        match kind {
            Some(Reference::KIND) => Reference::new(file).map(Self::Reference),
            _ => LogitsFile::new(file).map(Self::Logits),
        }
    }

    /// The size of its vocabulary.
    pub fn vocab(&self) -> usize {
        match self {
            Self::Logits(logits) => logits.vocab,
            Self::Reference(reference) => reference.vocab,
        }
    }

    /// The file, and the ids that it holds.
    pub fn content(&self) -> (&TensorFile, &[Vec<u32>]) {
        match self {
            Self::Logits(logits) => (&logits.file, &logits.ids),
            Self::Reference(reference) => (&reference.file, &reference.ids),
        }
    }

    /// Refuses a reference that has no head and can borrow none.
    pub fn check_head(&self, candidate: Option<&RunnableModel>, kernels: Kernels) -> Result<(), Error> {
        let Self::Reference(reference) = self else { return Ok(()) };
        if candidate.is_some_and(|candidate| candidate.model.has_other_head()) {
            let problem =
                "is of a model that predicts tokens, and the candidate is not. Compare a model with its own source";
            return Err(reference.file.fault(problem).into());
        }
        if reference.head.is_some() {
            return Ok(());
        }
        let reason = match candidate {
            None => "a logits file or a server has none to lend",
            Some(candidate) => {
                let has_same_width = candidate.architecture.hidden == reference.hidden;
                if has_same_width && head_digest(candidate, kernels)? == reference.head_digest {
                    return Ok(());
                }
                "the candidate's head is not the source's: it is quantized, damaged or another model's"
            }
        };
        let problem = format!(
            "was saved without its head, and {reason}. Verify against the source, or save the reference --with-head"
        );
        Err(reference.file.fault(problem).into())
    }
}
