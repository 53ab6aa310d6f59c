//! What each of these jobs settles before the long work: its tokens, its device and its schedule.

use narrowcast_codec::Kernels;
use narrowcast_decoder::RunnableModel;
use narrowcast_fidelity::{Session, SessionInputs, Stage, choose_tokens};
use narrowcast_text::{Reader, Sample};

use super::TextOptions;
use crate::device::Compute;
use crate::{Error, Resources};

/// The options that all these jobs have.
pub(super) struct RunOptions<'a> {
    pub text: &'a TextOptions,
    pub resources: &'a Resources,
    pub kernels: Kernels,
    pub progress: &'a (dyn Fn(Stage) + Sync),
}

impl<'a> RunOptions<'a> {
    /// For one model on the text that was asked for.
    pub fn start_alone(&self, model: &RunnableModel, reader: &Reader) -> Result<(Session<'a>, Compute), Error> {
        let sample = choose_tokens(&[], self.text.file.as_deref(), self.text.selection()?, reader)?;
        self.start(sample, vec![model], model.architecture.vocab, reader)
    }

    pub fn start(
        &self,
        mut sample: Sample,
        models: Vec<&RunnableModel>,
        vocab: usize,
        reader: &Reader,
    ) -> Result<(Session<'a>, Compute), Error> {
        let found = sample.sequences.len();
        if let Some(asked) = self.text.sequences.filter(|&asked| asked > found) {
            sample.warnings.push(format!("{} has {found} of the {asked} sequences that were asked for", sample.name));
        }
        let compute = Compute::choose(self.resources, self.kernels)?;
        let inputs = SessionInputs {
            models,
            vocab,
            tokenizer_bytes: reader.resident_bytes(),
            budget: compute.budget(),
            device: compute.report.clone(),
            kernels: self.kernels,
            scratch: self.resources.scratch.clone().unwrap_or_else(std::env::temp_dir),
            progress: self.progress,
        };
        let mut session = Session::new(sample, inputs)?;
        session.sample.warnings.extend(compute.warning.clone());
        Ok((session, compute))
    }
}
