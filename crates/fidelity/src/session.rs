//! What every job settles before the long work: its tokens and its schedule.

use std::path::PathBuf;

use narrowcast_codec::Kernels;
use narrowcast_compute::{DeviceReport, MemoryBudget};
use narrowcast_decoder::{RunnableModel, Schedule, Workload};
use narrowcast_text::Sample;

use crate::{Error, TextReport};

/// The memory for a token's id, place and figures.
const BYTES_PER_TOKEN: usize = 128;

/// A token's place in the text.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub sequence: usize,
    pub position: usize,
}

/// The tokens of a run, and the batches in which they pass.
pub struct Session<'a> {
    /// The sequences, and what the user should know of them.
    pub sample: Sample,
    /// Every token's id, through all sequences.
    pub(crate) ids: Vec<u32>,
    pub(crate) places: Vec<Place>,
    /// The batches.
    pub schedule: Schedule,
    /// Where it runs.
    pub device: DeviceReport,
    pub(crate) kernels: Kernels,
    pub(crate) scratch: PathBuf,
    pub(crate) progress: &'a (dyn Fn(Stage) + Sync),
}

/// How far a run through a model has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stage {
    /// What it is working on, such as `layer 3`.
    pub name: String,
    /// Steps done. A step is one batch of tokens through one layer or the head.
    pub done: u64,
    /// Steps in all.
    pub total: u64,
}

/// What a session is made from.
pub struct SessionInputs<'a, 'b> {
    /// The models that are to run.
    pub models: Vec<&'b RunnableModel<'b>>,
    /// The size of the vocabulary.
    pub vocab: usize,
    /// What the tokenizer takes of the memory.
    pub tokenizer_bytes: usize,
    /// The memory that the run may take.
    pub budget: MemoryBudget,
    /// Where it runs.
    pub device: DeviceReport,
    /// For decoding weights on the host.
    pub kernels: Kernels,
    /// For activations, if they spill.
    pub scratch: PathBuf,
    /// Is called before each step.
    pub progress: &'a (dyn Fn(Stage) + Sync),
}

impl<'a> Session<'a> {
    /// Refuses ids beyond the vocabulary, and a budget that is too low.
    pub fn new(mut sample: Sample, inputs: SessionInputs<'a, '_>) -> Result<Self, Error> {
        let SessionInputs { models, vocab, tokenizer_bytes, budget, device, kernels, scratch, progress } = inputs;
        sample.check_ids(vocab)?;
        sample.warnings.extend(models.iter().filter_map(|model| model.warning()));
        let ids = sample.sequences.concat();
        let lengths: Vec<_> = sample.sequences.iter().map(Vec::len).collect();
        let mut places = Vec::new();
        for (sequence, &length) in lengths.iter().enumerate() {
            places.extend((0..length).map(|position| Place { sequence, position }));
        }

        let table_bytes: usize = models.iter().map(|model| model.table_bytes()).sum();
        let workload = Workload {
            architecture: models.first().map(|model| model.architecture),
            models: models.len(),
            lengths: &lengths,
            threads: rayon::current_num_threads(),
            held_bytes: table_bytes + BYTES_PER_TOKEN * ids.len() + tokenizer_bytes,
        };
        let schedule = Schedule::new(&workload, budget)?;
        Ok(Self { sample, ids, places, schedule, device, kernels, scratch, progress })
    }

    /// The id that follows a token in its sequence.
    pub(crate) fn next_id(&self, token: usize) -> Option<u32> {
        let Place { sequence, position } = self.places[token];
        self.sample.sequences[sequence].get(position + 1).copied()
    }

    /// What a report says of its tokens.
    pub fn text_report(&self) -> TextReport {
        TextReport {
            name: self.sample.name.clone(),
            sequences: self.sample.sequences.len() as u64,
            tokens: self.ids.len() as u64,
            cut_records: self.sample.cut_records as u64,
            plain_chats: self.sample.plain_chats as u64,
        }
    }
}
