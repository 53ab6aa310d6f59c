//! What each of these jobs settles before the long work: its tokens, its device and its schedule.

use narrowcast_codec::Kernels;
use narrowcast_decoder::RunnableModel;
use narrowcast_fidelity::{Saved, Session, SessionInputs, Stage, choose_tokens};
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
    /// The texts that were asked for, which the saved files must cover.
    pub fn choose_tokens(&self, files: &[&Saved], reader: &Reader) -> Result<Vec<Sample>, Error> {
        let selection = self.text.selection()?;
        let mut samples = choose_tokens(files, &self.text.open(self.resources)?, &selection, reader)?;
        for sample in &mut samples {
            let found = sample.sequences.len();
            if let Some(asked) = self.text.sequences.filter(|&asked| asked > found) {
                sample
                    .warnings
                    .push(format!("{} has {found} of the {asked} sequences that were asked for", sample.name));
            }
        }
        Ok(samples)
    }

    /// `models` are open, and `running` is the most that run side by side. `resident_bytes` are held meanwhile.
    pub fn start(
        &self,
        samples: Vec<Sample>,
        models: Vec<&RunnableModel>,
        running: usize,
        vocab: usize,
        resident_bytes: usize,
    ) -> Result<(Session<'a>, Compute), Error> {
        let compute = Compute::choose(self.resources, self.kernels)?;
        let inputs = SessionInputs {
            models,
            running,
            vocab,
            resident_bytes,
            budget: compute.budget,
            device: compute.report.clone(),
            kernels: self.kernels,
            scratch: self.resources.scratch.clone().unwrap_or_else(std::env::temp_dir),
            progress: self.progress,
        };
        let mut session = Session::new(samples, inputs)?;
        session.warnings.extend(compute.warning.clone());
        Ok((session, compute))
    }
}
