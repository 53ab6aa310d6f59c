//! Turns data into sequences of one model's tokens.

use std::fs::File;
use std::io::Read;
use std::ops::{ControlFlow, Range};
use std::path::Path;
use std::sync::OnceLock;

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use narrowcast_checkpoint::Store;
use serde_json::Value;

use crate::chat::Chat;
use crate::data::{self, DataFormat, DecodedText};
use crate::record::Record;
use crate::template::{Prompt, Template};
use crate::tokenizer::{SpecialTokens, Tokenizer};
use crate::turns::RenderedChat;
use crate::{Error, MAX_TOKENS, Sample, Selection, Turn, builtin};

/// The length at which plain text is cut into sequences, unless the selection has one.
const PLAIN_LENGTH: usize = 512;
/// The most plain text that is tokenized.
const MAX_PLAIN_BYTES: u64 = 32 << 20;
/// The tokens of a text's beginning are final once this many more follow.
const LOOKAHEAD_TOKENS: usize = 1024;
/// A first guess at how much text gives a number of tokens. More is tokenized if it falls short.
const GUESSED_BYTES_PER_TOKEN: usize = 4;
/// The memory that parsing a tokenizer may take, for each byte of its file.
const MEMORY_PER_TOKENIZER_BYTE: usize = 16;
const BUILT_IN_NAME: &str = "the built-in text";

/// Where records come from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum RecordSource {
    /// The built-in text must suit every model, so a chat that no template takes goes in as plain text.
    BuiltIn,
    /// A user's records are tokenized as they are, or refused.
    User,
}

/// Reads data for one model.
pub struct Reader<'a> {
    store: Option<&'a dyn Store>,
    tokenizer: OnceLock<Tokenizer>,
    undated: bool,
    finds_turns: bool,
}

impl<'a> Reader<'a> {
    /// Without a model's files, only `input_ids` can be read.
    pub fn new(store: Option<&'a dyn Store>) -> Self {
        Self { store, tokenizer: OnceLock::new(), undated: false, finds_turns: false }
    }

    /// Tells chat templates a fixed date, so that a file gives the same tokens on every day.
    pub fn undated(self) -> Self {
        Self { undated: true, ..self }
    }

    /// Also finds the assistant's turns in a user's chats.
    pub fn with_turns(self) -> Self {
        Self { finds_turns: true, ..self }
    }

    /// The most memory that the tokenizer takes, which is while it is parsed.
    pub fn resident_bytes(&self) -> usize {
        MEMORY_PER_TOKENIZER_BYTE * self.tokenizer_bytes().unwrap_or(0) as usize
    }

    /// The size of the model's tokenizer file, if it has one.
    pub fn tokenizer_bytes(&self) -> Option<u64> {
        let store = self.store?;
        let file = Tokenizer::file_in(store)?;
        Some(store.files()[file])
    }

    /// The text of some tokens, if the model has a tokenizer that can be read.
    pub fn decode(&self, ids: &[u32]) -> Option<String> {
        self.tokenizer("").ok()?.decode(ids)
    }

    /// The built-in evaluation text. Each record starts as the tokenizer starts a text.
    pub fn evaluation(&self, selection: Selection) -> Result<Sample, Error> {
        self.records(builtin::EVALUATION.as_bytes(), BUILT_IN_NAME, selection, RecordSource::BuiltIn)
    }

    /// The built-in calibration text, which shares nothing with that for evaluation.
    pub fn calibration(&self, selection: Selection) -> Result<Sample, Error> {
        self.records(builtin::CALIBRATION.as_bytes(), BUILT_IN_NAME, selection, RecordSource::BuiltIn)
    }

    /// A user's file.
    pub fn file(&self, path: &Path, selection: Selection) -> Result<Sample, Error> {
        let format = DataFormat::of(path)?;
        let name = path.display().to_string();
        let file = File::open(path).map_err(Error::reading(path))?;
        let sample = match format {
            DataFormat::Records => self.records(file, &name, selection, RecordSource::User)?,
            DataFormat::Plain => self.plain(file, name, selection)?,
        };
        if sample.sequences.is_empty() {
            return Err(Error::invalid(sample.name, "is empty. Name a file that has text or records"));
        }
        Ok(sample)
    }

