//! CSV and TSV, as pandas and spreadsheets save them. The first row names the columns.

use std::io::{BufRead, BufReader, Cursor, Read, Take};

use csv::{ByteRecord, Reader, ReaderBuilder};
use serde_json::{Map, Value};

use super::plain::with_unix_lines;
use super::{MAX_RECORD_BYTES, Records, record_too_large, skip_by, unreadable};
use crate::{Columns, Error};

/// A spreadsheet chooses among these by its language.
const DELIMITERS: [u8; 3] = [b',', b';', b'\t'];
/// Stands for the delimiter of a table with one known column, whose cells need no quotes around a comma.
const NO_DELIMITER: u8 = 0x1f;
/// A row that is put after the file. The parser takes a quote that is never closed in silence, and then swallows this.
const END_ROW: &str = "\n\u{1e}end\n";
/// A longer first row is not a header.
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The most rows that are taken to stand above a header.
const MAX_TITLE_ROWS: usize = 8;

pub(super) struct TableRecords {
    rows: Reader<Take<Box<dyn Read>>>,
    name: String,
    header: Vec<String>,
    /// Whether a space follows each delimiter, as when a table is typed.
    is_spaced: bool,
    /// The first row may be a title if it names no known column. The header then follows within so many rows.
    rows_in_doubt: usize,
    columns: Columns,
    row: ByteRecord,
}

impl TableRecords {
    pub fn open(text: impl Read + 'static, name: &str, usual_delimiter: u8, columns: &Columns) -> Result<Self, Error> {
        let mut text = BufReader::new(text);
        let mut start = Vec::new();
        while start.trim_ascii().is_empty() {
            start.clear();
            if text.by_ref().take(MAX_HEADER_BYTES).read_until(b'\n', &mut start).map_err(unreadable(name))? == 0 {
                break;
            }
        }
        let delimiter = match start.trim_ascii_end().strip_prefix(b"sep=") {
            // Excel's way to name it.
            Some(&[delimiter]) => {
                start.clear();
                delimiter
            }
            _ => delimiter_of(&start, usual_delimiter).unwrap_or_else(|| {
                let is_known = columns.is_main(&usual_name(&String::from_utf8_lossy(&start), columns));
                if is_known { NO_DELIMITER } else { usual_delimiter }
            }),
        };
        let whole: Box<dyn Read> = Box::new(Cursor::new(start).chain(text).chain(END_ROW.as_bytes()));
        let rows =
            ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(whole.take(0));
        let mut table = Self {
            rows,
            name: name.to_owned(),
            header: Vec::new(),
            is_spaced: false,
            rows_in_doubt: 0,
            columns: columns.clone(),
            row: ByteRecord::new(),
        };
        if table.advance()? {
            let names = table.cells()?;
            table.is_spaced = names.len() > 1 && names[1..].iter().all(|name| name.starts_with(' '));
            table.header = names.iter().map(|name| usual_name(name, columns)).collect();
            if !table.header.iter().any(|name| columns.is_main(name)) {
                table.rows_in_doubt = MAX_TITLE_ROWS;
            }
            table.refuse_repeated_columns()?;
        }
        Ok(table)
    }

    fn refuse_repeated_columns(&self) -> Result<(), Error> {
        let mut names: Vec<_> = self.header.iter().filter(|column| !column.is_empty()).collect();
        names.sort();
        match names.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Error::invalid(&self.name, format!("has two columns named {:?}. Rename one", pair[0]))),
            None => Ok(()),
        }
    }

    fn refuse_late_header(&mut self, cells: &[String]) -> Result<(), Error> {
        let Some(fewer) = self.rows_in_doubt.checked_sub(1) else { return Ok(()) };
        self.rows_in_doubt = fewer;
        if cells.iter().any(|cell| self.columns.is_main(&usual_name(cell, &self.columns))) {
            return Err(self.malformed("seems to have its header", "Remove the rows above it"));
        }
        Ok(())
    }

    /// Reads the next row, and says whether there is one.
    fn advance(&mut self) -> Result<bool, Error> {
        self.rows.get_mut().set_limit(MAX_RECORD_BYTES as u64);
        let has_row = self.rows.read_byte_record(&mut self.row).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(cause) => unreadable(&self.name)(cause),
            other => Error::invalid(&self.name, format!("is not CSV: {other:?}. Save it again")),
        })?;
        if self.rows.get_ref().limit() == 0 {
            return Err(record_too_large(&self.name, self.line()));
        }
        if self.row.as_slice().ends_with(END_ROW.as_bytes()) {
            return Err(self.malformed("has a quote that is never closed", "Correct it, or save the file again"));
        }
        Ok(has_row && self.row.as_slice() != END_ROW.trim_matches('\n').as_bytes())
    }

    fn cells(&self) -> Result<Vec<String>, Error> {
        let decode = |cell: &[u8]| String::from_utf8(cell.to_vec()).ok().filter(|text| !text.contains('\0'));
        let cells: Option<_> = self.row.iter().map(|cell| decode(cell).map(with_unix_lines)).collect();
        cells.ok_or_else(|| self.malformed("is not UTF-8 text", "Save it as CSV in UTF-8"))
    }

    fn line(&self) -> u64 {
        self.row.position().map_or(1, csv::Position::line)
    }

    fn malformed(&self, problem: &str, advice: &str) -> Error {
        Error::invalid(&self.name, format!("{problem} at line {}. {advice}", self.line()))
    }
}

/// A spreadsheet's `Text` is the field `text`.
fn usual_name(column: &str, columns: &Columns) -> String {
    let column = column.trim();
    let lowercase = column.to_lowercase();
    if columns.reads(&lowercase) && !columns.names(column) { lowercase } else { column.to_owned() }
}

/// The one that the header has most of.
fn delimiter_of(start: &[u8], usual: u8) -> Option<u8> {
    let header = start.split(|&byte| byte == b'\r').next().unwrap_or_default();
    let count = |delimiter: &u8| header.iter().filter(|&byte| byte == delimiter).count();
    let present = DELIMITERS.into_iter().filter(|delimiter| count(delimiter) > 0);
    present.max_by_key(|delimiter| (count(delimiter), *delimiter == usual))
}

impl Records for TableRecords {
    fn next(&mut self) -> Result<Option<Value>, Error> {
        if !self.advance()? {
            return Ok(None);
        }
        let mut cells = self.cells()?;
        self.refuse_late_header(&cells)?;
        let is_blank = cells.iter().all(|cell| cell.trim().is_empty());
        if cells.len() != self.header.len() && !is_blank {
            let problem = format!("has {} columns, and a row of {}", self.header.len(), cells.len());
            return Err(self.malformed(&problem, "Put quotes around a cell that holds the delimiter"));
        }
        // Only the first column may lack a name, as pandas' index does.
        if self.header.iter().zip(&cells).skip(1).any(|(name, cell)| name.is_empty() && !cell.is_empty()) {
            return Err(self.malformed("has a cell in a column without a name", "Name every column in the first row"));
        }
        for cell in cells.iter_mut().skip(1).filter(|cell| self.is_spaced && cell.starts_with(' ')) {
            cell.remove(0);
        }
        let value = |cell: String| if cell.is_empty() { Value::Null } else { cell.into() };
        Ok(Some(Map::from_iter(self.header.iter().cloned().zip(cells.into_iter().map(value))).into()))
    }

    fn skip(&mut self, count: u64) -> Result<u64, Error> {
        skip_by(count, || self.advance())
    }
}
