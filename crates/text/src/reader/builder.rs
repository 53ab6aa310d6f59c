//! A sample that grows by a sequence for each record.

use std::ops::Range;

use serde_json::Value;

use super::Reader;
use crate::record::chat::Chat;
use crate::record::{LISTED_KEYS, Record};
use crate::template::turns::RenderedChat;
use crate::template::{Prompt, Template};
use crate::tokenizer::SpecialTokens;
use crate::{Columns, Error, MAX_SEQUENCES, MAX_TOKENS, Sample, Selection, Turn};

/// The length at which plain text is cut into sequences, unless the selection has one.
const PLAIN_LENGTH: usize = 512;
/// A longer text has more tokens than a run may have, which need not be counted to know it.
const MAX_UNCUT_BYTES: usize = 8 * MAX_TOKENS;

/// Where records come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// The built-in text must suit every model, so a chat that no template takes goes in as plain text.
    BuiltIn,
    /// A user's records are tokenized as they are, or refused.
    User,
}

/// One record's tokens. An empty record has none.
#[derive(Default)]
pub(super) struct Sequence {
    pub ids: Vec<u32>,
    pub is_cut: bool,
    /// The assistant's turns, with `None` for one that was not found.
    turns: Vec<Option<Range<usize>>>,
    is_plain_chat: bool,
    unreadable_arguments: usize,
}

pub(super) struct SampleBuilder<'a> {
    reader: &'a Reader<'a>,
    origin: Origin,
    pub selection: &'a Selection,
    /// It is loaded at the first chat.
    template: Option<Template>,
    pub sample: Sample,
    /// How many tokens the sample has.
    pub tokens: usize,
    unreadable_arguments: usize,
}

impl<'a> SampleBuilder<'a> {
    pub fn new(reader: &'a Reader<'a>, name: &str, selection: &'a Selection, origin: Origin) -> Self {
        let sample = Sample { name: name.to_owned(), ..Sample::default() };
        Self { reader, origin, selection, template: None, sample, tokens: 0, unreadable_arguments: 0 }
    }

    /// How many more sequences it takes. One past the limit is enough to refuse the data.
    pub fn missing(&self) -> usize {
        self.selection.sequences.unwrap_or(MAX_SEQUENCES + 1) - self.sample.sequences.len()
    }

    pub fn plain_length(&self) -> usize {
        self.selection.length.unwrap_or(PLAIN_LENGTH)
    }

    /// Cuts a text into consecutive sequences.
    pub fn add_plain(&mut self, text: &str, file: &str) -> Result<(), Error> {
        let wanted = (self.missing() * self.plain_length()).min(MAX_TOKENS + 1);
        for ids in self.reader.tokenizer(file)?.encode_start(text, wanted)?.chunks(self.plain_length()) {
            self.add(Sequence { ids: ids.to_vec(), ..Sequence::default() })?;
        }
        if starts_with_record(text) {
            self.sample.warnings.push(format!("{file} is read as plain text. If it holds records, name it .jsonl"));
        }
        Ok(())
    }

    /// `number` counts the file's records from 1.
    pub fn encode(&mut self, record: Value, file: &str, number: u64) -> Result<Sequence, Error> {
        let invalid = |problem: String| Error::invalid(file, format!("record {number} {problem}"));
        let columns = &self.selection.columns;
        let keys = record.as_object().into_iter().flat_map(|fields| fields.keys()).enumerate();
        let noted = keys.filter(|&(position, key)| columns.names(key) || (position < LISTED_KEYS && self.tokens == 0));
        self.sample.columns.extend(noted.map(|(_, key)| key.clone()));

        let mut sequence = match Record::parse(record, columns).map_err(invalid)? {
            Record::Empty => Sequence::default(),
            Record::Ids(ids) => Sequence { ids, ..Sequence::default() },
            Record::Text(text) if text.len() > MAX_UNCUT_BYTES && self.selection.length.is_none() => {
                return Err(invalid(format!("has over {MAX_UNCUT_BYTES} bytes of text. Pass --length")));
            }
            Record::Text(text) => Sequence { ids: self.encode_text(&text)?, ..Sequence::default() },
            Record::Chat(chat) => self.encode_chat(&chat, &invalid)?,
        };
        sequence.is_cut = sequence.ids.len() > self.length();
        sequence.ids.truncate(self.length());
        sequence.ids.shrink_to_fit();
        Ok(sequence)
    }