    /// Loads the tokenizer on first use. `data_name` is the data that needs it, for the error if there is no model.
    fn tokenizer(&self, data_name: &str) -> Result<&Tokenizer, Error> {
        if let Some(tokenizer) = self.tokenizer.get() {
            return Ok(tokenizer);
        }
        let problem =
            "needs a tokenizer, and neither side is a model. Give a .jsonl file whose records hold `input_ids`";
        let store = self.store.ok_or_else(|| Error::invalid(data_name, problem))?;
        let tokenizer = Tokenizer::open(store)?;
        Ok(self.tokenizer.get_or_init(|| tokenizer))
    }

    fn plain(&self, file: File, name: String, selection: Selection) -> Result<Sample, Error> {
        let decoded = data::decode(file, MAX_PLAIN_BYTES, &name)?;
        let length = selection.length.unwrap_or(PLAIN_LENGTH);
        // One token past the limit is enough to refuse the text.
        let wanted = selection.sequences.unwrap_or(usize::MAX).saturating_mul(length).min(MAX_TOKENS + 1);
        let ids = self.first_tokens(&decoded, wanted, &name)?;

        let sequences = ids.chunks(length).map(<[u32]>::to_vec).collect();
        let mut sample = Sample { name, sequences, ..Sample::default() };
        sample.check_size(ids.len())?;
        if starts_with_record(&decoded.text) {
            sample.warnings.push(format!("{} is read as plain text. If it holds records, name it .jsonl", sample.name));
        }
        Ok(sample)
    }

    /// The first `wanted` tokens that the whole text would give, from no more of it than that takes.
    fn first_tokens(&self, decoded: &DecodedText, wanted: usize, name: &str) -> Result<Vec<u32>, Error> {
        let text = &decoded.text;
        let tokenizer = self.tokenizer(name)?;
        let enough = wanted + LOOKAHEAD_TOKENS;
        let mut prefix_bytes = GUESSED_BYTES_PER_TOKEN * enough;
        loop {
            let end = (prefix_bytes..text.len()).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len());
            let mut ids = tokenizer.encode(&text[..end], SpecialTokens::Omit)?;
            let is_at_end = end == text.len();
            if ids.len() >= enough || (is_at_end && decoded.is_whole) {
                ids.truncate(wanted);
                return Ok(ids);
            }
            if is_at_end {
                let problem = format!("is over the limit of {MAX_PLAIN_BYTES} bytes. Pass --sequences");
                return Err(Error::invalid(name, problem));
            }
            prefix_bytes += prefix_bytes / 2;
        }
    }

    fn records(
        &self,
        from: impl Read,
        name: &str,
        selection: Selection,
        source: RecordSource,
    ) -> Result<Sample, Error> {
        let sample = Sample { name: name.to_owned(), ..Sample::default() };
        let mut builder = SampleBuilder { reader: self, source, selection, template: None, sample, tokens: 0 };
        let mut outcome = Ok(());
        data::each_record(from, name, &mut |record| {
            outcome = builder.add(record);
            if outcome.is_err() || builder.is_full() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        outcome?;
        Ok(builder.sample)
    }

    fn template(&self, tokenizer: &Tokenizer, source: RecordSource) -> Result<Option<Template>, Error> {
        let Some(store) = self.store else { return Ok(None) };
        let now = if source == RecordSource::BuiltIn || self.undated {
            builtin::now()
        } else {
            source_date_epoch().unwrap_or_else(Zoned::now)
        };
        Template::open(store, &tokenizer.settings, now)
    }
}

/// A sample that grows by a sequence for each record.
struct SampleBuilder<'a> {
    reader: &'a Reader<'a>,
    source: RecordSource,
    selection: Selection,
    /// It is loaded at the first chat.
    template: Option<Template>,
    sample: Sample,
    /// How many tokens the sample has.
    tokens: usize,
}

