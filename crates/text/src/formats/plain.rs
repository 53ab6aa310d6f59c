//! Plain text: whole up to a limit, or as passages that can be drawn from a file of any size.

use std::io::{BufRead, Read};

use serde_json::Value;

use super::{Records, skip_by, unreadable};
use crate::Error;

/// A character has up to four bytes in UTF-8, so a cut through one leaves up to three.
const MAX_CUT_CHARACTER_BYTES: usize = 3;
/// A token has about four bytes. With this many, nearly every passage fills its sequence.
const PASSAGE_BYTES_PER_TOKEN: u64 = 6;
/// A passage goes on to the next space, unless that is further than this, as in a script without spaces.
const LONGEST_WORD_BYTES: usize = 256;

pub(crate) struct DecodedText {
    /// Every line ends in `\n`.
    pub text: String,
    /// Whether the input ended before the limit.
    pub is_whole: bool,
}

/// Reads up to `limit` bytes of UTF-8.
pub(crate) fn decode(from: impl Read, limit: u64, name: &str) -> Result<DecodedText, Error> {
    let mut bytes = Vec::new();
    from.take(limit).read_to_end(&mut bytes).map_err(unreadable(name))?;
    let is_whole = (bytes.len() as u64) < limit;
    let valid_bytes = bytes.utf8_chunks().next().map_or(0, |chunk| chunk.valid().len());
    if !is_whole && bytes.len() - valid_bytes <= MAX_CUT_CHARACTER_BYTES {
        bytes.truncate(valid_bytes);
    }
    Ok(DecodedText { text: to_text(bytes, name, 1)?, is_whole })
}

fn to_text(bytes: Vec<u8>, name: &str, first_line: usize) -> Result<String, Error> {
    let valid = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    if let Some(at) = valid.find('\0').or((valid.len() < bytes.len()).then_some(valid.len())) {
        let line = first_line + valid[..at].matches('\n').count();
        return Err(Error::invalid(name, format!("is not UTF-8 text at line {line}. Save it as UTF-8")));
    }
    Ok(with_unix_lines(String::from_utf8(bytes).expect("it has been checked")))
}

pub(super) fn with_unix_lines(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

pub(super) struct Passages<R> {
    text: R,
    name: String,
    passage_bytes: u64,
    line: usize,
}

impl<R: BufRead> Passages<R> {
    pub fn new(text: R, name: &str, length: usize) -> Self {
        Self { text, name: name.to_owned(), passage_bytes: PASSAGE_BYTES_PER_TOKEN * length as u64, line: 1 }
    }

    /// It is empty at the end of the file.
    fn read(&mut self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.text.by_ref().take(self.passage_bytes).read_to_end(&mut bytes).map_err(unreadable(&self.name))?;
        let furthest = bytes.len() + LONGEST_WORD_BYTES;
        while let Some(&byte) = self.text.fill_buf().map_err(unreadable(&self.name))?.first() {
            let is_inside_character = byte & 0xc0 == 0x80 && bytes.len() < furthest + MAX_CUT_CHARACTER_BYTES;
            if byte == b' ' || (bytes.len() >= furthest && !is_inside_character) {
                break;
            }
            bytes.push(byte);
            self.text.consume(1);
        }
        self.line += bytes.iter().filter(|&&byte| byte == b'\n').count();
        Ok(bytes)
    }
}

impl<R: BufRead> Records for Passages<R> {
    fn next(&mut self) -> Result<Option<Value>, Error> {
        let first_line = self.line;
        let passage = to_text(self.read()?, &self.name, first_line)?;
        Ok((!passage.is_empty()).then(|| passage.into()))
    }

    fn skip(&mut self, count: u64) -> Result<u64, Error> {
        skip_by(count, || Ok(!self.read()?.is_empty()))
    }
}
