//! Turns data into sequences of one model's tokens.

use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::OnceLock;

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use narrowcast_checkpoint::Store;

use crate::data::{self, DataFormat};
use crate::record::Record;
use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::{Error, builtin};

/// The most tokens in a run.
pub const MAX_TOKENS: usize = 1 << 22;
/// The most sequences in a run.
pub const MAX_SEQUENCES: usize = 1 << 16;
const PLAIN_LENGTH: usize = 512;
/// The most plain text that is tokenized.
const MAX_PLAIN_BYTES: u64 = 32 << 20;
/// The tokens of a text's beginning are final once this many more follow.
const LOOKAHEAD_TOKENS: usize = 1024;

/// How much of the data to take.
#[derive(Clone, Copy, Debug, Default)]
pub struct Selection {
    /// The first so many sequences, or all.
    pub sequences: Option<usize>,
    /// The most tokens in one. Otherwise plain text is cut every 512, and records stay whole.
    pub length: Option<usize>,
}

impl Selection {
    /// Refuses numbers past the limits, in the words of the flags.
    pub fn checked(sequences: Option<usize>, length: Option<usize>) -> Result<Self, String> {
        for (flag, value, most) in [("--sequences", sequences, MAX_SEQUENCES), ("--length", length, MAX_TOKENS)] {
            if let Some(value) = value.filter(|value| !(1..=most).contains(value)) {
                return Err(format!("{flag} {value} is not from 1 to {most}"));
            }
        }
        Ok(Self { sequences, length })
    }
}

/// Sequences of tokens, none of them empty.
#[derive(Clone, Debug, Default)]
pub struct Sample {
    /// Where they are from, as messages name it.
    pub name: String,
    /// The ids.
    pub sequences: Vec<Vec<u32>>,
    /// How many records were longer than the length.
    pub cut_records: usize,
    /// How many built-in chats went in as plain text, for want of a template that takes them.
    pub plain_chats: usize,
    /// What the user should know about the data.
    pub warnings: Vec<String>,
}

impl Sample {
    /// Refuses an id that a vocabulary of this size lacks.
    pub fn check_ids(&self, vocab: usize) -> Result<(), Error> {
        let stray = |(number, ids): (usize, &Vec<u32>)| Some((number, *ids.iter().find(|&&id| id as usize >= vocab)?));
        let Some((number, id)) = self.sequences.iter().enumerate().find_map(stray) else { return Ok(()) };
        let problem = format!(
            "sequence {number} has the token id {id}, and the model's vocabulary ends at {}. Use this model's own tokenizer",
            vocab - 1
        );
        Err(Error::invalid(&self.name, problem))
    }
}

/// Reads data for one model.
pub struct Reader<'a> {
    store: Option<&'a dyn Store>,
    tokenizer: OnceLock<Tokenizer>,
    undated: bool,
}

impl<'a> Reader<'a> {
    /// Without a model's files, only `input_ids` can be read.
    pub fn new(store: Option<&'a dyn Store>) -> Self {
        Self { store, tokenizer: OnceLock::new(), undated: false }
    }

    /// Tells chat templates a fixed date, so that a file gives the same tokens on every day.
    pub fn undated(self) -> Self {
        Self { undated: true, ..self }
    }

    /// The most memory that the tokenizer takes, which is while it is parsed.
    pub fn resident_bytes(&self) -> usize {
        const GROWTH: usize = 16;
        GROWTH * self.tokenizer_bytes().unwrap_or(0) as usize
    }

    /// The size of the model's tokenizer file, if it has one.
    pub fn tokenizer_bytes(&self) -> Option<u64> {
        self.store.and_then(|store| Some(store.files()[Tokenizer::file_in(store)?]))
    }

    /// The text of some tokens, if the model has a tokenizer that can be read.
    pub fn decode(&self, ids: &[u32]) -> Option<String> {
        self.tokenizer("").ok()?.decode(ids)
    }

    /// The built-in evaluation text. Each record starts as the tokenizer starts a text.
    pub fn evaluation(&self, selection: Selection) -> Result<Sample, Error> {
        self.records(builtin::EVALUATION.as_bytes(), "the built-in text", selection, true)
    }

    /// The built-in calibration text, which shares nothing with that for evaluation.
    pub fn calibration(&self, selection: Selection) -> Result<Sample, Error> {
        self.records(builtin::CALIBRATION.as_bytes(), "the built-in text", selection, true)
    }

    /// A user's file.
    pub fn file(&self, path: &Path, selection: Selection) -> Result<Sample, Error> {
        let form = data::form_of(path)?;
        let name = path.display().to_string();
        let file = File::open(path).map_err(Error::reading(path))?;
        let sample = match form {
            DataFormat::Records => self.records(file, &name, selection, false)?,
            DataFormat::Plain => self.plain(file, name, selection)?,
        };
        if sample.sequences.is_empty() {
            return Err(Error::invalid(sample.name, "is empty. Name a file that has text or records"));
        }
        Ok(sample)
    }