impl SampleBuilder<'_> {
    fn add(&mut self, record: Value) -> Result<(), Error> {
        let mut ids = match Record::parse(record).map_err(|problem| self.invalid_record(&problem))? {
            Record::Ids(ids) => ids,
            Record::Text(text) => self.encode_text(&text)?,
            Record::Chat(chat) => self.encode_chat(&chat)?,
        };
        if ids.is_empty() {
            return Err(self.invalid_record("has no tokens"));
        }
        let length = self.selection.length.unwrap_or(usize::MAX);
        if ids.len() > length {
            ids.truncate(length);
            self.sample.cut_records += 1;
        }
        ids.shrink_to_fit();
        self.tokens += ids.len();
        self.sample.sequences.push(ids);
        self.sample.check_size(self.tokens)
    }

    fn is_full(&self) -> bool {
        self.selection.sequences == Some(self.sample.sequences.len())
    }

    fn encode_text(&self, text: &str) -> Result<Vec<u32>, Error> {
        let special_tokens = match self.source {
            RecordSource::BuiltIn => SpecialTokens::Add,
            RecordSource::User => SpecialTokens::Omit,
        };
        self.reader.tokenizer(&self.sample.name)?.encode(text, special_tokens)
    }

    fn encode_chat(&mut self, chat: &Chat) -> Result<Vec<u32>, Error> {
        let is_built_in = self.source == RecordSource::BuiltIn;
        let tokenizer = self.reader.tokenizer(&self.sample.name)?;
        if self.template.is_none() {
            self.template = match self.reader.template(tokenizer, self.source) {
                Ok(template) => template,
                Err(_) if is_built_in => None,
                Err(error) => return Err(error),
            };
        }
        match self.template.as_ref().map(|template| (template, template.render(chat, Prompt::None))) {
            Some((template, Ok(text))) => {
                // A template writes the special tokens itself.
                let ids = tokenizer.encode(&text, SpecialTokens::Omit)?;
                if self.reader.finds_turns && !is_built_in {
                    let turns = RenderedChat { chat, text: &text, ids: &ids, template, tokenizer }.turns()?;
                    self.add_turns(turns);
                }
                Ok(ids)
            }
            Some((_, Err(_))) | None if is_built_in => {
                self.sample.plain_chats += 1;
                self.encode_text(&chat.transcript())
            }
            Some((_, Err(error))) => Err(self.invalid_record(&format!("fails in the model's chat template: {error}"))),
            None => Err(self.invalid_record("is a chat, and the model has no chat template")),
        }
    }

    /// Those of the record that is being added, as far as its length lets them in. No token predicts a first one.
    fn add_turns(&mut self, turns: Vec<Option<Range<usize>>>) {
        let length = self.selection.length.unwrap_or(usize::MAX);
        self.sample.lost_turns += turns.iter().filter(|turn| turn.is_none()).count();
        for whole in turns.into_iter().flatten() {
            let positions = whole.start.max(1)..whole.end.min(length);
            if !positions.is_empty() {
                self.sample.turns.push(Turn {
                    sequence: self.sample.sequences.len(),
                    positions,
                    is_cut: whole.end > length,
                });
            }
        }
    }

    /// The error for the record that is being added.
    fn invalid_record(&self, problem: &str) -> Error {
        let number = self.sample.sequences.len() + 1;
        Error::invalid(&self.sample.name, format!("record {number} {problem}. Correct or remove it"))
    }
}

fn starts_with_record(text: &str) -> bool {
    let first_line = text.lines().next().unwrap_or_default();
    serde_json::from_str::<Value>(first_line).is_ok_and(|value| value.is_object() && Record::parse(value).is_ok())
}

/// The time that `SOURCE_DATE_EPOCH` pins, as it does for reproducible builds.
fn source_date_epoch() -> Option<Zoned> {
    let seconds = std::env::var("SOURCE_DATE_EPOCH").ok()?.parse().ok()?;
    let time = Timestamp::from_second(seconds).ok()?;
    Some(time.to_zoned(TimeZone::UTC))
}
