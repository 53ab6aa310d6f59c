//! Reads as much of a data file as is needed, in UTF-8, or in UTF-16 with a byte-order mark.

use std::fmt;
use std::io::{BufReader, Read};
use std::ops::ControlFlow;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::Error;

/// The most bytes that are read of a file of records.
const MAX_BYTES: u64 = 1 << 30;
/// A character has up to four bytes in UTF-8, so a cut through one leaves up to three.
const MAX_CUT_CHARACTER_BYTES: usize = 3;

pub(crate) enum DataFormat {
    Plain,
    Records,
}

impl DataFormat {
    /// Goes by the file's extension.
    pub fn of(path: &Path) -> Result<Self, Error> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        match extension.as_str() {
            "jsonl" | "json" | "ndjson" | "jsonlines" => Ok(Self::Records),
            "csv" | "tsv" | "parquet" | "arrow" | "gz" | "zst" | "xz" | "bz2" | "zip" | "pt" | "npy" | "pdf"
            | "docx" | "xlsx" => {
                let problem = format!("is a .{extension} file, which is not read. Save it as plain text or as .jsonl");
                Err(Error::invalid(path.display().to_string(), problem))
            }
            _ => Ok(Self::Plain),
        }
    }
}

pub(crate) struct DecodedText {
    /// Every line ends in `\n`.
    pub text: String,
    /// Whether the input ended before the limit.
    pub is_whole: bool,
}

fn utf8(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)
}

/// Reads up to `limit` bytes of text.
pub(crate) fn decode(from: impl Read, limit: u64, name: &str) -> Result<DecodedText, Error> {
    let mut bytes = Vec::new();
    utf8(from).take(limit).read_to_end(&mut bytes).map_err(Error::reading(Path::new(name)))?;
    let is_whole = (bytes.len() as u64) < limit;
    let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let undecoded_bytes = bytes.len() - text.len();
    let tolerated_bytes = if is_whole { 0 } else { MAX_CUT_CHARACTER_BYTES };
    let first_invalid = (undecoded_bytes > tolerated_bytes).then_some(text.len());
    if let Some(at) = text.find('\0').or(first_invalid) {
        let line = text[..at].matches('\n').count() + 1;
        let problem = format!("is not UTF-8 text at line {line}. Save it as UTF-8");
        return Err(Error::invalid(name, problem));
    }
    Ok(DecodedText { text: text.replace("\r\n", "\n").replace('\r', "\n"), is_whole })
}

/// Gives `take` each record of JSON Lines, of a JSON list, or of any run of such values, until it breaks.
pub(crate) fn each_record(
    from: impl Read,
    name: &str,
    take: &mut dyn FnMut(Value) -> ControlFlow<()>,
) -> Result<(), Error> {
    let mut limited = utf8(from).take(MAX_BYTES);
    let mut parser = serde_json::Deserializer::from_reader(BufReader::new(&mut limited));
    let mut stopped = false;
    let mut outcome = Ok(());
    while outcome.is_ok() && parser.end().is_err() {
        outcome = parser.deserialize_any(RecordVisitor { take, stopped: &mut stopped });
    }
    drop(parser);
    if stopped {
        return Ok(());
    }
    if limited.limit() == 0 {
        return Err(Error::invalid(name, format!("is over the limit of {MAX_BYTES} bytes. Pass --sequences")));
    }
    match outcome {
        Err(error) if error.is_io() => Err(Error::reading(Path::new(name))(error.into())),
        Err(error) => Err(Error::invalid(name, format!("is not JSON in UTF-8: {error}. Correct it there"))),
        Ok(()) => Ok(()),
    }
}

/// Hands records over as they are parsed, so that a long list is never in memory whole.
struct RecordVisitor<'a, 'b> {
    take: &'a mut (dyn FnMut(Value) -> ControlFlow<()> + 'b),
    stopped: &'a mut bool,
}

impl RecordVisitor<'_, '_> {
    fn give<E: de::Error>(&mut self, record: Value) -> Result<(), E> {
        *self.stopped = (self.take)(record).is_break();
        // An error is the only way to make the parser stop within a list.
        if *self.stopped { Err(E::custom("the reader has enough")) } else { Ok(()) }
    }
}

impl<'de> Visitor<'de> for RecordVisitor<'_, '_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a record or a list of records")
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<(), E> {
        self.give(text.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, map: A) -> Result<(), A::Error> {
        self.give(Value::deserialize(MapAccessDeserializer::new(map))?)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        while let Some(record) = list.next_element()? {
            self.give(record)?;
        }
        Ok(())
    }
}
