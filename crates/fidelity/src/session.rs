//! What every job settles before the long work: its tokens and its schedule.

use std::ops::Range;
use std::path::PathBuf;

use narrowcast_codec::Kernels;
use narrowcast_compute::{DeviceReport, MemoryBudget};
use narrowcast_decoder::{Readout, RunnableModel, Schedule, Workload};
use narrowcast_text::{MAX_SEQUENCES, MAX_TOKENS, Sample, first_occurrences};

use crate::{Error, TextReport};

/// The memory for a token's id, place and context, and for its figures with each model.
const BYTES_PER_TOKEN: usize = 128;
const BYTES_PER_TOKEN_AND_MODEL: usize = 80;
/// The sums that are kept for each row of the embedding and of the head, while two checkpoints' are compared.
const BYTES_PER_VOCABULARY_ROW: usize = 2 * 160;

/// A token's place in the text.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub sequence: usize,
    pub position: usize,
}

/// One of a run's texts. Tokens are numbered through all of them.
pub(crate) struct Text {
    pub report: TextReport,
    pub tokens: Range<usize>,
    pub turns: Vec<AssistantTurn>,
}

#[derive(Clone)]
pub(crate) struct AssistantTurn {
    /// The tokens that predict it, each of which is one before a token of its own.
    pub tokens: Range<usize>,
    pub is_whole: bool,
    /// The tokens of its chat.
    pub chat: Range<usize>,
}

/// The tokens of a run, and the batches in which they pass.
pub struct Session<'a> {
    pub(crate) sequences: Vec<Vec<u32>>,
    pub(crate) texts: Vec<Text>,
    /// What the user should know of the texts, the models and the device.
    pub warnings: Vec<String>,
    /// Every token's id, through all sequences.
    pub(crate) ids: Vec<u32>,
    pub(crate) places: Vec<Place>,
    /// For each token, the first that has its context.
    pub(crate) first_occurrences: Vec<usize>,
    /// The widths of the matrices that each model passes from layer to layer.
    pub(crate) state_widths: Vec<usize>,
    /// Set if the models predict no tokens.
    pub(crate) readout: Option<Readout>,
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

impl Stage {
    #[doc(hidden)]
    pub fn new(name: &str, done: u64, total: u64) -> Self {
        Self { name: name.to_owned(), done, total }
    }
}

/// What a session is made from.
pub struct SessionInputs<'a, 'b> {
    /// The checkpoints that are open.
    pub models: Vec<&'b RunnableModel<'b>>,
    /// The most models that run side by side.
    pub running: usize,
    /// The size of the vocabulary.
    pub vocab: usize,
    /// What the tokenizer, and any server's predictions, take of the memory.
    pub resident_bytes: usize,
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
    pub fn new(samples: Vec<Sample>, inputs: SessionInputs<'a, '_>) -> Result<Self, Error> {
        let SessionInputs { models, running, vocab, resident_bytes, budget, device, kernels, scratch, progress } =
            inputs;
        let mut sequences = Vec::new();
        let mut texts: Vec<Text> = Vec::new();
        let mut warnings = Vec::new();
        for mut sample in samples {
            sample.check_ids(vocab)?;
            let text = Text::new(&sample, texts.last().map_or(0, |last| last.tokens.end));
            sequences.append(&mut sample.sequences);
            if text.tokens.end > MAX_TOKENS || sequences.len() > MAX_SEQUENCES {
                let problem = format!(
                    "takes the texts over {MAX_TOKENS} tokens or {MAX_SEQUENCES} sequences, the limits of a run. Pass a \
                     lower --sequences"
                );
                return Err(Error::input(sample.name, problem));
            }
            texts.push(text);
            warnings.append(&mut sample.warnings);
            if sample.lost_turns > 0 {
                let Sample { name, lost_turns, .. } = sample;
                warnings.push(format!(
                    "{name}: the template hides {lost_turns} of the assistant's turns, which count as prompts"
                ));
            }
        }
        warnings.extend(models.iter().filter_map(|model| model.warning()));
        let readout = models.first().and_then(|model| Readout::of(model.architecture));
        warnings.extend(readout.map(|readout| readout.explanation().to_owned()));
        let ids = sequences.concat();
        let lengths: Vec<_> = sequences.iter().map(Vec::len).collect();
        let mut places = Vec::new();
        for (sequence, &length) in lengths.iter().enumerate() {
            places.extend((0..length).map(|position| Place { sequence, position }));
        }

        let table_bytes: usize = models.iter().map(|model| model.table_bytes()).sum();
        let token_bytes = (BYTES_PER_TOKEN + BYTES_PER_TOKEN_AND_MODEL * running) * ids.len();
        let row_bytes = if running > 1 { BYTES_PER_VOCABULARY_ROW * vocab } else { 0 };
        // Two configs may differ in how many keys an indexer keeps.
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let state_widths =
            models.iter().map(|model| model.state_widths(longest)).max_by_key(Vec::len).unwrap_or_default();
        let workload = Workload {
            state_widths: &state_widths,
            architecture: models.first().map(|model| model.architecture),
            batch_states: running,
            stored_states: running,
            always_stores: false,
            lengths: &lengths,
            threads: rayon::current_num_threads(),
            held_bytes: table_bytes + row_bytes + token_bytes + resident_bytes,
        };
        let schedule = Schedule::new(&workload, budget)?;
        let first_occurrences = first_occurrences(&sequences);
        Ok(Self {
            sequences,
            texts,
            warnings,
            ids,
            places,
            first_occurrences,
            state_widths,
            readout,
            schedule,
            device,
            kernels,
            scratch,
            progress,
        })
    }

    /// The id that follows a token in its sequence, if the models predict that.
    pub(crate) fn next_id(&self, token: usize) -> Option<u32> {
        let Place { sequence, position } = self.places[token];
        self.sequences[sequence].get(position + 1).copied().filter(|_| self.readout.is_none())
    }

    /// All its texts as one.
    pub(crate) fn whole_text(&self) -> Text {
        let turns = self.texts.iter().flat_map(|text| text.turns.clone()).collect();
        Text { report: self.text_report(), tokens: 0..self.ids.len(), turns }
    }

    /// What a report says of all its texts together.
    pub fn text_report(&self) -> TextReport {
        let reports = || self.texts.iter().map(|text| &text.report);
        TextReport {
            name: Vec::from_iter(reports().map(|report| report.name.as_str())).join(" and "),
            sequences: self.sequences.len() as u64,
            tokens: self.ids.len() as u64,
            cut_records: reports().map(|report| report.cut_records).sum(),
            empty_records: reports().map(|report| report.empty_records).sum(),
            plain_chats: reports().map(|report| report.plain_chats).sum(),
        }
    }
}

impl Text {
    fn new(sample: &Sample, first_token: usize) -> Self {
        let mut starts = vec![first_token];
        let mut end = first_token;
        for ids in &sample.sequences {
            end += ids.len();
            starts.push(end);
        }
        let turns = sample.turns.iter().map(|turn| {
            let chat = starts[turn.sequence]..starts[turn.sequence + 1];
            let tokens = chat.start + turn.positions.start - 1..chat.start + turn.positions.end - 1;
            AssistantTurn { tokens, is_whole: !turn.is_cut, chat }
        });
        Self { report: TextReport::of(sample), tokens: first_token..end, turns: turns.collect() }
    }
}
