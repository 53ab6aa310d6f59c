//! Turns data into sequences of one model's tokens.

mod builder;
mod draw;
mod mix;

use std::path::Path;
use std::sync::OnceLock;

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use narrowcast_checkpoint::Store;

use self::builder::{Origin, SampleBuilder};
use crate::formats::{Format, JsonRecords, Records, plain};
use crate::template::Template;
use crate::tokenizer::Tokenizer;
use crate::{Data, Error, Sample, Selection, builtin};

/// The most plain text of one file that is tokenized in order.
const MAX_PLAIN_BYTES: u64 = 32 << 20;
/// The memory that parsing a tokenizer may take, for each byte of its file.
const MEMORY_PER_TOKENIZER_BYTE: usize = 16;
const BUILT_IN_NAME: &str = "the built-in text";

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
    pub fn evaluation(&self, selection: &Selection) -> Result<Sample, Error> {
        self.built_in(builtin::EVALUATION, selection)
    }

    /// The built-in calibration text, which shares nothing with that for evaluation.
    pub fn calibration(&self, selection: &Selection) -> Result<Sample, Error> {
        self.built_in(builtin::CALIBRATION, selection)
    }

    /// A user's data.
    pub fn read(&self, data: &Data, selection: &Selection) -> Result<Sample, Error> {
        let mut builder = SampleBuilder::new(self, &data.name, selection, Origin::User);
        builder.sample.warnings.clone_from(&data.warnings);
        match selection.seed {
            Some(seed) => draw::from_data(&mut builder, data, seed)?,
            None => read_in_order(&mut builder, data)?,
        }
        let sample = builder.finish();
        if sample.sequences.is_empty() {
            let problem = if sample.empty_records > 0 { "has only empty records" } else { "is empty" };
            return Err(Error::invalid(sample.name, format!("{problem}. Name a file that has text or records")));
        }
        Ok(sample)
    }

    fn built_in(&self, text: &'static str, selection: &Selection) -> Result<Sample, Error> {
        let mut builder = SampleBuilder::new(self, BUILT_IN_NAME, selection, Origin::BuiltIn);
        let open = || JsonRecords::new(text.as_bytes(), BUILT_IN_NAME);
        match selection.seed {
            Some(seed) => {
                let file = draw::Candidate {
                    name: BUILT_IN_NAME.into(),
                    is_plain: false,
                    open: Box::new(|| Ok(Box::new(open()))),
                };
                draw::from_files(&mut builder, &[file], seed)?;
            }
            None => add_records(&mut builder, &mut open(), BUILT_IN_NAME)?,
        }
        Ok(builder.finish())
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

    fn template(&self, tokenizer: &Tokenizer, origin: Origin) -> Result<Option<Template>, Error> {
        let Some(store) = self.store else { return Ok(None) };
        let now = if origin == Origin::BuiltIn || self.undated {
            builtin::now()
        } else {
            source_date_epoch().unwrap_or_else(Zoned::now)
        };
        Template::open(store, &tokenizer.settings, now)
    }
}

fn read_in_order(builder: &mut SampleBuilder, data: &Data) -> Result<(), Error> {
    for (number, file) in data.files.iter().enumerate() {
        if builder.missing() == 0 {
            let (name, total) = (&data.name, data.files.len());
            let warning =
                format!("only the first {number} of the {total} files of {name} are read. --seed draws from more");
            builder.sample.warnings.push(warning);
            break;
        }
        add_file(builder, data, file)?;
    }
    Ok(())
}

fn add_file(builder: &mut SampleBuilder, data: &Data, file: &Path) -> Result<(), Error> {
    let name = data.describe(file);
    let format = Format::of(file)?;
    let opened = data.open(file)?;
    if !format.is_plain() {
        let mut records = format.records(opened, &name, &builder.selection.columns, builder.plain_length())?;
        return add_records(builder, records.as_mut(), &name);
    }
    let decoded = plain::decode(format.text(opened, &name)?, MAX_PLAIN_BYTES, &name)?;
    if decoded.is_whole || builder.selection.sequences.is_some() {
        builder.add_plain(&decoded.text, &name)?;
    }
    if !decoded.is_whole && builder.missing() > 0 {
        return Err(Error::invalid(name, format!("is over the limit of {MAX_PLAIN_BYTES} bytes. Pass --sequences")));
    }
    Ok(())
}

fn add_records(builder: &mut SampleBuilder, records: &mut dyn Records, file: &str) -> Result<(), Error> {
    let mut number = 0;
    while builder.missing() > 0
        && let Some(record) = records.next()?
    {
        number += 1;
        let sequence = builder.encode(record, file, number)?;
        builder.add(sequence)?;
    }
    Ok(())
}

/// The time that `SOURCE_DATE_EPOCH` pins, as it does for reproducible builds.
fn source_date_epoch() -> Option<Zoned> {
    let seconds = std::env::var("SOURCE_DATE_EPOCH").ok()?.parse().ok()?;
    let time = Timestamp::from_second(seconds).ok()?;
    Some(time.to_zoned(TimeZone::UTC))
}