    pub fn add(&mut self, sequence: Sequence) -> Result<(), Error> {
        let sample = &mut self.sample;
        if sequence.ids.is_empty() {
            sample.empty_records += 1;
            return Ok(());
        }
        sample.cut_records += usize::from(sequence.is_cut);
        sample.plain_chats += usize::from(sequence.is_plain_chat);
        sample.lost_turns += sequence.turns.iter().filter(|turn| turn.is_none()).count();
        let length = sequence.ids.len();
        for whole in sequence.turns.into_iter().flatten() {
            // No token predicts a first one.
            let positions = whole.start.max(1)..whole.end.min(length);
            if !positions.is_empty() {
                sample.turns.push(Turn { sequence: sample.sequences.len(), positions, is_cut: whole.end > length });
            }
        }
        self.unreadable_arguments += sequence.unreadable_arguments;
        self.tokens += length;
        sample.sequences.push(sequence.ids);
        sample.check_size(self.tokens)
    }

    pub fn finish(mut self) -> Sample {
        if self.unreadable_arguments > 0 {
            self.sample.warnings.push(format!(
                "{} has tool calls whose arguments are no JSON object: {}. They are emptied, as vLLM empties them",
                self.sample.name, self.unreadable_arguments
            ));
        }
        self.sample.warnings.extend(self.reader.tokenizer.get().into_iter().flat_map(|used| used.warnings.clone()));
        self.sample
    }

    fn length(&self) -> usize {
        self.selection.length.unwrap_or(usize::MAX)
    }

    /// One token past the length shows that a record was cut, and one past the limit is enough to refuse it.
    fn wanted_tokens(&self) -> usize {
        self.length().min(MAX_TOKENS) + 1
    }

    fn encode_text(&self, text: &str) -> Result<Vec<u32>, Error> {
        let tokenizer = self.reader.tokenizer(&self.sample.name)?;
        match self.origin {
            Origin::BuiltIn => tokenizer.encode(text, SpecialTokens::Add),
            Origin::User => tokenizer.encode_start(text, self.wanted_tokens()),
        }
    }

    fn encode_chat(&mut self, chat: &Chat, invalid: &dyn Fn(String) -> Error) -> Result<Sequence, Error> {
        let is_built_in = self.origin == Origin::BuiltIn;
        let tokenizer = self.reader.tokenizer(&self.sample.name)?;
        if self.template.is_none() {
            self.template = match self.reader.template(tokenizer, self.origin) {
                Ok(template) => template,
                Err(_) if is_built_in => None,
                Err(error) => return Err(error),
            };
        }
        match self.template.as_ref().map(|template| (template, template.render(chat, Prompt::None))) {
            Some((template, Ok(text))) => {
                // A template writes the special tokens itself.
                let ids = tokenizer.encode_start(&text, self.wanted_tokens())?;
                let mut turns = Vec::new();
                if self.reader.finds_turns && !is_built_in {
                    turns = RenderedChat { chat, text: &text, ids: &ids, template, tokenizer }.turns()?;
                }
                Ok(Sequence { ids, turns, unreadable_arguments: chat.unreadable_arguments, ..Sequence::default() })
            }
            Some((_, Err(_))) | None if is_built_in => {
                Ok(Sequence { ids: self.encode_text(&chat.transcript())?, is_plain_chat: true, ..Sequence::default() })
            }
            Some((_, Err(error))) => {
                Err(invalid(format!("fails in the model's chat template: {error}. Correct or remove it")))
            }
            None => Err(invalid("is a chat, and the model has no chat template. Give text instead".into())),
        }
    }
}

fn starts_with_record(text: &str) -> bool {
    let first_line = text.lines().next().filter(|line| line.starts_with('{') && line.len() <= MAX_TOKENS);
    let record = first_line.and_then(|line| serde_json::from_str(line).ok());
    record.is_some_and(|record| Record::parse(record, &Columns::default()).is_ok())
}
