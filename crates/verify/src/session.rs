//! What every job settles before the long work: its tokens and its schedule.

use std::path::PathBuf;

use narrowcast_codec::Kernels;
use narrowcast_job::{Compute, Resources};
use narrowcast_model::{Demand, Description, Schedule};
use narrowcast_text::{Reader, Sample, Selection};

use narrowcast_weights::Model;

use crate::{Error, Stage, TextOptions, TextReport};

/// A token's id, place and figures.
const BYTES_PER_TOKEN: usize = 128;

/// A token's place in the text.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub sequence: usize,
    pub position: usize,
}

pub(crate) struct Session<'a> {
    pub sample: Sample,
    /// Every token's id, through all sequences.
    pub ids: Vec<u32>,
    pub places: Vec<Place>,
    pub schedule: Schedule,
    pub compute: Compute,
    pub kernels: Kernels,
    pub scratch: PathBuf,
    pub progress: &'a (dyn Fn(Stage) + Sync),
}

impl TextOptions {
    pub(crate) fn selection(&self) -> Result<Selection, Error> {
        Selection::checked(self.sequences, self.length).map_err(Error::options)
    }

    pub(crate) fn read(&self, reader: &Reader) -> Result<Sample, Error> {
        let selection = self.selection()?;
        Ok(self.file.as_ref().map_or_else(|| reader.evaluation(selection), |file| reader.file(file, selection))?)
    }
}

/// What a session is made from.
pub(crate) struct Setup<'a, 'b> {
    pub models: Vec<&'b Description<'b>>,
    pub vocab: usize,
    pub reader: &'b Reader<'b>,
    pub text: &'b TextOptions,
    pub resources: &'b Resources,
    pub kernels: Kernels,
    pub progress: &'a (dyn Fn(Stage) + Sync),
}

impl<'a> Session<'a> {
    pub fn new(mut sample: Sample, setup: Setup<'a, '_>) -> Result<Self, Error> {
        let Setup { models, vocab, reader, text, resources, kernels, progress } = setup;
        let lengths: Vec<_> = sample.sequences.iter().map(Vec::len).collect();
        let of_sequence =
            |(sequence, &length): (usize, &usize)| (0..length).map(move |position| Place { sequence, position });
        let (ids, places) =
            (sample.sequences.concat(), Vec::from_iter(lengths.iter().enumerate().flat_map(of_sequence)));
        sample.check_ids(vocab)?;
        if let Some(asked) = text.sequences.filter(|&asked| asked > lengths.len()) {
            sample.warnings.push(format!(
                "{} has {} of the {asked} sequences that were asked for",
                sample.name,
                lengths.len()
            ));
        }
        sample.warnings.extend(models.iter().filter_map(|description| description.warning()));
        let tables: usize = models.iter().map(|description| description.table_bytes()).sum();
        let demand = Demand {
            architecture: models.first().map(|description| description.architecture),
            models: models.len(),
            lengths: &lengths,
            threads: rayon::current_num_threads(),
            held_bytes: tables + BYTES_PER_TOKEN * ids.len() + reader.resident_bytes(),
        };
        let compute = Compute::choose(resources, kernels)?;
        let schedule = Schedule::new(&demand, compute.bound())?;
        sample.warnings.extend(compute.warning.clone());
        let scratch = resources.scratch.clone().unwrap_or_else(std::env::temp_dir);
        Ok(Self { sample, ids, places, schedule, compute, kernels, scratch, progress })
    }

    /// The id that follows a token in its sequence.
    pub fn next_id(&self, token: usize) -> Option<u32> {
        let Place { sequence, position } = self.places[token];
        self.sample.sequences[sequence].get(position + 1).copied()
    }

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

/// A model's shards, in the order that a run first needs them.
pub(crate) fn shards_in_order(description: &Description) -> Vec<String> {
    let (checkpoint, mut files) = (&description.model.checkpoint, Vec::new());
    for shard in
        description.model.weights.iter().flat_map(|weight| weight.spans()).flat_map(|span| checkpoint.shards_of(span))
    {
        if !files.contains(&shard) {
            files.push(shard);
        }
    }
    files.into_iter().map(|shard| checkpoint.shards[shard].file.clone()).collect()
}

pub(crate) fn describe<'a>(model: &'a Model<'a>) -> Result<Description<'a>, narrowcast_model::Error> {
    Description::new(model, "Compare two logits files from your engine instead")
}
