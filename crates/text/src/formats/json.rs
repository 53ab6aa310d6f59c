//! JSON Lines, a JSON list, or any run of such values. Each record's end is found first, so that its size is known
//! before it is parsed, and so that it can be passed over unparsed.

use std::io::BufRead;

use narrowcast_checkpoint::json;
use serde_json::Value;

use super::{MAX_RECORD_BYTES, Records, record_too_large, skip_by, unreadable};
use crate::Error;

/// A parsed value takes 72 bytes, however short it is. This holds the ids, mask and labels of 600,000 tokens.
const MAX_VALUES: usize = 2_000_000;

pub(crate) struct JsonRecords<R> {
    text: R,
    name: String,
    /// The text of the last record, and the line that it starts on.
    record: Vec<u8>,
    first_line: u64,
    line: u64,
    is_in_list: bool,
}

/// Follows a value's brackets and strings to its end.
#[derive(Default)]
struct Scanner {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl Scanner {
    /// Whether the value ends with this byte. A malformed one ends early, and the parser then says what is wrong.
    fn ends_at(&mut self, byte: u8) -> bool {
        if self.is_in_string {
            self.is_in_string = self.is_escaped || byte != b'"';
            self.is_escaped = !self.is_escaped && byte == b'\\';
            return byte == b'\n' || (!self.is_in_string && self.depth == 0);
        }
        match byte {
            b'"' => self.is_in_string = true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' if self.depth > 1 => self.depth -= 1,
            b'}' | b']' => return true,
            b'\n' | b',' => return self.depth == 0,
            _ => {}
        }
        false
    }
}

impl<R: BufRead> JsonRecords<R> {
    pub fn new(text: R, name: &str) -> Self {
        Self { text, name: name.to_owned(), record: Vec::new(), first_line: 1, line: 1, is_in_list: false }
    }

    /// Passes what stands between records, and says whether one follows.
    fn seek_record(&mut self) -> Result<bool, Error> {
        loop {
            let next = self.text.fill_buf().map_err(unreadable(&self.name))?.first().copied();
            match next {
                None if self.is_in_list => return Err(self.malformed("the list is not closed", self.line)),
                None => return Ok(false),
                Some(b'\n') => self.line += 1,
                Some(b' ' | b'\t' | b'\r' | b',') => {}
                Some(b'[') if !self.is_in_list => self.is_in_list = true,
                Some(b']') if self.is_in_list => self.is_in_list = false,
                Some(_) => return Ok(true),
            }
            self.text.consume(1);
        }
    }

    /// Reads the next record's text, and says whether there is one.
    fn advance(&mut self) -> Result<bool, Error> {
        if !self.seek_record()? {
            return Ok(false);
        }
        self.record.clear();
        self.first_line = self.line;
        let mut scanner = Scanner::default();
        loop {
            let buffer = self.text.fill_buf().map_err(unreadable(&self.name))?;
            let end = buffer.iter().position(|&byte| scanner.ends_at(byte));
            let taken = end.map_or(buffer.len(), |last| last + 1);
            self.record.extend_from_slice(&buffer[..taken]);
            self.text.consume(taken);
            if self.record.len() > MAX_RECORD_BYTES {
                return Err(record_too_large(&self.name, self.first_line));
            }
            if end.is_some() || taken == 0 {
                self.line += self.record.iter().filter(|&&byte| byte == b'\n').count() as u64;
                return Ok(true);
            }
        }
    }

    fn malformed(&self, cause: &str, line: u64) -> Error {
        Error::invalid(&self.name, format!("is not JSON in UTF-8: {cause} at line {line}. Correct it there"))
    }
}

impl<R: BufRead> Records for JsonRecords<R> {
    fn next(&mut self) -> Result<Option<Value>, Error> {
        if !self.advance()? {
            return Ok(None);
        }
        if json::has_more_values_than(&self.record, MAX_VALUES) {
            let line = self.first_line;
            let problem =
                format!("has a record at line {line} that is over the limit of {MAX_VALUES} values. Split it");
            return Err(Error::invalid(&self.name, problem));
        }
        // The buffer goes with the record, since a large one would otherwise stay resident.
        json::parse_record(&std::mem::take(&mut self.record)).map(Some).map_err(|error| {
            let message = error.to_string();
            let cause = message.split(" at line ").next().unwrap_or_default();
            self.malformed(cause, self.first_line + error.line().saturating_sub(1) as u64)
        })
    }

    fn skip(&mut self, count: u64) -> Result<u64, Error> {
        skip_by(count, || self.advance())
    }
}