    fn tokenizer(&self, data: &str) -> Result<&Tokenizer, Error> {
        if let Some(tokenizer) = self.tokenizer.get() {
            return Ok(tokenizer);
        }
        let problem =
            "needs a tokenizer, and neither side is a model. Give a .jsonl file whose records hold `input_ids`";
        let tokenizer = Tokenizer::open(self.store.ok_or_else(|| Error::invalid(data, problem))?)?;
        Ok(self.tokenizer.get_or_init(|| tokenizer))
    }

    /// Gives the same tokens as the whole text would, from no more of it than it takes.
    fn plain(&self, file: File, name: String, selection: Selection) -> Result<Sample, Error> {
        let (text, is_whole) = data::decode(file, MAX_PLAIN_BYTES, &name)?;
        let length = selection.length.unwrap_or(PLAIN_LENGTH);
        let wanted = selection.sequences.unwrap_or(usize::MAX).saturating_mul(length).min(MAX_TOKENS + 1);
        let mut bytes = 4 * (wanted + LOOKAHEAD_TOKENS);
        let mut ids = loop {
            let end = (bytes..text.len()).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len());
            let ids = self.tokenizer(&name)?.encode(&text[..end], false)?;
            if ids.len() >= wanted + LOOKAHEAD_TOKENS || (end == text.len() && is_whole) {
                break ids;
            } else if end == text.len() {
                return Err(Error::invalid(
                    name,
                    format!("is over the limit of {MAX_PLAIN_BYTES} bytes. Pass --sequences"),
                ));
            }
            bytes += bytes / 2;
        };
        ids.truncate(wanted);
        let mut sample =
            Sample { name, sequences: ids.chunks(length).map(<[u32]>::to_vec).collect(), ..Sample::default() };
        check_size(&sample, ids.len())?;
        let first_line = serde_json::from_str(text.lines().next().unwrap_or_default());
        if first_line.is_ok_and(|line: serde_json::Value| line.is_object() && Record::parse(line).is_ok()) {
            sample.warnings.push(format!("{} is read as plain text. If it holds records, name it .jsonl", sample.name));
        }
        Ok(sample)
    }

    fn records(&self, from: impl Read, name: &str, selection: Selection, built_in: bool) -> Result<Sample, Error> {
        let mut sample = Sample { name: name.to_owned(), ..Sample::default() };
        let mut template = None;
        let mut tokens = 0;
        let mut add = |record| {
            let number = sample.sequences.len() + 1;
            let fault =
                |problem: String| Error::invalid(name, format!("record {number} {problem}. Correct or remove it"));
            let mut ids = match Record::parse(record).map_err(fault)? {
                Record::Ids(ids) => ids,
                Record::Text(text) => self.tokenizer(name)?.encode(&text, built_in)?,
                Record::Chat(chat) => {
                    let tokenizer = self.tokenizer(name)?;
                    if template.is_none() {
                        template = self
                            .template(tokenizer, built_in)
                            .or_else(|error| if built_in { Ok(None) } else { Err(error) })?;
                    }
                    match template.as_ref().map(|template| template.render(&chat)) {
                        Some(Ok(text)) => tokenizer.encode(&text, false)?,
                        _ if built_in => {
                            sample.plain_chats += 1;
                            tokenizer.encode(&chat.transcript(), true)?
                        }
                        Some(Err(error)) => return Err(fault(format!("fails in the model's chat template: {error}"))),
                        None => return Err(fault("is a chat, and the model has no chat template".into())),
                    }
                }
            };
            if ids.is_empty() {
                return Err(fault("has no tokens".into()));
            }
            let length = selection.length.unwrap_or(usize::MAX);
            sample.cut_records += usize::from(ids.len() > length);
            ids.truncate(length);
            ids.shrink_to_fit();
            tokens += ids.len();
            sample.sequences.push(ids);
            check_size(&sample, tokens).map(|()| Some(number) == selection.sequences)
        };
        let mut outcome = Ok(false);
        data::each_record(from, name, &mut |record| {
            outcome = add(record);
            if matches!(outcome, Ok(false)) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        outcome.map(|_| sample)
    }

    fn template(&self, tokenizer: &Tokenizer, built_in: bool) -> Result<Option<Template>, Error> {
        let pinned = std::env::var("SOURCE_DATE_EPOCH")
            .ok()
            .and_then(|seconds| Timestamp::from_second(seconds.parse().ok()?).ok());
        let now = match built_in || self.undated {
            true => builtin::TODAY.to_zoned(TimeZone::UTC).expect("an ordinary date"),
            false => pinned.map_or_else(Zoned::now, |time| time.to_zoned(TimeZone::UTC)),
        };
        self.store.map_or(Ok(None), |store| Template::open(store, &tokenizer.settings, now))
    }
}

fn check_size(sample: &Sample, tokens: usize) -> Result<(), Error> {
    if tokens > MAX_TOKENS || sample.sequences.len() > MAX_SEQUENCES {
        let problem = format!(
            "gives over {MAX_TOKENS} tokens or {MAX_SEQUENCES} sequences, the limits of a run. Pass a lower --sequences"
        );
        return Err(Error::invalid(&sample.name, problem));
    }
    Ok(())
}
